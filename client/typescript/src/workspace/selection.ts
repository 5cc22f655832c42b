// Chooses what of a folder is sent as a workspace.
import { constants } from "node:fs";
import { dirname, relative } from "node:path";
import { setImmediate as nextTurn } from "node:timers/promises";
import { SandpoolError } from "../errors.js";
import type { Choices } from "../options.js";
import { findProgram, isAccessible } from "../programs.js";
import { Folder, type Found, O_PATH, quote, type Raw, rawOf } from "./folders.js";
import { Config } from "./git.js";
import { type History, makeGitFolder } from "./history.js";
import { Ignores } from "./ignores.js";
import { patternsOf } from "./patterns.js";
import { isBareRepository, isGitFolder, Repository } from "./repository.js";
import { Scratch } from "./scratch.js";
import { indexEntries, type IndexEntry, noteConversions } from "./staging.js";

const NOTES_VERSION = "sandpool workspace 1\n";
const FILES_A_TURN = 256;

/** A folder on the walk. */
interface Place {
  /** Empty, or it ends with a slash. */
  path: Raw;
  includes: Ignores;
  excludes: Ignores;
  isIncluded: boolean;
  repository?: Repository;
  /** How much of the path leads to that. */
  repositoryStart: number;
  rules: Ignores;
  /** Those that the sandbox may see. */
  sentRules: Ignores;
  isIgnored: boolean;
  /** Otherwise it is only searched for what `includes` names. */
  isSent: boolean;
  /** It is among the ignored paths of the notes, or a folder above it is. */
  isNoted: boolean;
}

async function inRepository<T>(repository: Repository, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (error instanceof SandpoolError) {
      error.message = `cannot send the git repository ${quote(repository.workTree)}: ${error.message}`;
    }
    throw error;
  }
}

export class Selection {
  readonly scratch = new Scratch();
  /** As a listing names them. */
  readonly choices: Raw[];
  /** The folder's own files that are sent, once it has been walked. */
  readonly files: Pick<Found, "path" | "status">[] = [];
  readonly #first: Place;
  readonly #repositories = new Map<Raw, Repository>();
  readonly #staged = new Map<Raw, { entries: IndexEntry[]; cleaned: Map<Raw, string> }>();
  readonly #ignored: Raw[] = [];
  /** By folder, each .gitignore that may not be sent itself. */
  readonly #unsentRules = new Map<Raw, Raw>();
  #seen = 0;

