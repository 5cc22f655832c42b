// Sends a folder to the daemon as a workspace, or to a sandbox that has one. Only what is missing there is sent.
import { randomBytes } from "node:crypto";
import type { Channel } from "../channel.js";
import { ConflictError, CorruptError, ignoring, NotFoundError, UnsupportedError } from "../errors.js";
import type { Synced } from "../results.js";
import { asItIs, gather, pour, Stream, streamed } from "../streams.js";
import { bufferOf, quote } from "./folders.js";
import { CHOICE_KEY, FolderChanged, type Listing, parseListing, revisionsOf, Shipment } from "./shipment.js";
import type { Survey } from "./shipment.js";

/** Each leaves a little unused room, and a pack of git's. */
const MOST_REVISIONS = 100;
/** It must fit in a frame, and in the daemon's reply. */
const LARGEST_STORED_LISTING = 15 << 20;

/** Gives its name there. */
export async function sendWorkspace(channel: Channel, survey: Survey): Promise<string> {
  const { signal } = survey.selection;
  const workspace = `${survey.folderId}/${survey.version}`;
  const isThere = () => channel.call("find_workspace", { workspace }, signal).catch(ignoring(NotFoundError));

  async function put(earlier: Listing, base?: unknown): Promise<string> {
    // Now, as the daemon does not wait long for a client that sends nothing.
    const shipment = await Shipment.of(survey, earlier, false);
    const text = shipment.listing();
    const listing = text.length <= LARGEST_STORED_LISTING ? bufferOf(text) : undefined;
    while (!(await isThere())) {
      try {
        await pour(channel, "put_workspace", { workspace, base, listing, signal }, shipment.archive(true));
        break;
      } catch (error) {
        // Of callers who come together, one sends it and the others wait for that.
        if (error instanceof ConflictError && !error.errno) continue;
        if (!(error instanceof FolderChanged)) throw error;
        // It may come back to the surveyed state, so it gets a name that nobody will ask for.
        const other = `${survey.folderId}/${randomBytes(12).toString("hex")}`;
        await pour(channel, "put_workspace", { workspace: other, base, signal }, shipment.archive(false));
        return other;
      }
    }
    return workspace;
  }

  async function putChanges(): Promise<string | undefined> {
    const latest = await channel.call("latest_workspace", { workspace }, signal);
    const earlier = parseListing(Buffer.from(latest.listing as Buffer));
    return earlier.size > 0 && revisionsOf(earlier) < MOST_REVISIONS ? put(earlier, latest.workspace) : undefined;
  }

  if (await isThere()) return workspace;
  // There may be no earlier version to build on.
  return (await putChanges().catch(ignoring(NotFoundError, UnsupportedError, CorruptError))) ?? put(new Map());
}

/** Of the files that the sandbox's workspace was last given. */
export async function listingIn(channel: Channel, sandbox: string, signal: AbortSignal | undefined): Promise<Listing> {
  const stream = new Stream(channel, "workspace_files", streamed({ sandbox, signal }), asItIs);
  return parseListing(await gather(stream, "the sandbox's list of its files is too long to be true"));
}

export async function sendChanges(channel: Channel, sandbox: string, survey: Survey, force: boolean): Promise<Synced> {
  const { signal } = survey.selection;
  // The listing comes from the guest, so it can only stop a sync, and never chooses what is sent.
  const earlier = await listingIn(channel, sandbox, signal);
  if (!force && (earlier.get("/folder") ?? survey.folderId) !== survey.folderId) {
    throw new ConflictError(
      "the workspace came from another folder; name that one, or put this one in its place with `force`",
    );
  }
  for (const key of earlier.keys()) {
    if (!key.startsWith(CHOICE_KEY) || survey.choices.has(key)) continue;
    throw new ConflictError(`the workspace was sent with ${quote(key.slice(CHOICE_KEY.length, 200))}; give that again`);
  }
  const shipment = await Shipment.of(survey, earlier, true);
  const since = bufferOf(earlier.get("/version") ?? "");
  return pour<Synced>(channel, "update_workspace", { sandbox, since, force, signal }, shipment.archive(false));
}
