// One git repository of a workspace: where its data is, and what it tracks and ignores.
//
// Git never works in the user's own repository. It gets a stand-in, with copies of the refs and the index and none of
// the configuration, so there is no command that it could be told to run and nowhere to fetch from. Only objects are
// read in place, and those can be reached only by their hashes.
import { createHash } from "node:crypto";
import { type BigIntStats, symlinkSync } from "node:fs";
import { basename, dirname, isAbsolute } from "node:path";
import { BadRequestError, UnsupportedError } from "../errors.js";
import { bufferOf, Folder, quote, type Raw, readNamedFile, realPath, walk } from "./folders.js";
import { Config, git, records } from "./git.js";
import { Ignores } from "./ignores.js";
import { makeFolders, writeFile } from "./scratch.js";

/** Empty for a name with no folder. */
export const parentOf = (path: Raw): Raw => path.slice(0, Math.max(path.lastIndexOf("/"), 0));

const from = (folder: Raw, path: Raw) => (isAbsolute(path) ? path : `${folder}/${path}`);
const lineIn = (folder: Folder, name: Raw) => (folder.read(name) ?? "").replace(/[\r\n]+$/, "");
const isLinked = (folder: Folder) => folder.has("commondir") && basename(dirname(folder.path)) === "worktrees";

/** Whether it has what git looks for in a .git, or in a bare repository. */
export function isGitFolder(folder: Folder): boolean {
  return folder.has("HEAD") && ((folder.has("objects") && folder.has("refs")) || isLinked(folder));
}

export function isBareRepository(folder: Folder): boolean {
  return isGitFolder(folder) && /^(ref: |[0-9a-f]{40})/.test(lineIn(folder, "HEAD"));
}

const linkAt = (path: Raw) =>
  new UnsupportedError(`its ${quote(".git/" + path)} is a link, and none is followed; use a clone, or exclude .git`);

export class Repository {
  /** It lies in another repository, whose git takes a .git that leads nowhere for an ordinary file. */
  isNested = false;
  /** Otherwise its data could be any repository's, and only decides what stays. */
  #isVouchedFor = true;
  config = new Config();
  standIn: Raw | undefined;
  /** What `git ls-files --stage --debug` says. */
  index: Raw = "";
  /** Paths from the part that is sent. Those of folders end with a slash. */
  readonly tracked = new Set<Raw>();
  /** The rules from outside the part that is sent, and those of them that the sandbox may see. */
  rules = new Ignores();
  sentRules = new Ignores();
  /** The user's and those of the folders above; and those of info/attributes, which come before all others. */
  attributes = new Ignores();
  firstAttributes = new Ignores();
  /** The part that is sent is itself ignored. */
  isIgnored = false;
  /** It differs whenever the sandbox's .git would. */
  readonly state = createHash("sha256");
  // The walk fills these in.
  readonly sentFiles = new Map<Raw, BigIntStats>();
  readonly excluded = new Set<Raw>();

  /** `workTree` has the .git, or is the bare repository. `prefix` leads from there to the part that is sent. */
  constructor(
    readonly workTree: Raw,
    readonly scratch: Raw,
    readonly isBare: boolean,
    readonly prefix: Raw,
    public withHistory: boolean,
    readonly signal: AbortSignal | undefined,
  ) {}

  async read(top: Folder, asksGit: boolean): Promise<void> {
    using own = !asksGit ? undefined : this.isBare ? top.folder(".") : await this.#findGitFolder(top);
    using common = own?.folder(isLinked(own) ? "../.." : ".");
    if (own && common) {
      await this.#makeStandIn(own, common);
      if (!this.isBare) await this.#readIndex();
    } else if (asksGit) {
      this.config = await Config.of(this.scratch); // which is no repository, so this has the user's settings alone
    }
    await this.#readRules(top, common);
    this.withHistory &&= this.standIn !== undefined && (this.tracked.size > 0 || !this.prefix);
    const facts = [this.prefix, this.withHistory, this.config.format(), this.config.forSandbox(true)];
    this.state.update(JSON.stringify([facts, this.sentRules, this.attributes, this.firstAttributes]));
  }

  ask(words: Raw[], input?: Raw): Promise<Raw> {
    const folders = ["--git-dir", this.standIn!, "--work-tree", this.workTree];
    const all = [...folders, "-c", `core.attributesFile=${this.scratch}/attributes`, ...words];
    return git(this.workTree, all, { input, signal: this.signal });
  }

