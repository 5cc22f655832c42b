// Copies folders in and out. No link in them is followed, and what a guest lists is never trusted with a host path.
import { randomBytes } from "node:crypto";
import { chmod, mkdir, open, readlink, rename, rm, stat, symlink, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { codeOf, ConflictError, InternalError, TooLargeError } from "./errors.js";
import type { Files } from "./files.js";
import type { Actor } from "./options.js";
import type { Entry } from "./results.js";
import type { Stream } from "./streams.js";
import { bytesOf } from "./wire.js";
import { DEEPEST, Folder, nameOf, rawOf, walkPath } from "./workspace/folders.js";
import { contentsOf } from "./workspace/tar.js";

/** Any file that is there is replaced only by a whole new one. */
async function replaceFile(stream: Stream<unknown>, folder: string, path: string, mode: number, kept?: number) {
  const draft = bytesOf(`${folder}/.sandpool-${randomBytes(8).toString("hex")}`);
  try {
    await using file = await open(draft, "wx", mode);
    if (kept !== undefined) await chmod(draft, kept);
    await writeFile(file, stream.bytes());
    await rename(draft, bytesOf(path));
    return (await file.stat()).size;
  } finally {
    stream.close();
    await rm(draft, { force: true });
  }
}

/** A file that is there keeps its mode, as far as `mode` allows. */
export async function saveAs(stream: Stream<unknown>, path: string, mode: number): Promise<number> {
  const old = await stat(bytesOf(path)).catch(() => undefined);
  return replaceFile(stream, dirname(path), path, mode, old && old.mode & (mode & 0o077 ? mode | 0o111 : mode));
}

export async function uploadFolder(files: Files, source: string, path: string, actor: Actor): Promise<number> {
  await files.mkdir(path, actor);
  let size = 0;
  for (const found of walkPath(rawOf(source))) {
    const target = `${path}/${nameOf(found.path)}`;
    const mode = Number(found.status.mode) & 0o777;
    if (found.status.isDirectory()) {
      await files.mkdir(target, { ...actor, mode: mode | 0o700 });
    } else if (found.status.isSymbolicLink()) {
      await files.symlink(target, nameOf(await readlink(found.folder.at(found.name), "latin1")), actor);
    } else {
      using file = found.folder.file(found.name);
      if (file) size += await files.write(target, contentsOf(file), { ...actor, mode });
    }
  }
  return size;
}

export async function downloadFolder(files: Files, top: string, destination: string, actor: Actor): Promise<number> {
  async function getAll(path: string, folder: Folder, depth: number): Promise<number> {
    if (depth > DEEPEST) throw new TooLargeError(`${JSON.stringify(top)} is over ${DEEPEST} folders deep; use tar`);
    let size = 0;
    for (const entry of await files.listDir(path, actor)) {
      if (["", ".", ".."].includes(entry.name) || entry.name.includes("/")) {
        throw new InternalError(
          `the sandbox listed the impossible name ${JSON.stringify(entry.name)}; do not trust it`,
        );
      }
      size += await get(`${path}/${entry.name}`, entry, folder, depth);
    }
    return size;
  }

  async function get(path: string, { name, type, mode, target }: Entry, folder: Folder, depth: number) {
    const here = folder.at(rawOf(name));
    if (type === "file") {
      return replaceFile(files.stream(path, actor), folder.handle, `${folder.handle}/${name}`, mode & 0o777);
    }
    if (type === "symlink") {
      await rm(here, { force: true });
      await symlink(bytesOf(target ?? ""), here);
    }
    if (type !== "dir") return 0;
    await mkdir(here, (mode & 0o777) | 0o700).catch((error: unknown) => {
      if (codeOf(error) !== "EEXIST") throw error;
    });
    using inner = folder.folder(rawOf(name));
    if (!inner)
      throw new ConflictError(`cannot copy the folder ${JSON.stringify(path)} onto a file or link; remove that`);
    return await getAll(path, inner, depth + 1);
  }

  await mkdir(bytesOf(destination), { recursive: true });
  using folder = Folder.open(rawOf(destination));
  return await getAll(top, folder, 0);
}