  constructor(
    readonly root: Raw,
    { ignored = false, include = [], exclude = [] }: Choices,
    readonly signal: AbortSignal | undefined,
  ) {
    if (typeof ignored !== "boolean") {
      throw new TypeError(
        "`ignored` is true or false: whether to send ignored files. To leave files out, use `exclude`",
      );
    }
    const [included, excluded] = [[include].flat(), [exclude].flat()];
    const named = [...included.map((one) => `include ${one}`), ...excluded.map((one) => `exclude ${one}`)];
    this.choices = [...(ignored ? ["ignored"] : []), ...named.map(rawOf)];
    this.#first = {
      path: "",
      includes: patternsOf(root, included),
      excludes: patternsOf(root, excluded),
      isIncluded: ignored,
      repositoryStart: 0,
      rules: new Ignores(),
      sentRules: new Ignores(),
      isIgnored: false,
      isSent: true,
      isNoted: false,
    };
  }

  /** Call it once, before all that follows. */
  async walk(): Promise<void> {
    using root = Folder.open(this.root);
    await this.#enterRepositoryAbove(root);
    await this.#walk(root, { ...this.#first });
  }

  /** It differs whenever what is made besides would, for the same files. */
  state(): string {
    const each = [...this.#repositories].map(([path, one]) => [
      path,
      one.state.digest("hex"),
      [...one.excluded].sort(),
    ]);
    return JSON.stringify([this.#notes(), each]);
  }

  /** A new .git for each repository that has a history, by its folder. `earlier` is a listing. */
  async *makeGitFolders(
    earlier: ReadonlyMap<Raw, Raw>,
    keepsOldObjects: boolean,
  ): AsyncGenerator<[Raw, Repository, History]> {
    const applier = this.#repositories.get("")?.config ?? new Config();
    for (const [path, repository] of this.#repositories) {
      const history = await inRepository(repository, async () => {
        const entries = this.#staged.get(path)?.entries ?? indexEntries(repository);
        if (!this.#staged.has(path)) {
          this.#staged.set(path, { entries, cleaned: await noteConversions(repository, entries, applier) });
        }
        const summary = earlier.get(`/history/${path}`) ?? "";
        return repository.withHistory ? makeGitFolder(repository, entries, summary, keepsOldObjects) : undefined;
      });
      if (history) yield [path, repository, history];
    }
  }

  /** The file that tells `diff` about the host's repositories. The git folders come first. */
  notes(): Raw {
    const cleaned = [...this.#staged].flatMap(([path, one]) => {
      return Array.from(one.cleaned, ([file, id]) => ["cleaned", path + file, id]);
    });
    return NOTES_VERSION + [...this.#notes(), ...cleaned].map((note) => note.join("\0") + "\0").join("");
  }

  #notes(): Raw[][] {
    const notes: Raw[][] = [];
    for (const [path, { isBare, prefix, config, rules, sentRules }] of this.#repositories) {
      if (isBare) continue;
      if (!path) notes.push(["prefix", prefix, config.get("extensions.objectformat")]);
      if (path || !prefix || this.#first.repository) {
        notes.push([rules.anyCase ? "repository-any-case" : "repository", path, sentRules.text()]);
      }
    }
    const unsent = Array.from(this.#unsentRules, ([path, text]) => ["rules", path, text]);
    return [...notes, ...this.#ignored.map((path) => ["ignored", path, ""]), ...unsent];
  }

  /** As git does, it looks no further than the folder's own file system. */
  async #enterRepositoryAbove(root: Folder): Promise<void> {
    if (root.has(".git") || isBareRepository(root)) return;
    for (let parent = root.path; parent !== "/";) {
      using above = Folder.open((parent = dirname(parent)), O_PATH);
      if (above.status().dev !== root.status().dev) return;
      using gitFolder = above.folder(".git");
      if (!above.has(".git") || (gitFolder && !isGitFolder(gitFolder))) continue;
      const repository = await this.#enterRepository(this.#first, above, false, `${relative(parent, root.path)}/`);
      // A folder that is ignored as a whole is no part of that repository, and was asked for by name.
      if (repository.isIgnored && repository.tracked.size === 0) this.#first.repository = undefined;
      return;
    }
  }

  async #enterRepository(place: Place, top: Folder, isBare = false, prefix = ""): Promise<Repository> {
    const withHistory = !place.excludes.covers(".git", true);
    const scratch = `${rawOf(this.scratch.path)}/${this.#repositories.size}`;
    const repository = new Repository(top.path, scratch, isBare, prefix, withHistory, this.signal);
    if (place.repository && !place.repository.tracked.has(place.path.slice(place.repositoryStart, -1))) {
      Object.assign(repository, { rules: place.rules, sentRules: place.sentRules, isNested: true });
    }
    const asksGit = withHistory || !(isBare || (this.#first.isIncluded && !findProgram("git")));
    await inRepository(repository, () => repository.read(top, asksGit));
    this.#repositories.set(place.path, repository);
    const { rules, sentRules, isIgnored } = repository;
    Object.assign(place, { repository, repositoryStart: place.path.length, rules, sentRules, isIgnored });
    return repository;
  }

  async #walk(folder: Folder, place: Place): Promise<void> {
    const hasGit = folder.has(".git");
    const isTracked = place.repository?.tracked.has(place.path.slice(place.repositoryStart));
    if (!hasGit && !isTracked && isBareRepository(folder)) {
      if (place.isSent) await this.#enterRepository(place, folder, true);
      return;
    }
    if (hasGit && place.isSent) await this.#enterRepository(place, folder);
    if (place.repository && !place.isIgnored && folder.has(".gitignore")) {
      const text = folder.read(".gitignore") ?? "";
      Object.assign(place, { rules: place.rules.plus(text), sentRules: place.sentRules.plus(text) });
      // As in the .venv of newer tools, which ignores itself.
      if (place.rules.covers(".gitignore", false) || place.excludes.covers(".gitignore", false)) {
        this.#unsentRules.set(place.path, text.split("\0")[0]!);
      }
    }
    for (const found of folder.list(place.path)) {
      if (++this.#seen % FILES_A_TURN === 0) await nextTurn().then(() => this.signal?.throwIfAborted());
      // The temporary folder may lie in the workspace.
      const below = found.name !== ".git" && found.name !== this.scratch.name && this.#consider(place, found);
      if (!below) continue;
      using inner = folder.folder(found.name);
      if (inner) await this.#walk(inner, below);
    }
  }

  /** Gives a place for a folder that is to be entered. */
  #consider(place: Place, { folder, name, path, status }: Found): Place | undefined {
    const { repository } = place;
    const [inner, isFolder] = [path.slice(place.repositoryStart), status.isDirectory()];
    if (place.excludes.covers(name, isFolder)) return void repository?.excluded.add(inner);
    const isTracked = repository?.tracked.has(isFolder ? inner + "/" : inner) ?? false;
    const mayBeIgnored = repository !== undefined && (isFolder || !isTracked);
    const isIgnored = mayBeIgnored && (place.isIgnored || place.rules.covers(name, isFolder));
    const isIncluded = place.isIncluded || place.includes.covers(name, isFolder);
    const isSent = isTracked || !isIgnored || isIncluded;
    const isNoted = isSent && isIgnored && !isTracked;
    if (isNoted && !place.isNoted) this.#ignored.push(path);
    if (isSent) this.files.push({ path, status });
    if (isSent && status.isFile()) repository?.sentFiles.set(inner, status);
    if (!isFolder) return undefined;
    const includes = place.includes.inside(name);
    const isSearched = includes.rules.length > 0 && isAccessible(folder.at(name), constants.R_OK | constants.X_OK);
    if (!isSent && !isSearched) return undefined;
    return {
      ...place,
      path: path + "/",
      includes,
      excludes: place.excludes.inside(name),
      rules: place.rules.inside(name),
      sentRules: place.sentRules.inside(name),
      isIncluded,
      isIgnored,
      isSent,
      isNoted: isNoted || place.isNoted,
    };
  }
}
