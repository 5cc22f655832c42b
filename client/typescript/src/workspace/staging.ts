// The index that a sandbox's .git gets, and what the patch must know of the files that git converts.
import { type BigIntStats, copyFileSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { UnsupportedError } from "../errors.js";
import { bufferOf, type Raw } from "./folders.js";
import { type Config, records } from "./git.js";
import { parentOf, type Repository } from "./repository.js";

const LARGEST_TEXT_IN_PATCH = 4 << 20;
const SKIP_WORK_TREE = 1 << 30;
const LISTED = /(\d+) (\w+) \d\t([^\0]+)\0 +ctime: .*\n +mtime: (\d+):(\d+)\n.*\n.*\n +size: (\d+)\tflags: (\w+)\n/g;

export interface IndexEntry {
  path: Raw;
  id: string;
  mode: number;
  flags: number;
  /** The file as git last saw it. With zeros, git compares its contents. */
  seconds: number;
  nanoseconds: number;
  size: number;
}

function describes({ seconds, nanoseconds, size }: IndexEntry, file: BigIntStats): boolean {
  const low = (number: bigint) => Number(BigInt.asUintN(32, number));
  const hasItsFraction = nanoseconds === 0 || nanoseconds === Number(file.mtimeNs % 1_000_000_000n);
  return seconds === low(file.mtimeNs / 1_000_000_000n) && size === low(file.size) && hasItsFraction;
}

/** As in version 3 of gitformat-index(5). No command of git's can put a time of our choosing there. */
function encoded({ path, id, mode, flags, seconds, size }: IndexEntry): Buffer {
  const moreFlags = (flags >> 16) & 0x6000; // skip-worktree and intent-to-add
  const pathAt = 40 + id.length / 2 + (moreFlags ? 4 : 2);
  const data = Buffer.alloc((pathAt + path.length + 8) & ~7);
  data.writeUInt32BE(seconds, 8);
  data.writeUInt32BE(mode, 24);
  data.writeUInt32BE(size, 36);
  const flagsAt = 40 + data.write(id, 40, "hex");
  // Assume-unchanged and the stage are kept.
  data.writeUInt16BE((flags & 0xb000) | (moreFlags ? 0x4000 : 0) | Math.min(path.length, 0xfff), flagsAt);
  if (moreFlags) data.writeUInt16BE(moreFlags, flagsAt + 2);
  data.write(path, pathAt, "latin1");
  return data;
}

export function indexEntries({ index, prefix }: Repository): IndexEntry[] {
  const listed = [...index.matchAll(LISTED)];
  if (listed.length !== index.split("\0").length - 1) {
    throw new UnsupportedError("this version of git lists its index in an unknown form; use another");
  }
  return listed
    .filter(([, , , path]) => path?.startsWith(prefix))
    .map(([, mode = "", id = "", path = "", seconds, nanoseconds, size, flags = ""]) => ({
      path: path.slice(prefix.length),
      id,
      mode: parseInt(mode, 8),
      flags: parseInt(flags, 16),
      seconds: Number(seconds),
      nanoseconds: Number(nanoseconds),
      size: Number(size),
    }));
}

/**
 * For each file that `git apply` converts before it compares, gives the id that it comes to, or "lfs".
 *
 * The drivers in `applier` are those that the patch meets. The sandbox has no filters, so its git can tell that a
 * filtered file is unchanged only by its time and size. Other entries lose those.
 */
export async function noteConversions(
  repository: Repository,
  entries: IndexEntry[],
  applier: Config,
): Promise<Map<Raw, string>> {
  const cleaned = new Map<Raw, string>();
  if (repository.isBare || !repository.standIn) return cleaned;
  const files = repository.sentFiles;
  const paths = Array.from(files.keys(), (path) => `${repository.prefix}${path}\0`).join("");
  const question = ["check-attr", "-z", "--stdin", "filter", "ident", "working-tree-encoding"];
  const values = records(await repository.ask(question, paths), "\0")
    .filter((_, at) => at % 3 === 2)
    .map((value) => (value === "unspecified" || value === "unset" ? "" : value));
  const [filtered, converted] = [new Set<Raw>(), new Set<Raw>()];
  let at = 0;
  for (const [path, { size }] of files) {
    const [driver, ident, encoding] = values.slice(at, (at += 3));
    const runs = driver && (applier.get(`filter.${driver}.clean`) || applier.get(`filter.${driver}.process`));
    if (driver) filtered.add(path);
    if (runs && driver === "lfs") cleaned.set(path, "lfs");
    // Git converts the ends of a large text's lines too, since its patch is a binary one.
    if ((runs || ident || (size > LARGEST_TEXT_IN_PATCH && !driver)) && !encoding) converted.add(path);
  }
  let newest = 0;
  for (const entry of entries) {
    const file = files.get(entry.path);
    const isUnchanged = file !== undefined && describes(entry, file);
    if (isUnchanged && converted.has(entry.path)) cleaned.set(entry.path, entry.id);
    if (!isUnchanged || !filtered.has(entry.path)) entry.seconds = entry.size = 0;
    newest = Math.max(newest, entry.seconds);
  }
  // Git trusts a time only if its index is from a later second.
  await sleep(Math.max(Math.min(newest * 1000 - Date.now(), 0) + 1020, 0));
  return cleaned;
}

export async function writeIndex(repository: Repository, entries: IndexEntry[], out: Raw): Promise<void> {
  for (const entry of repository.excluded.size > 0 ? entries : []) {
    let { path } = entry;
    while (path && !repository.excluded.has(path)) path = parentOf(path);
    if (path) entry.flags |= SKIP_WORK_TREE;
  }
  const header = Buffer.from("DIRC\0\0\0\x03....");
  header.writeUInt32BE(entries.length, 8);
  const checksum = Buffer.alloc(repository.config.usesSha256 ? 32 : 20);
  const index = bufferOf(`${repository.standIn}/index`);
  writeFileSync(index, Buffer.concat([header, ...entries.map(encoded), checksum]));
  await repository.ask(["update-index", "--force-write-index"]);
  copyFileSync(index, bufferOf(`${out}/index`));
}
