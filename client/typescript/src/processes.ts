// Background processes and terminals.
import type { Channel } from "./channel.js";
import { piecesOf } from "./input.js";
import type { Abortable, Data } from "./options.js";
import { Logs, type ProcessInfo, Result } from "./results.js";
import { Stream, WINDOW } from "./streams.js";
import { type Fields, fieldsOf } from "./wire.js";

/** As the guest numbers them, whatever this host does. */
const SIGNALS = { SIGHUP: 1, SIGINT: 2, SIGQUIT: 3, SIGKILL: 9, SIGUSR1: 10, SIGUSR2: 12, SIGTERM: 15 };

/** It belongs to its sandbox, so it outlives this object, and checkpoints carry it. */
export class Process {
  /** As it was when it was started or listed. */
  readonly info: ProcessInfo;
  readonly #channel: Channel;
  readonly #which: Fields;

  /** @internal */
  constructor(channel: Channel, sandbox: string, info: ProcessInfo) {
    this.#channel = channel;
    this.#which = { sandbox, process: info.process };
    this.info = info;
  }

  #call(op: string, fields: Fields, signal?: AbortSignal): Promise<Fields> {
    return this.#channel.call(op, { ...fields, ...this.#which }, signal);
  }

  /** Its retained output, and then all that follows. Closing the stream leaves it running, unless `hangUp`. */
  attach(options: Abortable & { replay?: boolean; hangUp?: boolean } = {}): Stream<Result> {
    const all = { ...options, ...this.#which, window: WINDOW };
    return new Stream(this.#channel, "attach", all, (result) => new Result(result));
  }

  /** Its end, with the last 256 KiB of output. Throws `TimeoutError` if it is still running by then. */
  async wait(options: Abortable & { timeoutMs?: number } = {}): Promise<Result> {
    return new Result(await this.#call("wait", fieldsOf(options), options.signal));
  }

  /** The last 256 KiB of its output so far. It need not have ended. */
  async logs(): Promise<Logs> {
    return new Logs(await this.#call("logs", {}));
  }

  /** Resolves once the bytes are in its stdin. */
  async write(data: Data, { signal }: Abortable = {}): Promise<void> {
    for await (const piece of piecesOf(data, signal)) await this.#call("input", { data: piece }, signal);
  }

  /** On a terminal, this types Ctrl-D. */
  async closeStdin(): Promise<void> {
    await this.#call("input", { eof: true });
  }

  /** By default it ends the process and all that this started. */
  async kill(signal: keyof typeof SIGNALS | number = "SIGKILL"): Promise<void> {
    if (typeof signal === "string" && !Object.hasOwn(SIGNALS, signal))
      throw new TypeError(`give ${signal} as a number`);
    await this.#call("signal", { signal: typeof signal === "string" ? SIGNALS[signal] : signal });
  }

  async resize(rows: number, columns: number): Promise<void> {
    await this.#call("resize", { rows, columns });
  }
}
