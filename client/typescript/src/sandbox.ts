// One sandbox.
import { randomBytes } from "node:crypto";
import { resolve } from "node:path";
import { type Client, sharedClient } from "./client.js";
import { Desktop } from "./desktop/desktop.js";
import { ignoring, NotFoundError, ShuttingDownError, UnavailableError } from "./errors.js";
import { Files } from "./files.js";
import { acquire, type Acquired } from "./leases.js";
import { type Abortable, type Choices, type CodeOptions, type Command, commandFields, idOf } from "./options.js";
import { type HostPath, type InInterpreter, type Labels, type Language, pathOf } from "./options.js";
import type { ProcessOptions, RunOptions, StreamOptions, Surroundings, Terms } from "./options.js";
import { Forward, Tunnel } from "./ports.js";
import { Process } from "./processes.js";
import { type Checkpoint, CodeResult, type Fetched, type InterpreterInfo, parse, Result } from "./results.js";
import type { Isolation, Preview, ProcessInfo, SandboxInfo, Synced } from "./results.js";
import { Session } from "./sessions.js";
import { asItIs, collect, gather, Stream, streamed } from "./streams.js";
import { type Fields, fieldsOf } from "./wire.js";
import { fetchCommits, type FetchOptions } from "./workspace/fetch.js";
import { sendChanges } from "./workspace/sending.js";
import { Survey } from "./workspace/shipment.js";

type Waiting = Abortable & { waitMs?: number };
/** If `lossless`, it blocks rather than drop output before you attach. */
type SpawnOptions = ProcessOptions & { lossless?: boolean };

