// Chooses the files of a Dockerfile's context, by Docker's rules for .dockerignore, and archives them.
import { isUtf8 } from "node:buffer";
import { existsSync, readFileSync } from "node:fs";
import { join, posix } from "node:path";
import { Folder, type Found, nameOf, rawOf } from "./workspace/folders.js";
import { matches } from "./workspace/globs.js";
import { archive } from "./workspace/tar.js";

const ANY_FOLDERS = "**";

class Rule {
  readonly keeps: boolean;
  readonly parts: string[] = [];

  constructor(line: string) {
    this.keeps = line.startsWith("!");
    for (const part of posix.normalize(line.replace(/^!/, "").trim()).split("/")) {
      if (part.startsWith(ANY_FOLDERS) && part !== ANY_FOLDERS) this.parts.push(ANY_FOLDERS);
      if (part) this.parts.push(part);
    }
    if (this.parts.at(-1) === ANY_FOLDERS) this.parts.push("*");
  }

  /** How many of its parts may have been used up after the path. All of them, once that has been so. */
  follow(path: string): Set<number> {
    let reached = new Set([0]);
    for (const name of path.split("/")) {
      const following = new Set<number>();
      for (const at of reached) {
        const part = this.parts[at];
        if (part === undefined) return new Set([at]);
        if (part === ANY_FOLDERS) {
          following.add(at);
          reached.add(at + 1);
        } else if (matches(part, name, false)) {
          following.add(at + 1);
        }
      }
      reached = following;
    }
    return reached;
  }
}

function rulesFor(folder: string, dockerfile: string): Rule[] {
  const file = [dockerfile + ".dockerignore", join(folder, ".dockerignore")].find(existsSync);
  const bytes = file ? readFileSync(file) : Buffer.of();
  if (bytes.includes(0) || !isUtf8(bytes)) {
    throw new TypeError(".dockerignore is in UTF-16 or another encoding; save it as UTF-8");
  }
  const lines = new TextDecoder().decode(bytes).split(/[\r\n]/);
  const rules = lines.filter((line) => line.trim() && !line.startsWith("#")).map((line) => new Rule(line.trim()));
  return rules.filter((rule) => rule.parts.length > 0);
}

/** An ignored folder comes only if something in it is kept. Until then it is in `pending`. */
function* kept(folder: Folder, prefix: string, rules: Rule[], pending: Found[]): Generator<Found> {
  for (const found of folder.list(prefix)) {
    const path = nameOf(found.path);
    const isIgnored = rules.findLast((rule) => rule.follow(path).has(rule.parts.length))?.keeps === false;
    pending.push(found);
    if (!isIgnored) yield* pending.splice(0);
    if (found.status.isDirectory() && (!isIgnored || rules.some((rule) => rule.keeps && rule.follow(path).size > 0))) {
      using inner = folder.folder(found.name);
      if (inner) yield* kept(inner, found.path + "/", rules, pending);
    }
    if (pending.at(-1) === found) pending.pop();
  }
}

/** It has no files if the Dockerfile copies nothing. Times are left out, so that they do not spoil the cache. */
export function contextOf(path: string, dockerfile: string, text: Buffer): Iterable<Buffer> {
  function* members() {
    if (!/copy|add|--mount/i.test(text.toString())) return;
    using folder = Folder.open(rawOf(path));
    for (const found of kept(folder, "", rulesFor(path, dockerfile), [])) {
      yield { ...found, path: "./" + found.path, seconds: 0 };
    }
  }
  return archive(members());
}
