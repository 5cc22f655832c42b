// What requests give back. docs/protocol.md defines the fields.
import type { HostHeaders, Labels, Language, Mount } from "./options.js";
import { type Fields, recordOf } from "./wire.js";

export type Isolation = "kvm" | "gvisor" | "emulated";

/** Output as text, in which invalid bytes are U+FFFD, and as it was. */
export class Logs {
  declare readonly stdout: string;
  declare readonly stderr: string;
  declare readonly stdoutBytes: Buffer;
  declare readonly stderrBytes: Buffer;
  /** Some output was dropped. */
  declare readonly truncated: boolean;

  /** @internal */
  constructor({ stdout = Buffer.of(), stderr = Buffer.of(), ...rest }: Fields) {
    Object.assign(this, { stdout: String(stdout), stderr: String(stderr) }, recordOf(rest));
    // So that printing it, or making JSON of it, shows the output once.
    Object.defineProperties(this, { stdoutBytes: { value: stdout }, stderrBytes: { value: stderr } });
  }
}

class Ended extends Logs {
  declare readonly timedOut: boolean;
  /** What it cost. A sandbox from a checkpoint of release 0.1.0 does not say. */
  declare readonly durationMs?: number;
  declare readonly cpuMs?: number;
  declare readonly peakMemoryBytes?: number;
  /** The hosts that the sandbox's rules kept it from meanwhile. */
  declare readonly networkRefused: string[];

  /** @internal */
  constructor(result: Fields) {
    super({ ...result, network_refused: result.network_refused ?? [] });
  }
}

/** How a command ended. */
export class Result extends Ended {
  declare readonly exitCode: number;
  declare readonly signal?: number;
  declare readonly oomKilled: boolean;

  get ok(): boolean {
    return this.exitCode === 0;
  }

  /** Throws `CommandFailedError` unless it exited with 0. */
  check(): this {
    if (!this.ok) throw new CommandFailedError(this);
    return this;
  }
}

export class CommandFailedError extends Error {
  override name = "CommandFailedError";

  constructor(readonly result: Result) {
    const how = result.timedOut ? "timed out" : result.oomKilled ? "ran out of memory" : "failed";
    const refused = result.networkRefused.join(", ");
    super(
      `the command ${how}, with the exit code ${result.exitCode} and the stderr ` +
        JSON.stringify(result.stderr.slice(-1000)) +
        (refused && `. The sandbox was not allowed to reach ${refused}; give it a \`network\` rule for that`),
    );
  }
}

/** One object that code showed, in each form that it offers. */
export interface Shown {
  text: string;
  isValue: boolean;
  png?: Buffer;
  jpeg?: Buffer;
  pdf?: Buffer;
  javascript?: string;
  svg?: string;
  html?: string;
  markdown?: string;
  latex?: string;
  /** A DataFrame or a Series, as JSON with `columns`, `index`, `data` and `rows`. */
  table?: string;
  /** These two are JSON: a list or a dict of Python's, and the data in a figure. */
  json?: string;
  chart?: string;
}

export class CodeResult extends Ended {
  declare readonly results: Shown[];
  declare readonly exception?: { name: string; message: string; traceback: string };
  declare readonly fresh: boolean;
  declare readonly stateLost: boolean;
  /** 1 for an interpreter's first code, and so on. */
  declare readonly executionCount?: number;

  /** The text of the last expression. */
  get value(): string | undefined {
    return this.results.find((one) => one.isValue)?.text;
  }
}

/** A piece of a stream. `text` holds only whole characters, so it may lag `data` by three bytes. */
export interface Chunk {
  stream: "stdout" | "stderr" | "data" | "progress" | "result";
  data: Buffer;
  text: string;
  /** Only for the stream "result", whose `text` is that of this result and a line's end. */
  result?: Shown;
}

export interface Entry {
  name: string;
  type: "file" | "dir" | "symlink" | "other";
  size: number;
  mode: number;
  uid: number;
  gid: number;
  mtimeMs: number;
  target?: string;
  atimeMs?: number;
  ctimeMs?: number;
  /** Its extended attributes under "user.", without that. */
  attributes?: Labels;
}