/** It ends with its `await using` block, at `release`, at its `ttlMs`, or, unless it is `detached`, with its client. */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  isolation: Isolation;
  /** Whether it was ready when it was asked for. */
  readonly warm: boolean;
  readonly #client: Client;
  /** What a sync sends by default. */
  #workspace: Choices & { folder: string } = { folder: "." };

  private constructor(client: Client, { sandbox, isolation, warm }: Acquired) {
    this.#client = client;
    this.id = client.channel.fullId(sandbox);
    this.isolation = isolation;
    this.warm = warm;
  }

  /** Acquires a clean machine. */
  static async create(options: Terms & { client?: Client } = {}): Promise<Sandbox> {
    if (typeof options !== "object") throw new TypeError("give the template as in `Sandbox.create({ template })`");
    const { client = sharedClient, ...terms } = options;
    const box = new Sandbox(client, await acquire(client.channel, terms));
    const { workspace, ignored, include, exclude } = terms;
    if (workspace !== undefined) box.#workspace = { folder: resolve(pathOf(workspace)), ignored, include, exclude };
    return box;
  }

  /** One of yours, by its id or name. Its time to live stays as it is, and a paused one stays paused. */
  static async attach(id: string, options: Abortable & { client?: Client } = {}): Promise<Sandbox> {
    const { client = sharedClient, signal } = options;
    const [info] = await client.sandboxes({ sandbox: String(id), signal });
    return Sandbox.fromInfo(info!, { client });
  }

  /** One that `sandboxes` has listed. */
  static fromInfo({ id, isolation }: SandboxInfo, { client = sharedClient }: { client?: Client } = {}): Sandbox {
    return new Sandbox(client, { sandbox: id, isolation, warm: false });
  }

  #ask<T>(op: string, options: Abortable & Fields = {}): Promise<T> {
    return this.#client.channel.ask<T>(op, { ...options, sandbox: this.id });
  }

  #stream<T>(op: string, { stdin, ...options }: StreamOptions & Fields, parse: (result: Fields) => T): Stream<T> {
    const all = streamed({ ...options, sandbox: this.id, stdinOpen: stdin === undefined ? undefined : true });
    return new Stream(this.#client.channel, op, all, parse, stdin);
  }

  get files(): Files {
    return new Files(this.#client.channel, this.id);
  }

  get desktop(): Desktop {
    return new Desktop(this);
  }

  /** Waits for its end. A failure or a timeout is in the result. Aborting kills all that it started. */
  async run(command: Command, options: RunOptions = {}): Promise<Result> {
    const all = { ...options, ...commandFields(command), sandbox: this.id };
    return new Result(await collect(this.#client.channel, "exec", all));
  }

  /** Runs a command, and gives its output as it comes. It blocks while you do not read. */
  stream(command: Command, options: StreamOptions = {}): Stream<Result> {
    return this.#stream("exec", { ...options, ...commandFields(command) }, (result) => new Result(result));
  }

  /** Runs a notebook's cell. A timeout or an abort interrupts it, and the interpreter keeps its state. */
  async runCode(code: string, options: CodeOptions = {}): Promise<CodeResult> {
    return new CodeResult(await collect(this.#client.channel, "run_code", { ...options, code, sandbox: this.id }));
  }

  /** With `results`, each result is a chunk too, in order with the output. */
  streamCode(code: string, { results, ...options }: InInterpreter & { results?: boolean } = {}): Stream<CodeResult> {
    return this.#stream("run_code", { ...options, code, streamResults: results }, (result) => new CodeResult(result));
  }

  /** For `runCode`'s `interpreter`, with a folder and variables of its own. One that exists stays as it is. */
  async startInterpreter(name: string, options: Surroundings & { language?: Language } = {}): Promise<InterpreterInfo> {
    return parse.interpreter(await this.#ask("start_interpreter", { ...options, interpreter: name }));
  }

  /** Those of all users, oldest first. Sessions are among them. */
  async interpreters(): Promise<InterpreterInfo[]> {
    return (await this.#ask<{ interpreters: Fields[] }>("interpreters")).interpreters.map(parse.interpreter);
  }

  /** Ends its process and all that this started. Its next code runs in a new one. */
  async restartInterpreter(name = "python", options: { user?: string } = {}): Promise<void> {
    await this.#ask("restart_interpreter", { ...options, interpreter: name });
  }

  async removeInterpreter(name: string, options: { user?: string } = {}): Promise<void> {
    await this.#ask("remove_interpreter", { ...options, interpreter: name });
  }

  /** A shell that keeps its folder, variables and functions. It is a new one, unless one has that name. */
  async session(options: Surroundings & { name?: string } = {}): Promise<Session> {
    const { name = `session-${randomBytes(4).toString("hex")}`, ...surroundings } = options;
    await this.startInterpreter(name, { ...surroundings, language: "bash" });
    return new Session(this.#client.channel, this.id, name, options.user);
  }

  #process = (info: ProcessInfo) => new Process(this.#client.channel, this.id, info);

  /** Starts a background process. */
  async spawn(command: Command, options: SpawnOptions = {}): Promise<Process> {
    return this.#process(await this.#ask("spawn", { ...options, ...commandFields(command) }));
  }

  /** As `spawn`, on a terminal. By default it runs the user's login shell. */
  async terminal(
    options: SpawnOptions & { command?: Command; rows?: number; columns?: number } = {},
  ): Promise<Process> {
    const { command = [], ...rest } = options;
    return this.#process(await this.#ask("terminal", { ...rest, ...commandFields(command) }));
  }

  async processes(): Promise<Process[]> {
    return (await this.#ask<{ processes: ProcessInfo[] }>("processes")).processes.map(this.#process);
  }

  /** Dials a port on the guest's loopback, which needs no network. */
  connect(port: number, options: Abortable = {}): Tunnel {
    return new Tunnel(this.#client.channel, this.id, port, options);
  }

  /** Serves that port on a loopback port, which any user of this host can reach, or on a private Unix socket. */
  async forward(port: number, local: number | HostPath = 0): Promise<Forward> {
    if (!(Number.isInteger(port) && port > 0 && port < 65536)) throw new RangeError("a port is from 1 to 65535");
    await this.info();
    return Forward.start(() => this.connect(port), typeof local === "number" ? local : pathOf(local));
  }

  /** A new URL at which the gateway serves that port, for an hour by default. */
  async preview(port: number, options: { public?: boolean; ttlMs?: number } = {}): Promise<Preview> {
    return parse.preview(await this.#ask("add_preview", { ...options, port }));
  }

  async previews(): Promise<Preview[]> {
    return (await this.#ask<{ previews: Fields[] }>("list_previews")).previews.map(parse.preview);
  }

  /** One, those of a port, or all. Their open connections are cut. */
  async revokePreviews(which?: Preview | number): Promise<void> {
    await this.#ask("revoke_previews", typeof which === "object" ? { preview: which.id } : { port: which });
  }

  /** The changes in its workspace, as a patch for `git apply` of up to 256 MiB. `ignored` adds ignored files. */
  async diff(options: Abortable & { ignored?: boolean } = {}): Promise<Buffer> {
    return gather(this.#stream("diff", options, asItIs), "use `sandpool diff`");
  }

  /**
   * Puts your folder's changes into its workspace, and leaves the rest. `force` overwrites its own changes. The folder
   * and the choices are by default those that it was acquired with, or last synced with.
   */
  async sync(options: Abortable & Choices & { folder?: HostPath; force?: boolean } = {}): Promise<Synced> {
    const last = this.#workspace;
    const { force = false, signal, ignored = last.ignored, include = last.include, exclude = last.exclude } = options;
    const unknown = Object.keys(options).find((name) => !/^(folder|force|signal|ignored|(in|ex)clude)$/.test(name));
    if (unknown) throw new TypeError(`unknown option \`${unknown}\``);
    const folder = resolve(pathOf(options.folder ?? last.folder));
    await using survey = await Survey.of(folder, { ignored, include, exclude }, signal);
    const synced = await sendChanges(this.#client.channel, this.id, survey, force);
    this.#workspace = { folder, ignored, include, exclude };
    return synced;
  }

  /** Brings its commits into your repository as a branch, and changes nothing else there. */
  async fetch(options: FetchOptions = {}): Promise<Fetched> {
    return fetchCommits(this.#client.channel, await this.info(), options);
  }

  /** Saves memory, processes and disk, and goes on. The checkpoint lasts until it is deleted. */
  async checkpoint(options: Abortable & { name?: string; labels?: Labels } = {}): Promise<Checkpoint> {
    return parse.checkpoint(await this.#ask("checkpoint", options));
  }

  /** Rolls it back. Its open requests end with `InterruptedError`. */
  async restore(checkpoint: Checkpoint | string, options: Waiting & { fromDisk?: boolean } = {}): Promise<void> {
    this.isolation = (await this.#ask<Acquired>("restore", { ...options, checkpoint: idOf(checkpoint) })).isolation;
  }

  /** Running copies: all that were asked for, or none. Release each by itself. */
  async fork(count = 1, options: Waiting = {}): Promise<Sandbox[]> {
    const made = await this.#ask<{ sandboxes: string[]; isolation: Isolation }>("fork", { ...options, count });
    return made.sandboxes.map((sandbox) => {
      const copy = new Sandbox(this.#client, { sandbox, isolation: made.isolation, warm: false });
      copy.#workspace = this.#workspace;
      return copy;
    });
  }

  /** Stops its processes until the next command or file op. Gives whether its state is also in the store. */
  async pause(options: Abortable = {}): Promise<boolean> {
    return (await this.#ask<{ saved: boolean }>("pause", options)).saved;
  }

  async resume(options: Waiting & { fromDisk?: boolean } = {}): Promise<void> {
    await this.#ask("resume", options);
  }

  async info(): Promise<SandboxInfo> {
    return (await this.#client.sandboxes({ sandbox: this.id }))[0]!;
  }

  /** Its time to live, counted from now. */
  async setTtl(ttlMs: number): Promise<void> {
    await this.#ask("set_ttl", { ttlMs });
  }

  /** Adds or replaces these, and leaves the rest. */
  async setLabels(labels: Labels, options: { remove?: readonly string[] } = {}): Promise<void> {
    await this.#ask("set_labels", { ...options, labels });
  }

  /** Replaces its rules, and cuts its connections to the network. */
  async setNetwork(rules: readonly string[], { headers }: Pick<Terms, "headers"> = {}): Promise<void> {
    await this.#ask("set_network", { network: rules, headers: headers?.map(fieldsOf) });
  }

  /** Destroys it. One that has already ended is no error. */
  async release(): Promise<void> {
    await this.#ask("release").catch(ignoring(NotFoundError));
  }

  /** If the daemon is away, the sandbox will not be reclaimed, or its time to live will end it. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.release().catch(ignoring(UnavailableError, ShuttingDownError));
  }
}
