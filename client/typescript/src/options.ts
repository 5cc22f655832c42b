// The options that several methods share. Durations are milliseconds, and sizes are bytes.
import { fileURLToPath } from "node:url";
import type { Checkpoint, Shown } from "./results.js";

/** A script for bash (or for sh, if the image has no bash), or a program and its arguments, which no shell sees. */
export type Command = string | readonly string[];
export type HostPath = string | URL;
/** Text is sent as UTF-8. Node's streams and the web's are async iterables. */
export type Data = string | Uint8Array | Blob | Iterable<Uint8Array | string> | AsyncIterable<Uint8Array | string>;
export type Language = "python" | "bash" | "javascript";
export type Labels = Readonly<Record<string, string>>;
/** It gets each piece as it comes. If it returns a promise, the next piece waits for that. */
export type Listener<T> = (news: T) => unknown;

export type Abortable = {
  /** Cancels the request, which then rejects with the signal's reason. */
  signal?: AbortSignal;
};

export type Actor = Abortable & { user?: string; cwd?: string };
export type Surroundings = Actor & { env?: Readonly<Record<string, string>> };
export type ProcessOptions = Surroundings & { timeoutMs?: number };
export type StreamOptions = ProcessOptions & { stdin?: Data };

export type Output = {
  onStdout?: Listener<string>;
  onStderr?: Listener<string>;
  /** How many bytes of each stream the result keeps: 4 MiB by default. */
  maxOutput?: number;
};

export type RunOptions = StreamOptions & Output;

export type InInterpreter = ProcessOptions & {
  /** Its name. It is made at its first use. By default it is the one that is named after the language. */
  interpreter?: string;
  /** By default the interpreter's, or Python for a new one. */
  language?: Language;
  /** First end the interpreter, and use a new one. */
  reset?: boolean;
};

export type CodeOptions = InInterpreter & Output & { onResult?: Listener<Shown> };

/** Which of a folder's files are in a workspace. */
export type Choices = {
  /** Whether it has all the files that git ignores too. */
  ignored?: boolean;
  /** Patterns, as in a .gitignore, for the ignored files that it has too. */
  include?: readonly string[];
  /** Patterns for files that it never has. ".git" leaves out the history. */
  exclude?: readonly string[];
};

/** What is set in a sandbox's requests to one host, on their way out. A value may have `${secret:NAME}` in it. */
export type HostHeaders = {
  host: string;
  set: Labels;
  /** A header that is named here is set only in a request that has it with this value. */
  onlyIf?: Labels;
};

export type SecretOptions = {
  /** It has no hosts, and goes wherever a sandbox's `headers` put it. */
  forHeaders?: boolean;
  labels?: Labels;
};

export type Mount = { volume: string; path: string; readOnly?: boolean };

/** What a sandbox is acquired with. */
export type Terms = Surroundings &
  Choices & {
    template?: string;
    /** Start from this checkpoint, or from the one with this id or name, instead of a template. */
    checkpoint?: Checkpoint | string;
    fromDisk?: boolean;
    /** Or from this container image. Its first use makes a template of it. */
    image?: string;
    /** Stands for its id. No other sandbox of yours may have it. */
    name?: string;
    vcpus?: number;
    memory?: number;
    disk?: number;
    volumes?: readonly Mount[];
    /** A folder of yours, which the sandbox has at /workspace. Of a git repository, it has no ignored files. */
    workspace?: HostPath;
    readOnly?: boolean;
    /** Rules such as "example.com:443" or "public". By default the template's. */
    network?: readonly string[];
    /** The names of secrets that it can use. */
    secrets?: readonly string[];
    headers?: readonly HostHeaders[];
    /** The most bytes that it may send, and receive, in a second. */
    bandwidth?: number;
    waitMs?: number;
    ttlMs?: number;
    /** Whether it outlives this process. */
    detached?: boolean;
    labels?: Labels;
    idempotencyKey?: string;
  };

/** One step of a template's build. */
export type Step = { user?: string } & (
  { run: Command; timeoutMs?: number; network?: readonly string[] } | { copy: HostPath; to?: string }
);

/** The keys of a template's file. */
export type Recipe = Surroundings & {
  image?: string;
  /** In place of an image: tar archives, lowest first. */
  layers?: readonly HostPath[];
  dockerfile?: HostPath;
  /** The folder that the Dockerfile copies from. By default its own. */
  context?: HostPath;
  target?: string;
  buildArgs?: Readonly<Record<string, string>>;
  /** Rules for the Dockerfile's steps, in place of `network`. */
  buildNetwork?: readonly string[];
  /** Whether the ENTRYPOINT and CMD are running in each sandbox. */
  service?: boolean;
  packages?: readonly string[];
  steps?: readonly Step[];
  start?: Command;
  /** A command, or a port. */
  ready?: Command | number;
  readyTimeoutMs?: number;
  afterCopy?: Command;
  warmup?: readonly string[];
  prime?: readonly string[];
  python?: string;
  pythonPrime?: readonly string[];
  network?: readonly string[];
  mirrors?: { pip?: string; npm?: string; apt?: string };
  backend?: string;
  warm?: number;
  warmMax?: number;
  spare?: number;
  max?: number;
  vcpus?: number;
  memory?: number;
  disk?: number;
  fresh?: boolean;
  onOutput?: Listener<string>;
};

/** @internal */
export const commandFields = (command: Command) => (typeof command === "string" ? { command } : { argv: command });
/** @internal */
export const pathOf = (path: HostPath): string => (path instanceof URL ? fileURLToPath(path) : path);
/** @internal */
export const idOf = (checkpoint: Checkpoint | string): string =>
  typeof checkpoint === "string" ? checkpoint : checkpoint.id;
