// A shell that keeps its state from one command to the next.
import type { Channel } from "./channel.js";
import { ignoring, NotFoundError, ShuttingDownError, UnavailableError } from "./errors.js";
import type { Command, RunOptions, StreamOptions } from "./options.js";
import { Result } from "./results.js";
import { collect, Stream, streamed } from "./streams.js";

const quoted = (word: string) => `'${word.replaceAll("'", "'\\''")}'`;

/** It belongs to its sandbox, so checkpoints carry it. In a copy, `copy.session({ name })` finds it. */
export class Session implements AsyncDisposable {
  readonly name: string;
  readonly #channel: Channel;
  readonly #which: { sandbox: string; user: string | undefined };

  /** @internal */
  constructor(channel: Channel, sandbox: string, name: string, user: string | undefined) {
    this.#channel = channel;
    this.#which = { sandbox, user };
    this.name = name;
  }

  #inIt(command: Command) {
    const script = typeof command === "string" ? command : command.map(quoted).join(" ");
    return { ...this.#which, session: this.name, command: script };
  }

  /** As the sandbox's `run`. `env` and `cwd` are for this command only. The session outlasts any failure. */
  async run(command: Command, options: Omit<RunOptions, "user"> = {}): Promise<Result> {
    return new Result(await collect(this.#channel, "exec", { ...options, ...this.#inIt(command) }));
  }

  stream(command: Command, { stdin, ...options }: Omit<StreamOptions, "user"> = {}): Stream<Result> {
    const all = streamed({ ...options, ...this.#inIt(command), stdinOpen: stdin !== undefined });
    return new Stream(this.#channel, "exec", all, (result) => new Result(result), stdin);
  }

  /** Ends the shell and its jobs. The next command runs in a new one. */
  async restart(): Promise<void> {
    await this.#channel.ask("restart_interpreter", { ...this.#which, interpreter: this.name });
  }

  /** Ends the shell and its jobs, and frees its name. */
  async close(): Promise<void> {
    const which = { ...this.#which, interpreter: this.name };
    await this.#channel.ask("remove_interpreter", which).catch(ignoring(NotFoundError));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(ignoring(UnavailableError, ShuttingDownError));
  }
}
