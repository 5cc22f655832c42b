// Runs the three steps of the script that fetches a sandbox's commits.
import { createReadStream } from "node:fs";
import { open, readFile, stat } from "node:fs/promises";
import { join, posix } from "node:path";
import type { Channel } from "../channel.js";
import { ConflictError, ignoring, NotFoundError, TooLargeError, UnsupportedError } from "../errors.js";
import { type Abortable, type HostPath, pathOf } from "../options.js";
import { LONGEST_RUN_MS, runProgram } from "../programs.js";
import type { Fetched, SandboxInfo } from "../results.js";
import { asItIs, Stream, streamed } from "../streams.js";
import type { Fields } from "../wire.js";
import { bufferOf, nameOf, rawOf } from "./folders.js";
import { usersEnvironment } from "./git.js";
import { Scratch } from "./scratch.js";
import { listingIn } from "./sending.js";

const LARGEST_PACK = 4 * 2 ** 30;
const LONGEST_COMPLAINT = 4096;
const WORKSPACE = "/workspace";

export type FetchOptions = Abortable & {
  /** Yours. By default the current folder. */
  repository?: HostPath;
  /** By default `sandpool/`, and the sandbox's name or the start of its id. */
  branch?: string;
  /** In the sandbox. By default HEAD. */
  revision?: string;
  /** Where the repository is in the sandbox. By default the workspace. */
  cwd?: string;
  /** Lets the branch move to a commit that does not follow its present one. */
  force?: boolean;
};

async function receivePack(channel: Channel, command: Fields, path: string): Promise<void> {
  await using file = await open(path, "w");
  const stream = new Stream(channel, "exec", streamed({ ...command, timeoutMs: LONGEST_RUN_MS }), asItIs);
  let [complaint, size] = ["", 0];
  for await (const chunk of stream) {
    if (chunk.stream !== "stdout") complaint += chunk.text.slice(0, LONGEST_COMPLAINT - complaint.length);
    else if ((size += chunk.data.length) > LARGEST_PACK)
      throw new TooLargeError("the commits are over 4 GiB; fetch fewer");
    else await file.appendFile(chunk.data);
  }
  const { exit_code: code, timed_out: isLate } = await stream.result();
  if (code === 0) return;
  throw new NotFoundError(
    `git failed in the sandbox: ${JSON.stringify(isLate ? "it took too long" : complaint.trim())}`,
  );
}

/** @internal */
export async function fetchCommits(channel: Channel, sandbox: SandboxInfo, options: FetchOptions): Promise<Fetched> {
  const { branch = `sandpool/${sandbox.name ?? sandbox.id.slice(0, 11)}`, revision = "HEAD", signal } = options;
  const repository = pathOf(options.repository ?? ".");
  await stat(repository);
  const step = ["/bin/sh", "-c", await readFile(new URL("../fetch.sh", import.meta.url), "utf8"), "fetch"] as const;
  async function onHost(input: Buffer | AsyncIterable<Buffer>, ...words: string[]): Promise<string> {
    const ran = await runProgram([...step, ...words], { cwd: repository, env: usersEnvironment(), input, signal });
    if (ran.ok) return ran.stdout.toString();
    const complaint = JSON.stringify(ran.stderr.slice(0, LONGEST_COMPLAINT).trim());
    throw new ConflictError(`cannot fetch into ${JSON.stringify(repository)}: ${complaint}`);
  }

  // With no listing, all of the history comes.
  const listing = await listingIn(channel, sandbox.id, signal).catch(ignoring(NotFoundError, UnsupportedError));
  const cwd = listing ? posix.resolve(WORKSPACE, options.cwd ?? "") : options.cwd;
  const history = listing?.get(rawOf(`${cwd}/`.replace(/^\/workspace/, "/history"))) ?? "";
  const prefix = cwd === WORKSPACE ? nameOf(listing?.get("/prefix") ?? "") : "";
  const known = await onHost(bufferOf(history.replaceAll(" ", "\n") + "\n"), "known");
  await using scratch = new Scratch();
  const pack = join(scratch.path, "pack");
  await receivePack(
    channel,
    { sandbox: sandbox.id, argv: [...step, "pack", revision], cwd, stdin: known, signal },
    pack,
  );
  const force = String(options.force ?? false);
  const taken = await onHost(createReadStream(pack), "take", branch, force, prefix, prefix && history);
  const [commit = "", count] = taken.trim().split(/\s+/);
  return { branch, commit, commits: Number(count) };
}
