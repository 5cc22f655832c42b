// Makes the .git that a sandbox gets. It starts empty, so it has only what is named here.
import { existsSync, rmSync } from "node:fs";
import { ignoring, IoError, UnsupportedError } from "../errors.js";
import { bufferOf, type Raw, readNamedFile } from "./folders.js";
import { records } from "./git.js";
import type { Repository } from "./repository.js";
import { makeFolders, writeFile } from "./scratch.js";
import { type IndexEntry, writeIndex } from "./staging.js";

const REFS = ["heads", "tags", "remotes", "notes", "pull", "merge-requests"].map((name) => `refs/${name}`);

export interface History {
  /** For the listing: a word for its kind, and then the id of each ref. */
  summary: string;
  /** Its packs have only what the earlier history lacked. */
  needsEarlierPacks: boolean;
}

const wordsOf = (text: string) => text.match(/\S+/g) ?? [];
const lines = (ids: string[], before = "") => ids.map((id) => `${before}${id}\n`).join("");
const idsAt = async (repository: Repository, name: string) =>
  wordsOf(await repository.ask(["rev-list", "--ignore-missing", "--no-walk", name, "--"]));

/**
 * Makes `out` in its scratch folder. `earlier` is the summary of what was last sent. A sandbox may keep objects that no
 * ref leads to any more, but a stored version must have nothing that was removed.
 */
export async function makeGitFolder(
  repository: Repository,
  entries: IndexEntry[],
  earlier: string,
  keepsOldObjects: boolean,
): Promise<History> {
  const { config, attributes, firstAttributes } = repository;
  const out = `${repository.scratch}/out`;
  rmSync(bufferOf(out), { recursive: true, force: true });
  for (const name of ["objects/pack", "objects/info", "refs/heads", "refs/tags", "hooks"])
    makeFolders(`${out}/${name}`);
  writeFile(`${out}/info/exclude`, repository.sentRules.text());
  let settings = `${config.format()}[core]\n\tbare = ${repository.isBare}\n`;
  if (firstAttributes.rules.length > 0) writeFile(`${out}/info/attributes`, firstAttributes.text());
  if (attributes.rules.length > 0) {
    writeFile(`${out}/info/outer-attributes`, attributes.text());
    settings += "\tattributesFile = .git/info/outer-attributes\n";
  }
  if (entries.some((entry) => entry.seconds)) settings += "\tcheckStat = minimal\n";
  writeFile(`${out}/config`, settings + config.forSandbox(!repository.prefix));
  if (!repository.isBare) await writeIndex(repository, entries, out);
  let [head = ""] = await idsAt(repository, "HEAD");
  if (head && repository.prefix) head = await rewriteHistory(repository, head);
  return writeObjects(repository, await writeRefs(repository, head, out), head, earlier, keepsOldObjects);
}

/** Stashes and tools' own refs are no part of the history, and may hold ignored files. Gives the ids. */
async function writeRefs(repository: Repository, head: string, out: Raw): Promise<string[]> {
  const branch = (await repository.ask(["branch", "--show-current"])).slice(0, -1);
  writeFile(`${out}/HEAD`, branch ? `ref: refs/heads/${branch}\n` : `${head}\n`);
  const tips = head ? [head] : [];
  if (repository.prefix) {
    if (branch && head) writeFile(`${out}/refs/heads/${branch}`, lines(tips));
    return tips;
  }
  let packed = "";
  const listed = await repository.ask(["for-each-ref", "--format=%(objectname) %(refname) %(symref)", ...REFS]);
  for (const [id = "", name, target] of records(listed, "\n").map((line) => line.split(" "))) {
    if (target) {
      writeFile(`${out}/${name}`, `ref: ${target}\n`);
    } else {
      packed += `${id} ${name}\n`;
      tips.push(id);
    }
  }
  writeFile(`${out}/packed-refs`, packed);
  if (existsSync(bufferOf(`${repository.standIn}/MERGE_HEAD`))) {
    const merging = await idsAt(repository, "MERGE_HEAD");
    writeFile(`${out}/MERGE_HEAD`, lines(merging));
    tips.push(...merging);
  }
  const shallow = readNamedFile(`${repository.scratch}/in/shallow`);
  if (shallow) writeFile(`${out}/shallow`, shallow);
  return tips;
}