export interface Change {
  kind: "created" | "written" | "attributes" | "removed" | "missed";
  path: string;
  dir: boolean;
  cause?: "direct" | "move" | "write_file";
}

export interface ProcessInfo {
  process: string;
  pid: number;
  argv: string[];
  running: boolean;
  exitCode?: number;
  terminal: boolean;
  /** Only in a list. `env` has the variables that the sandbox's other commands do not have. */
  env?: Labels;
  cwd?: string;
}

export interface InterpreterInfo {
  name: string;
  language: Language;
  user: string;
  /** It has none until its first code, and after a restart. */
  pid?: number;
  busy: boolean;
  /** If it was started with one of its own. */
  cwd?: string;
}

export interface Synced {
  written: number;
  removed: number;
}

export interface Fetched {
  branch: string;
  commit: string;
  /** How many were new to the repository. */
  commits: number;
}

export interface Checkpoint {
  id: string;
  name?: string;
  parent?: string;
  labels: Labels;
  sandbox: string;
  template: string;
  backend: string;
  isolation: Isolation;
  createdMs: number;
  size: number;
  pauseUs?: number;
}

export interface SandboxInfo {
  id: string;
  name?: string;
  template: string;
  state: "running" | "paused";
  onDisk: boolean;
  checkpoint?: string;
  isolation: Isolation;
  detached: boolean;
  labels: Labels;
  network: string[];
  user: string;
  cwd?: string;
  vcpus?: number;
  memory?: number;
  disk?: number;
  volumes?: Mount[];
  secrets?: string[];
  headers?: HostHeaders[];
  hasIdempotencyKey?: boolean;
  ageMs: number;
  ttlMs: number;
  reclaimMs?: number;
  cpuMs: number;
  cpuPercent: number;
  memoryBytes: number;
  hostPid?: number;
  networkSentBytes: number;
  networkReceivedBytes: number;
}

export interface Volume {
  name: string;
  /** The most that it can hold. */
  size: number;
  usedBytes: number;
  createdMs: number;
  /** How many sandboxes read it, or else the id of the one that may write to it. */
  readers: number;
  writer?: string;
}

export interface Secret {
  name: string;
  hosts: string[];
  /** What its variable holds in a sandbox. */
  placeholder: string;
  changedMs: number;
  labels: Labels;
}

export interface Preview {
  id: string;
  port: number;
  /** It has the token in it. */
  url: string;
  /** None if it is public. A program can send it in the header X-Sandpool-Token. */
  token?: string;
  expiresMs: number;
}

export interface Built {
  template: string;
  isolation: Isolation;
  cachedSteps: number;
  replaced: boolean;
}

/** The protocol has more figures than are named here. */
export interface Pool extends Fields {
  template: string;
  /** Of which an acquire made the template. */
  image?: string;
  state: "building" | "ready" | "asleep" | "failed";
  blocked?: string;
  warm: number;
  leased: number;
  waiting: number;
  max: number;
  hits: number;
  misses: number;
}

export interface Stats extends Fields {
  pools: Pool[];
  backend: string;
  isolation: Isolation;
  draining: boolean;
  diskFull: boolean;
  memoryFreeBytes: number;
}

/** @internal The protocol calls a thing's id or name after its kind. */
function renaming<T>(from: string, to: keyof T): (record: unknown) => T {
  return (record) => {
    const { [from]: value, ...rest } = record as Fields;
    return { [to]: value, ...rest } as T;
  };
}

/** @internal */
export const parse = {
  checkpoint: renaming<Checkpoint>("checkpoint", "id"),
  interpreter: renaming<InterpreterInfo>("interpreter", "name"),
  preview: renaming<Preview>("preview", "id"),
  sandbox: renaming<SandboxInfo>("sandbox", "id"),
  secret: renaming<Secret>("secret", "name"),
  volume: renaming<Volume>("volume", "name"),
};
