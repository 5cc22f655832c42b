// Runs programs of this host.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { accessSync, constants, statSync } from "node:fs";
import { delimiter, isAbsolute, join } from "node:path";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { TimeoutError } from "./errors.js";

export const LONGEST_RUN_MS = 15 * 60_000;

export function isAccessible(path: string | Buffer, mode: number): boolean {
  try {
    accessSync(path, mode);
    return true;
  } catch {
    return false;
  }
}

/** Only in the PATH's absolute folders, as another could be a stranger's repository. */
export function findProgram(name: string): string | undefined {
  const folders = (process.env.PATH ?? "").split(delimiter).filter(isAbsolute);
  return folders
    .map((folder) => join(folder, name))
    .find((path) => isAccessible(path, constants.X_OK) && statSync(path).isFile());
}

interface Surroundings {
  cwd?: string;
  env?: NodeJS.ProcessEnv;
  input?: Buffer | AsyncIterable<Buffer>;
  signal?: AbortSignal;
}

export async function runProgram(
  [program, ...words]: [string, ...string[]],
  { input = Buffer.of(), ...options }: Surroundings = {},
): Promise<{ ok: boolean; stdout: Buffer; stderr: string }> {
  const child = spawn(program, words, { ...options, timeout: LONGEST_RUN_MS });
  pipeline(Readable.from(input), child.stdin).catch(() => undefined); // it need not read all
  const [stdout, stderr] = await Promise.all([buffer(child.stdout), text(child.stderr), once(child, "close")]);
  if (child.killed) throw new TimeoutError(`${program} did not finish in ${LONGEST_RUN_MS / 60_000} minutes`);
  return { ok: child.exitCode === 0, stdout, stderr };
}
