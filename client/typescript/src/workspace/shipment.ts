// One state of a folder, and the archive that takes a daemon or a sandbox there from an earlier state.
import { createHash } from "node:crypto";
import { type BigIntStats, constants, statSync } from "node:fs";
import { basename } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Choices } from "../options.js";
import { bufferOf, Folder, type Raw, rawOf, walkPath } from "./folders.js";
import { parentOf } from "./repository.js";
import { Selection } from "./selection.js";
import { archive, type Member } from "./tar.js";

/**
 * What a client has sent of a folder. Each path has a stamp, which is empty if it is to be sent again anyway. A key
 * that starts with a slash is no path. docs/protocol.md has the format.
 */
export type Listing = Map<Raw, Raw>;

export const CHOICE_KEY = "/choice/";
const LISTING_PATH = ".git/sandpool-files";
const NOTES_PATH = ".git/sandpool";
const LISTING_VERSION = "sandpool files 1\n";
const PLAIN_FOLDER = constants.S_IFDIR | 0o755;

/** It is empty for a later format. The text may come from a guest. */
export function parseListing(encoded: Buffer): Listing {
  const text = encoded.toString("latin1");
  const fields = text.startsWith(LISTING_VERSION) ? text.slice(LISTING_VERSION.length).split("\0") : [];
  const listing: Listing = new Map();
  for (let at = 1; at < fields.length; at += 2) listing.set(fields[at - 1]!, fields[at]!);
  return listing;
}

/** How many versions in a row have been made of their changes. */
export const revisionsOf = (listing: Listing): number => Number(/^\d{1,9}$/.exec(listing.get("/revisions") ?? "") ?? 0);

const encoded = (entries: Iterable<[Raw, Raw]>) => Array.from(entries, ([key, value]) => `${key}\0${value}\0`).join("");

/** A folder's own times are left out, as files that are not sent change them too. */
function stampOf(status: BigIntStats): Raw {
  if (status.isDirectory()) return String(status.mode);
  return `${status.mode} ${status.ino} ${status.size} ${status.mtimeMs / 1000n} ${status.ctimeNs}`;
}

/** Looks at each file that is to be sent, and reads none. */
export class Survey implements AsyncDisposable {
  readonly folderId: string;
  readonly choices: Listing;
  /** An ignored folder has none. It is not sent itself, even if a file in it is. */
  readonly statuses = new Map<Raw, BigIntStats>();
  readonly stamps: Listing = new Map();
  /** Names this state. */
  readonly version: string;
  /** From then on, a write changes the version. Before, it might get the same time as the last one. */
  readonly settledAt: number;

  static async of(folder: string, choices: Choices, signal: AbortSignal | undefined): Promise<Survey> {
    const selection = new Selection(rawOf(folder), choices, signal);
    try {
      await selection.walk();
      return new Survey(selection);
    } catch (error) {
      await selection.scratch[Symbol.asyncDispose]();
      throw error;
    }
  }

  private constructor(readonly selection: Selection) {
    const own = statSync(bufferOf(selection.root), { bigint: true });
    this.folderId = `${own.dev}-${own.ino}`;
    this.choices = new Map(selection.choices.toSorted().map((one) => [CHOICE_KEY + one, ""]));
    let newest = 0n;
    for (const { path, status } of selection.files) {
      this.#addFolder(parentOf(path));
      this.statuses.set(path, status);
      this.stamps.set(path, stampOf(status));
      if (!status.isDirectory() && status.ctimeNs > newest) newest = status.ctimeNs;
    }
    const state = encoded(this.choices) + encoded(this.stamps) + selection.state();
    this.version = createHash("sha256").update(state).digest("hex").slice(0, 32);
    this.settledAt = Math.min(Number(newest / 1_000_000n), Date.now()) + (newest % 1_000_000_000n ? 20 : 2000);
  }

  #addFolder(path: Raw): void {
    if (!path || this.stamps.has(path)) return;
    this.#addFolder(parentOf(path));
    this.stamps.set(path, String(PLAIN_FOLDER));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.selection.scratch[Symbol.asyncDispose]();
  }
}