/** What `git log .` shows in a subfolder, as commits that have nothing but that folder. Gives the last, if any. */
async function rewriteHistory(repository: Repository, head: string): Promise<string> {
  const log = ["log", "-z", "--date=raw", "--format=%H %P%x00author %an <%ae> %ad%ncommitter %cn <%ce> %cd%x00%B"];
  const logged = await repository
    .ask([...log, "--reverse", "--topo-order", "--parents", head, "--", repository.prefix])
    .catch((error: unknown) => {
      if (!(error instanceof IoError && repository.config.isPartialClone)) throw error;
      return repository.ask([...log, "-1", head, "--"]); // it lacks the older trees
    });
  const fields = records(logged, "\0");
  if (fields.length === 0) return "";
  const wanted = fields
    .filter((_, at) => at % 3 === 0)
    .map((ids) => `${ids.slice(0, head.length)}:${repository.prefix}`);
  const question = ["cat-file", "--batch-check=%(objecttype) %(objectname)"];
  const trees = records(await repository.ask(question, lines(wanted)), "\n");
  if (trees.length !== wanted.length) throw new UnsupportedError("the folder's name has a line break; rename it");
  const marks = new Map<string, number>();
  const script = trees.flatMap((tree, at) => {
    const [ids = "", people, message = ""] = fields.slice(3 * at, 3 * at + 3);
    const [own = "", ...all] = wordsOf(ids);
    const parents = all.flatMap((parent) => marks.get(parent) ?? []);
    marks.set(own, at + 1);
    return [
      `reset refs/subfolder\ncommit refs/subfolder\nmark :${at + 1}\n${people}\ndata ${message.length}\n${message}`,
      ...parents.map((parent, number) => `${number > 0 ? "merge" : "from"} :${parent}`),
      tree.startsWith("tree ") ? `M 040000 ${tree.slice(5)} ""\n` : "deleteall\n",
    ];
  });
  // Unpacking would touch the times of the user's own objects.
  const importing = "-c fastimport.unpackLimit=0 fast-import --quiet --force --date-format=raw-permissive";
  return (await repository.ask(wordsOf(importing), lines([...script, `get-mark :${trees.length}`]))).trim();
}

/** Only what the refs and the index lead to. What only the index has goes in a pack that is not kept. */
async function writeObjects(
  repository: Repository,
  tips: string[],
  head: string,
  earlier: string,
  keepsOldObjects: boolean,
): Promise<History> {
  // A partial or a shallow history can grow at its far end.
  const shallow = wordsOf(readNamedFile(`${repository.scratch}/in/shallow`));
  const kind = repository.config.isPartialClone ? "partial" : `shallow-${shallow.length}-${shallow[0] ?? ""}`;
  const summary = `${kind} ${[...new Set(tips)].sort().join(" ")}`;
  const [earlierKind, ...had] = earlier.split(" ");
  let buildsOn = false;
  if (kind !== "partial" && kind === earlierKind && had.length > 0 && had.every((id) => /^[0-9a-f]+$/.test(id))) {
    // It fails if some of the earlier history has gone.
    const dropped =
      summary === earlier ? "" : await listObjects(repository, lines(had) + lines(tips, "^")).catch(ignoring(IoError));
    buildsOn = dropped !== undefined && (keepsOldObjects || !dropped);
  }
  if (!buildsOn || summary !== earlier) {
    await writePack(repository, "pack", await listObjects(repository, lines(tips) + lines(buildsOn ? had : [], "^")));
  }
  await writePack(
    repository,
    "staged",
    await listObjects(repository, head && `^${head}^{tree}\n`, "--indexed-objects"),
  );
  return { summary, needsEarlierPacks: buildsOn };
}

function listObjects(repository: Repository, revisions: string, ...more: string[]): Promise<Raw> {
  const missing = repository.config.isPartialClone ? "--missing=allow-any" : "--missing=error";
  return repository.ask(["rev-list", "--objects", "--no-object-names", ...more, missing, "--stdin"], revisions);
}

/** A search for new deltas would take most of the time, and old ones are kept. */
async function writePack(repository: Repository, name: string, objects: Raw): Promise<void> {
  if (!objects) return;
  const pack = `${repository.scratch}/out/objects/pack/${name}`;
  const packing = ["pack-objects", "--quiet", "--window=0", "--compression=1", "--delta-base-offset", pack];
  const id = (await repository.ask(packing, objects)).trim();
  if (repository.config.isPartialClone) writeFile(`${pack}-${id}.promisor`, "");
}
