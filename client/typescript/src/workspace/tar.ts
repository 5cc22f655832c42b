// Packs files as GNU tar does. Libraries for this take only names that are UTF-8.
import { readlinkSync, readSync, realpathSync, statSync } from "node:fs";
import { basename, dirname } from "node:path";
import { PIECE } from "../input.js";
import { bytesOf } from "../wire.js";
import { bufferOf, type File, Folder, type Found, O_PATH, type Raw, rawOf, walk } from "./folders.js";

const BLOCK = 512;
const LONGEST_NAME = 100;
const TYPES = { file: "0", link: "2", gone: "3", folder: "5", longTarget: "K", longPath: "L" };

/** What is on the disk, or else what is made up. A character device stands for a path that has gone. */
export type Member = (Found & { seconds?: number }) | Made;
export interface Made {
  path: Raw;
  type: "folder" | "gone" | "file";
  mode: number;
  seconds?: number;
  text?: Raw;
}

const padding = (size: number) => Buffer.alloc((BLOCK - (size % BLOCK)) % BLOCK);

function* header(
  path: Raw,
  type: keyof typeof TYPES,
  mode = 0,
  seconds = 0,
  size = 0,
  target = "",
): Generator<Buffer, void> {
  for (const [kind, text] of [["longTarget", target] as const, ["longPath", path] as const]) {
    if (text.length <= LONGEST_NAME) continue;
    yield* header("././@LongLink", kind, 0, 0, text.length + 1);
    yield* [bufferOf(text + "\0"), padding(text.length + 1)];
  }
  const block = Buffer.alloc(BLOCK);
  const put = (at: number, width: number, text: Raw) => block.write(text, at, width, "latin1");
  const putNumber = (at: number, width: number, number: number) => {
    const digits = number.toString(8).padStart(width - 1, "0");
    if (digits.length < width) return put(at, width, digits);
    block[at] = 0x80;
    return block.writeBigUInt64BE(BigInt(number), at + width - 8);
  };
  put(0, LONGEST_NAME, path);
  putNumber(100, 8, mode & 0o777);
  for (const owner of [108, 116]) putNumber(owner, 8, 0);
  putNumber(124, 12, size);
  putNumber(136, 12, Math.max(seconds, 0));
  put(148, 9, " ".repeat(8) + TYPES[type]);
  put(157, LONGEST_NAME, target);
  put(257, 7, "ustar  ");
  const checksum = block.reduce((sum, byte) => sum + byte);
  put(148, 7, checksum.toString(8).padStart(6, "0") + "\0");
  yield block;
}

/** Exactly `size` bytes, even if the file has shrunk. */
export function* contentsOf(file: File, size = Number(file.status().size)): Generator<Buffer> {
  for (let at = 0; at < size; at += PIECE) {
    const piece = Buffer.alloc(Math.min(PIECE, size - at));
    readSync(file.fd, piece, { position: at });
    yield piece;
  }
}

function* pack(member: Member): Generator<Buffer, void> {
  if ("type" in member) {
    const { path, type, mode, seconds, text = "" } = member;
    yield* header(path, type, mode, seconds, text.length);
    return yield* [bufferOf(text), padding(text.length)];
  }
  const { folder, name, path, status, seconds = Number(status.mtimeMs / 1000n) } = member;
  const mode = Number(status.mode);
  if (status.isDirectory()) return yield* header(path, "folder", mode, seconds);
  if (status.isSymbolicLink()) {
    const target = folder.unlessChanged(() => readlinkSync(folder.at(name), "latin1"));
    return yield* target === undefined ? [] : header(path, "link", mode, seconds, 0, target);
  }
  using file = folder.file(name);
  if (!file) return;
  const size = Number(file.status().size);
  yield* header(path, "file", mode, seconds, size);
  yield* contentsOf(file, size);
  yield padding(size);
}

export function* archive(members: Iterable<Member>): Generator<Buffer> {
  const pending: Buffer[] = [];
  let size = 0;
  for (const member of members) {
    for (const piece of pack(member)) {
      pending.push(piece);
      if ((size += piece.length) < PIECE) continue;
      yield Buffer.concat(pending.splice(0));
      size = 0;
    }
  }
  yield Buffer.concat([...pending, Buffer.alloc(2 * BLOCK)]);
}

/** A file, or a folder's contents, as a build's `copy` takes them. */
export function archiveOf(source: string): Iterable<Buffer> {
  const real = realpathSync.native(bytesOf(source), "latin1");
  const status = statSync(bufferOf(real), { bigint: true });
  function* members(): Generator<Member, void, void> {
    using folder = status.isDirectory() ? Folder.open(real) : Folder.open(dirname(real), O_PATH);
    if (!status.isDirectory()) return yield { folder, name: basename(real), path: rawOf(basename(source)), status };
    yield { folder, name: ".", path: ".", status };
    yield* walk(folder.list(""));
  }
  return archive(members());
}