  /** A folder from a stranger could name any repository of this host, so one elsewhere must name it in turn. */
  async #findGitFolder(top: Folder): Promise<Folder | undefined> {
    using inside = top.folder(".git");
    if (inside) return isGitFolder(inside) ? inside.folder(".") : undefined;
    const [, written] = /^gitdir: (.*)/s.exec(lineIn(top, ".git")) ?? [];
    const named = from(this.workTree, written ?? ".git");
    const real = realPath(named + "/.");
    using own = real === undefined ? undefined : Folder.open(real);
    if (!own || !isGitFolder(own)) {
      if (this.isNested || !this.withHistory || written === undefined) return undefined;
      throw new BadRequestError(
        `its .git leads to ${quote(named)}, where there is no repository; if that has moved, run \`git worktree ` +
          "repair` in it. Or exclude .git, and whatever only its info/exclude names",
      );
    }
    const [path, linked] = [own.path, isLinked(own)];
    if ((linked ? dirname(dirname(path)) : path).startsWith(this.workTree + "/")) return own.folder(".");
    const back = linked ? parentOf(lineIn(own, "gitdir")) : (await Config.of(path)).get("core.worktree");
    this.#isVouchedFor = back !== "" && realPath(from(path, back)) === this.workTree;
    if (this.#isVouchedFor || !this.withHistory) return own.folder(".");
    const remedy = linked ? "worktree repair" : 'config core.worktree "$PWD"';
    throw new BadRequestError(
      `its .git leads to ${quote(path)}, which does not name it as its work tree; if it is, run \`git ${remedy}\` ` +
        "in it, or else exclude .git",
    );
  }

  async #makeStandIn(own: Folder, common: Folder): Promise<void> {
    const [shared, linked] = [`${this.scratch}/in`, isLinked(own)];
    this.standIn = linked ? `${shared}/worktrees/own` : shared;
    for (const folder of ["refs", "objects/pack"]) makeFolders(`${shared}/${folder}`);
    this.#copy(common, "packed-refs|refs|reftable|shallow", shared);
    this.#copy(own, `HEAD|MERGE_HEAD|index|sharedindex\\..*${linked ? "|reftable" : ""}`, this.standIn);
    if (linked) writeFile(`${this.standIn}/commondir`, "../..\n");
    this.config = await Config.of(own.path);
    const tables = "[core]\nrepositoryformatversion=1\n[extensions]\nrefstorage=reftable\n";
    const hasTables = this.config.get("extensions.refstorage") === "reftable";
    writeFile(`${shared}/config`, this.config.format() + (hasTables ? tables : ""));
    if (this.withHistory && common.find("objects", "")?.status.isSymbolicLink()) throw linkAt("objects");
    symlinkSync(bufferOf(`${common.path}/objects`), bufferOf(`${this.scratch}/objects`));
    writeFile(`${shared}/objects/info/alternates`, "../../objects\n");
  }

  #copy(folder: Folder, names: string, to: Raw): void {
    const wanted = new RegExp(`^(${names})$`);
    for (const found of walk([...folder.list("")].filter(({ name }) => wanted.test(name)))) {
      if (found.status.isSymbolicLink() && this.withHistory) throw linkAt(found.path);
      const data = found.folder.read(found.name);
      if (data === undefined) continue;
      writeFile(`${to}/${found.path}`, data);
      // An index's bytes change at each `git status`, so it is its listing that counts.
      if (!/^(shared)?index/.test(found.path)) this.state.update(JSON.stringify([found.path, data]));
    }
  }

  async #readIndex(): Promise<void> {
    this.index = await this.ask(["ls-files", "-z", "--stage", "--debug", "--", this.prefix || "."]);
    this.state.update(this.index, "latin1");
    for (const [, mode, whole = ""] of this.index.matchAll(/^(\d+) \w+ \d\t([^\0]+)\0/gm)) {
      const path = whole.slice(this.prefix.length);
      if (!path || !whole.startsWith(this.prefix)) continue;
      this.tracked.add(path);
      let folder = mode === "160000" ? path : parentOf(path);
      for (; folder && !this.tracked.has(folder + "/"); folder = parentOf(folder)) this.tracked.add(folder + "/");
    }
  }

  #addRules(text: Raw, mayBeSent = true): void {
    this.rules = this.rules.plus(text);
    if (mayBeSent) this.sentRules = this.sentRules.plus(text);
  }

  async #readRules(top: Folder, common: Folder | undefined): Promise<void> {
    const anyCase = this.config.isOn("core.ignorecase");
    this.rules = new Ignores(this.rules.rules, anyCase);
    this.sentRules = new Ignores(this.sentRules.rules, anyCase);
    const usersRules = await this.config.file("core.excludesfile", "ignore", this.workTree);
    this.#addRules(usersRules.text, usersRules.mayBeSent);
    const usersAttributes = await this.config.file("core.attributesfile", "attributes", this.workTree);
    if (usersAttributes.mayBeSent) this.attributes = this.attributes.plusAttributes(usersAttributes.text);
    if (common) {
      const own = common.read("info/exclude");
      // Rules behind a link still keep files at home.
      this.#addRules(own ?? readNamedFile(`${common.path}/info/exclude`), own !== undefined && this.#isVouchedFor);
      this.firstAttributes = new Ignores().plusAttributes(common.read("info/attributes") ?? "");
      writeFile(`${this.scratch}/in/info/attributes`, this.firstAttributes.text());
      writeFile(`${this.scratch}/attributes`, usersAttributes.text);
    }
    let folder = "";
    for (const name of records(this.prefix, "/")) {
      this.#addRules(top.read(folder + ".gitignore") ?? "");
      this.isIgnored ||= this.rules.covers(name, true);
      this.rules = this.rules.inside(name);
      this.sentRules = this.sentRules.inside(name);
      this.attributes = this.attributes.plusAttributes(top.read(folder + ".gitattributes") ?? "").inside(name);
      this.firstAttributes = this.firstAttributes.inside(name);
      folder += name + "/";
    }
  }
}
