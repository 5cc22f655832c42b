// A sandbox's files.
import { open, stat } from "node:fs/promises";
import type { Channel } from "./channel.js";
import { downloadFolder, saveAs, uploadFolder } from "./copying.js";
import { ignoring, NotFoundError, SandpoolError, TooLargeError } from "./errors.js";
import { PIECE, short } from "./input.js";
import { type Abortable, type Actor, type Data, type HostPath, type Labels, pathOf } from "./options.js";
import type { Change, Entry } from "./results.js";
import { gather, pour, Stream, streamed } from "./streams.js";
import type { Fields } from "./wire.js";

const MOST_ENTRIES = 1_000_000;

type Range = Actor & { offset?: number; length?: number };

/** Changes in a folder, from when the watch began. Iterating over it never ends by itself. */
export class Watch implements AsyncIterable<Change>, AsyncDisposable {
  readonly #channel: Channel;
  readonly #which: Fields;
  readonly #signal: AbortSignal | undefined;
  #next = 0;

  /** @internal */
  constructor(channel: Channel, sandbox: string, watch: string, signal: AbortSignal | undefined) {
    this.#channel = channel;
    this.#which = { sandbox, watch };
    this.#signal = signal;
  }

  /** Waits for some, or gives none after `waitMs`. A call that is aborted loses none. */
  async changes(options: Abortable & { waitMs?: number } = {}): Promise<Change[]> {
    const all = { signal: this.#signal, ...options, ...this.#which, from: this.#next };
    const { changes, next } = await this.#channel.ask<{ changes: Change[]; next: number }>("changes", all);
    this.#next = next;
    return changes;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Change> {
    for (;;) yield* await this.changes();
  }

  async close(): Promise<void> {
    await this.#channel.call("unwatch", this.#which).catch(ignoring(NotFoundError));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** Each method acts as `user`, and a relative path starts where a command would. */
export class Files {
  readonly #channel: Channel;
  readonly #sandbox: string;

  /** @internal */
  constructor(channel: Channel, sandbox: string) {
    this.#channel = channel;
    this.#sandbox = sandbox;
  }

  #ask<T>(op: string, path: string, options: Actor & Fields): Promise<T> {
    return this.#channel.ask<T>(op, { ...options, sandbox: this.#sandbox, path });
  }

  /** Makes missing folders, and gives the size. If it fails, any old file is whole. */
  async write(path: string, data: Data, options: Actor & { mode?: number; attributes?: Labels } = {}): Promise<number> {
    if (data === undefined) throw new TypeError("write needs the data for the file");
    const bytes = short(data);
    const written = bytes
      ? this.#ask<Entry>("write_file", path, { ...options, data: bytes })
      : pour<Entry>(this.#channel, "write_file", { ...options, sandbox: this.#sandbox, path }, data);
    return (await written).size;
  }

  /** A file of any size, in chunks. The result is the count of bytes. */
  stream(path: string, options: Range = {}): Stream<number> {
    const all = streamed({ ...options, sandbox: this.#sandbox, path });
    return new Stream(this.#channel, "read_file", all, (result) => result.size as number);
  }

  /** Up to 256 MiB, unless `length` asks for more. */
  async read(path: string, options: Range = {}): Promise<Buffer> {
    return gather(this.stream(path, options), "use `stream` or `download`", options.length);
  }

  async readText(path: string, options: Range = {}): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** Copies a file of this host in, with its `rwx` bits, or what a folder has. Gives the count of bytes. */
  async upload(source: HostPath, path: string, actor: Actor = {}): Promise<number> {
    const status = await stat(source);
    if (status.isDirectory()) return uploadFolder(this, pathOf(source), path, actor);
    await using file = await open(source);
    return await this.write(path, file.createReadStream({ highWaterMark: PIECE }), {
      ...actor,
      mode: status.mode & 0o777,
    });
  }

  /** Copies a file out to this host, or what a folder has. Gives the count of bytes. */
  async download(path: string, destination: HostPath, actor: Actor = {}): Promise<number> {
    if ((await this.stat(path, actor)).type === "dir") return downloadFolder(this, path, pathOf(destination), actor);
    return saveAs(this.stream(path, actor), pathOf(destination), 0o666);
  }

  stat(path: string, options: Actor & { follow?: boolean } = {}): Promise<Entry> {
    return this.#ask("stat", path, options);
  }

  async exists(path: string, actor: Actor = {}): Promise<boolean> {
    try {
      await this.stat(path, actor);
      return true;
    } catch (error) {
      if (error instanceof SandpoolError && (error.errno === "ENOENT" || error.errno === "ENOTDIR")) return false;
      throw error;
    }
  }

  /** Sorted by name, with links as links. Throws `TooLargeError` beyond `limit`. */
  async listDir(path = ".", { limit = MOST_ENTRIES, ...actor }: Actor & { limit?: number } = {}): Promise<Entry[]> {
    const all: Entry[] = [];
    for (;;) {
      const options = { ...actor, startAfter: all.at(-1)?.name };
      const { entries, more } = await this.#ask<{ entries: Entry[]; more: boolean }>("list_dir", path, options);
      if (all.push(...entries) > limit) {
        throw new TooLargeError(`${JSON.stringify(path)} has more than ${limit} entries; list it with a command`);
      }
      if (!more || entries.length === 0) return all;
    }
  }

  async mkdir(path: string, options: Actor & { mode?: number; parents?: boolean } = {}): Promise<void> {
    await this.#ask("mkdir", path, options);
  }

  async move(path: string, to: string, actor: Actor = {}): Promise<void> {
    await this.#ask("move", path, { ...actor, to });
  }

  async remove(path: string, options: Actor & { recursive?: boolean } = {}): Promise<void> {
    await this.#ask("remove", path, options);
  }

  /** Makes `path` a link to `target`. */
  async symlink(path: string, target: string, actor: Actor = {}): Promise<void> {
    await this.#ask("symlink", path, { ...actor, target });
  }

  async watch(path: string, options: Actor & { recursive?: boolean } = {}): Promise<Watch> {
    const { watch } = await this.#ask<{ watch: string }>("watch", path, options);
    return new Watch(this.#channel, this.#sandbox, watch, options.signal);
  }
}
