// Reads this host's folders. No link is followed, even while the folder changes.
//
// Node cannot open a name relative to a descriptor, so Linux's /proc/self/fd stands in for that. The calls block,
// which is several times faster than Node's thread pool. Callers give the event loop its turns.
import { type BigIntStats, closeSync, constants, fstatSync, lstatSync, openSync } from "node:fs";
import { readdirSync, readFileSync, readlinkSync, realpathSync, statSync } from "node:fs";
import { basename, dirname } from "node:path";
import { codeOf, TooLargeError, UnsupportedError } from "../errors.js";
import { bytesOf, nameFrom } from "../wire.js";

/** Bytes, one to a character, as names on a disk need not be UTF-8. */
export type Raw = string;

export const bufferOf = (raw: Raw): Buffer => Buffer.from(raw, "latin1");
export const rawOf = (name: string): Raw => bytesOf(name).toString("latin1");
export const nameOf = (raw: Raw): string => nameFrom(bufferOf(raw));
/** For a message. */
export const quote = (raw: Raw): string => JSON.stringify(nameOf(raw));

export const DEEPEST = 128;
/** An index of some millions of files. Node has no longer strings. */
const LARGEST_READ = 500 << 20;
/** Opens a folder that may be passed through, but not listed. */
export const O_PATH = 0o10000000;
const CHANGED = new Set(["ENOENT", "ELOOP", "ENOTDIR", "EINVAL", "ENXIO"]);

/** A plain file, a link or a folder, by its name in a folder that is open. */
export interface Found {
  folder: Folder;
  name: Raw;
  path: Raw;
  status: BigIntStats;
}

class Descriptor implements Disposable {
  constructor(readonly fd: number) {}

  status(): BigIntStats {
    return fstatSync(this.fd, { bigint: true });
  }

  [Symbol.dispose](): void {
    closeSync(this.fd);
  }
}

export type File = Descriptor;

export class Folder extends Descriptor {
  readonly handle = `/proc/self/fd/${this.fd}`;

  /** One that the user has named, so its path may have links. */
  static open(path: Raw, flags = constants.O_RDONLY): Folder {
    if (process.platform !== "linux") throw new UnsupportedError("only Linux can send a folder; write single files");
    return new Folder(openSync(bufferOf(path), flags | constants.O_DIRECTORY));
  }

  at(name: Raw): Buffer {
    return bufferOf(`${this.handle}/${name}`);
  }

  /** Where it is now, with no links. */
  get path(): Raw {
    return readlinkSync(this.handle, "latin1");
  }

  /** Gives undefined for what has gone, or become something else, since it was listed. */
  unlessChanged<T>(action: () => T): T | undefined {
    try {
      return action();
    } catch (error) {
      if (CHANGED.has(codeOf(error))) return undefined;
      if (error instanceof Error) error.message = error.message.replace(this.handle, () => nameOf(this.path));
      throw error;
    }
  }

  #open(path: Raw, flags: number): number | undefined {
    const slash = path.indexOf("/");
    if (slash < 0) return this.unlessChanged(() => openSync(this.at(path), flags | constants.O_NOFOLLOW));
    using next = this.folder(path.slice(0, slash), O_PATH);
    return next && next.#open(path.slice(slash + 1), flags);
  }

  /** Undefined if the path is missing, is of another kind, or has a link anywhere in it. */
  folder(path: Raw, flags = constants.O_RDONLY): Folder | undefined {
    const fd = this.#open(path, flags | constants.O_DIRECTORY);
    return fd === undefined ? undefined : new Folder(fd);
  }

  /** Likewise for a plain file. */
  file(path: Raw): File | undefined {
    const fd = this.#open(path, constants.O_NONBLOCK | constants.O_NOCTTY);
    if (fd !== undefined && !fstatSync(fd).isFile()) return void closeSync(fd);
    return fd === undefined ? undefined : new Descriptor(fd);
  }

  /** Likewise for its contents. */
  read(path: Raw): Raw | undefined {
    using file = this.file(path);
    if (file && file.status().size > LARGEST_READ)
      throw new TooLargeError(`${quote(path)} is over 500 MiB; move it out`);
    return file && readFileSync(file.fd, "latin1");
  }

  has(name: Raw): boolean {
    return this.unlessChanged(() => lstatSync(this.at(name), { throwIfNoEntry: false })) !== undefined;
  }

  /** Undefined if it is missing, or of another kind. */
  find(name: Raw, path: Raw): Found | undefined {
    const status = this.unlessChanged(() => lstatSync(this.at(name), { bigint: true }));
    const isSent = status && (status.isFile() || status.isDirectory() || status.isSymbolicLink());
    return isSent ? { folder: this, name, path, status } : undefined;
  }

  /** By name, and with `prefix` before each path. */
  *list(prefix: Raw): Generator<Found> {
    if (prefix.split("/").length > DEEPEST) {
      throw new TooLargeError(`${quote(prefix)} is more than ${DEEPEST} folders deep; move it out`);
    }
    for (const name of readdirSync(this.handle, "latin1").sort()) {
      const found = this.find(name, prefix + name);
      if (found) yield found;
    }
  }
}

/** Undefined if it leads nowhere. */
export function realPath(path: Raw): Raw | undefined {
  try {
    return realpathSync.native(bufferOf(path), "latin1");
  } catch {
    return undefined;
  }
}

/** For a path that may have links. It is empty if there is no such file. */
export function readNamedFile(path: Raw): Raw {
  const real = realPath(path);
  if (!real || !statSync(bufferOf(real)).isFile()) return "";
  using folder = Folder.open(dirname(real), O_PATH);
  return folder.read(basename(real)) ?? "";
}

/** Each of them, and all that is in it. */
export function* walk(starts: Iterable<Found>): Generator<Found> {
  for (const found of starts) {
    yield found;
    using inner = found.status.isDirectory() ? found.folder.folder(found.name) : undefined;
    if (inner) yield* walk(inner.list(found.path + "/"));
  }
}

export function* walkPath(path: Raw, prefix: Raw = ""): Generator<Found> {
  using folder = Folder.open(path);
  yield* walk(folder.list(prefix));
}
