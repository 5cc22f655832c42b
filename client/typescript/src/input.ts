// A request's input, sent in pieces.
import { addAbortSignal, Readable } from "node:stream";
import { ReadableStream } from "node:stream/web";
import { SandpoolError } from "./errors.js";
import type { Call } from "./link.js";
import type { Data } from "./options.js";

export const PIECE = 256 << 10;
const SENDS_AT_ONCE = 4;

function whole(data: unknown): Uint8Array | undefined {
  if (typeof data === "string") return Buffer.from(data);
  return data instanceof Uint8Array ? data : undefined;
}

/** Its bytes, if they are all there and fit in one piece. */
export function short(data: Data | undefined): Uint8Array | undefined {
  const bytes = typeof data === "string" && data.length > PIECE ? undefined : whole(data);
  return bytes && bytes.length <= PIECE ? bytes : undefined;
}

/** A stream that waits for more would keep the process alive, so `signal` destroys it. */
export async function* piecesOf(data: Data, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
  const all = whole(data);
  let source = all ? [all] : data instanceof Blob ? data.stream() : data;
  if (!(Symbol.iterator in Object(source) || Symbol.asyncIterator in Object(source))) {
    throw new TypeError("data is text, a Uint8Array, a Blob, a stream or an iterable; for JSON, use JSON.stringify");
  }
  if (source instanceof ReadableStream) source = Readable.fromWeb(source);
  if (signal && source instanceof Readable) addAbortSignal(signal, source);
  try {
    for await (const part of source) {
      const bytes = whole(part);
      if (!bytes) throw new TypeError(`data comes as text or as a Uint8Array, not as ${typeof part}`);
      for (let at = 0; at < bytes.length; at += PIECE) yield bytes.subarray(at, at + PIECE);
    }
  } catch (error) {
    throw signal?.aborted ? signal.reason : error;
  }
}

/** If the source fails, so does the target: input with a gap must never be taken for the whole. */
export async function feed(target: Call, data: Data): Promise<void> {
  const { link, request } = target;
  const sends: Call[] = [];
  if (target.isOver) return;
  const ended = new AbortController();
  target.onOver = () => ended.abort();
  try {
    for await (const piece of piecesOf(data, ended.signal)) {
      if (target.isOver) return;
      if (sends.push(link.open("send", { request: request.id, data: piece })) < SENDS_AT_ONCE) continue;
      // If a send has failed, so has its target, whose own reply says why.
      if (
        (await sends
          .shift()
          ?.result()
          .catch((error: unknown) => error)) instanceof SandpoolError
      )
        return;
    }
    if (!target.isOver) link.tell("send", { request: request.id, eof: true });
  } catch (error) {
    if (!target.isOver) target.abandon(error);
  }
}