export class FolderChanged extends Error {}

export class Shipment {
  /** What is sent besides the folder's own files: each folder here, and its path in the workspace. */
  readonly #made: [Raw, Raw][] = [];
  /** The entries of the listing for all but the folder's own files. */
  readonly #others: Listing = new Map();
  readonly #unsettled: Listing = new Map();

  private constructor(
    readonly survey: Survey,
    readonly earlier: Listing,
  ) {}

  /** With an empty `earlier`, it has everything. It runs git, which can take a while. */
  static async of(survey: Survey, earlier: Listing, keepsOldObjects: boolean): Promise<Shipment> {
    const shipment = new Shipment(survey, earlier);
    const others = shipment.#others.set(".git", "").set(NOTES_PATH, "").set("/folder", survey.folderId);
    others.set("/revisions", String(earlier.size > 0 ? revisionsOf(earlier) + 1 : 0));
    for (const choice of survey.choices.keys()) others.set(choice, "");
    for await (const [path, repository, history] of survey.selection.makeGitFolders(earlier, keepsOldObjects)) {
      const made: [Raw, Raw] = [`${repository.scratch}/out`, repository.isBare ? path : `${path}.git/`];
      shipment.#made.push(made);
      others.set(`/history/${path}`, history.summary);
      if (!path) others.set("/prefix", repository.prefix);
      if (!repository.isBare) others.set(`${path}.git`, "");
      for (const name of history.needsEarlierPacks ? earlier.keys() : []) {
        if (name.startsWith(`${made[1]}objects/pack/pack-`)) others.set(name, "");
      }
      for (const found of walkPath(...made)) others.set(found.path, "");
    }
    await sleep(Math.max(survey.settledAt - Date.now(), 0));
    return shipment;
  }

  /** As it is if no file has changed since the survey. */
  listing(): Raw {
    const { version, stamps } = this.survey;
    return LISTING_VERSION + encoded(new Map([["/version", version], ...this.#others, ...stamps, ...this.#unsettled]));
  }

  /** A file that has changed since the survey is sent as it is now. If `isExact`, it throws `FolderChanged`. */
  archive(isExact: boolean): Iterable<Buffer> {
    return archive(this.#members(isExact));
  }

  *#members(isExact: boolean): Generator<Member> {
    const stays = (path: Raw) => this.survey.stamps.has(path) || this.#others.has(path) || path === LISTING_PATH;
    const gone = [...this.earlier.keys()].filter((path) => !stays(path) && !path.startsWith("/"));
    for (const path of gone.sort().reverse()) yield { path, type: "gone", mode: 0 };
    yield* this.#changed(isExact);
    for (const made of this.#made) yield* walkPath(...made);
    const ofOurs = { type: "file", mode: 0o644, seconds: Math.floor(Date.now() / 1000) } as const;
    yield { ...ofOurs, path: NOTES_PATH, text: this.survey.selection.notes() };
    yield { ...ofOurs, path: LISTING_PATH, text: this.listing() };
  }

  *#changed(isExact: boolean): Generator<Member> {
    using root = Folder.open(this.survey.selection.root);
    let parent: { path?: Raw; folder?: Folder } = {};
    try {
      for (const [path, stamp] of this.survey.stamps) {
        if (this.earlier.get(path) === stamp) continue;
        const status = this.survey.statuses.get(path);
        if (!status || status.isDirectory()) {
          yield { path, type: "folder", mode: Number(stamp), seconds: Number((status?.mtimeMs ?? 0n) / 1000n) };
          continue;
        }
        if (parent.path !== parentOf(path)) {
          const folder = root.folder(parentOf(path) || ".");
          parent.folder?.[Symbol.dispose]();
          parent = { path: parentOf(path), folder };
        }
        const found = parent.folder?.find(basename(path), path);
        if (found && !found.status.isDirectory() && found.status.isFile() === status.isFile()) yield found;
        if (found && stampOf(found.status) === stamp) continue;
        if (isExact) throw new FolderChanged();
        this.#unsettled.set(path, "");
      }
    } finally {
      parent.folder?.[Symbol.dispose]();
    }
  }
}
