// Requests whose input or output comes in pieces.
import { StringDecoder } from "node:string_decoder";
import type { Channel } from "./channel.js";
import { TooLargeError } from "./errors.js";
import { feed, short } from "./input.js";
import type { Call } from "./link.js";
import type { Abortable, CodeOptions, Data, RunOptions } from "./options.js";
import type { Chunk, Shown } from "./results.js";
import { type Fields, fieldsOf, recordOf, unpack } from "./wire.js";

/** @internal */
export const WINDOW = 1 << 20;
/** @internal */
export const LARGEST_READ = 256 << 20;
const MOST_OUTPUT = 4 << 20;
const KNOWN_EVENTS = new Set<unknown>(["stdout", "stderr", "data", "progress", "result"]);

/**
 * Iterate for its chunks, then take its `result`. Leaving the loop early cancels the request, and so does `close`.
 * While you do not read, only this request waits.
 */
export class Stream<T> implements AsyncIterable<Chunk>, AsyncDisposable {
  /** @internal */
  readonly call: Call;
  readonly #parse: (result: Fields) => T;
  #owed = 0;

  /** @internal */
  constructor(channel: Channel, op: string, options: Abortable & Fields, parse: (result: Fields) => T, input?: Data) {
    this.call = channel.open(op, fieldsOf(options), options.signal);
    this.#parse = parse;
    if (input !== undefined) void feed(this.call, input);
  }

  /** @internal Undefined at the end. It throws if the request has failed. */
  async next(): Promise<Omit<Chunk, "text"> | undefined> {
    const { call } = this;
    for (let frame; (frame = await call.nextEvent());) {
      if (!KNOWN_EVENTS.has(frame.event)) continue;
      const data = Buffer.isBuffer(frame.data) ? frame.data : Buffer.from(frame.data ?? "");
      if (frame.event !== "result") this.#owed += data.length;
      if (this.#owed >= WINDOW / 2 && call.request.window && !call.isOver) {
        call.link.tell("credit", { request: call.request.id, bytes: this.#owed });
        this.#owed = 0;
      }
      return { stream: frame.event as Chunk["stream"], data };
    }
    await call.result();
    return undefined;
  }

  /** Its bytes alone, with no decoding. */
  async *bytes(): AsyncGenerator<Buffer> {
    try {
      for (let event; (event = await this.next());) if (event.stream !== "result") yield event.data;
    } finally {
      this.close();
    }
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Chunk> {
    const decoders = new Map<Chunk["stream"], StringDecoder>();
    try {
      for (let event; (event = await this.next());) {
        const { stream, data } = event;
        if (stream === "result") {
          const result = recordOf<Shown>(unpack(data));
          yield { stream, data: Buffer.from(result.text + "\n"), text: result.text + "\n", result };
          continue;
        }
        const decoder = decoders.get(stream) ?? new StringDecoder();
        decoders.set(stream, decoder);
        yield { stream, data, text: decoder.write(data) };
      }
      for (const [stream, decoder] of decoders) {
        const text = decoder.end();
        if (text) yield { stream, data: Buffer.of(), text };
      }
    } finally {
      this.close();
    }
  }

  /** Waits for the end, and drops the chunks that have not been taken. */
  async result(): Promise<T> {
    while (await this.next());
    return this.#parse(await this.call.result());
  }

  close(): void {
    this.call.abandon();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve(this.close());
  }
}

/** @internal For a stream whose result is wanted as the protocol has it. */
export const asItIs = (result: Fields): Fields => result;

/** @internal */
export const streamed = <T extends object>(options: T) => ({ ...options, stream: true, window: WINDOW });

/** @internal For an op that takes its data as input. */
export function pour<T>(channel: Channel, op: string, options: Abortable & Fields, data: Data): Promise<T> {
  return new Stream(channel, op, { ...options, stream: true }, recordOf<T>, data).result();
}

/** @internal The guest decides how much comes, so memory needs a bound. */
export async function gather(stream: Stream<unknown>, remedy: string, limit = LARGEST_READ): Promise<Buffer> {
  const pieces: Buffer[] = [];
  let size = 0;
  for await (const piece of stream.bytes()) {
    if ((size += piece.length) > limit) throw new TooLargeError(`that is more than ${limit} bytes; ${remedy}`);
    pieces.push(piece);
  }
  return Buffer.concat(pieces);
}

/** @internal Runs a command or code, with its output in the result. */
export async function collect(channel: Channel, op: string, given: RunOptions & CodeOptions & Fields): Promise<Fields> {
  const { onStdout, onStderr, onResult, stdin, ...rest } = given;
  const atOnce = short(stdin);
  const input = atOnce ? undefined : stdin;
  const room = given.maxOutput ?? MOST_OUTPUT;
  const isBeyondOneReply = room > MOST_OUTPUT;
  if (isBeyondOneReply) delete rest.maxOutput;
  const options = { ...rest, stdin: atOnce, stdinOpen: input && true, streamResults: onResult && true };
  if (!onStdout && !onStderr && !onResult && !isBeyondOneReply) {
    return new Stream(channel, op, options, asItIs, input).result();
  }

  const stream = new Stream(channel, op, streamed(options), asItIs, input);
  const stdout = { listener: onStdout, pieces: [] as Buffer[], size: 0 };
  const stderr = { listener: onStderr, pieces: [] as Buffer[], size: 0 };
  for await (const chunk of stream) {
    if (chunk.result) {
      await onResult?.(chunk.result);
      continue;
    }
    const kept = chunk.stream === "stderr" ? stderr : stdout;
    if (kept.size < room) kept.pieces.push(chunk.data.subarray(0, room - kept.size));
    kept.size += chunk.data.length;
    if (chunk.text) await kept.listener?.(chunk.text);
  }
  const result = await stream.result();
  const truncated = result.truncated || Math.max(stdout.size, stderr.size) > room;
  return { ...result, stdout: Buffer.concat(stdout.pieces), stderr: Buffer.concat(stderr.pieces), truncated };
}
