// Finds the daemon's socket, and has a daemon started if there is none.
import { existsSync } from "node:fs";
import { createConnection } from "node:net";
import { homedir } from "node:os";
import type { Duplex } from "node:stream";
import { codeOf, OverloadedError, type SandpoolError, UnavailableError } from "./errors.js";
import { findProgram, runProgram } from "./programs.js";

const SERVICE_SOCKET = "/run/sandpool/sandpool.sock";

/** Where a daemon is. */
export interface Endpoint {
  /** Only for a node of a cluster. The ids of its sandboxes end in `@` and this. */
  readonly node?: string;
  /** The connection must not keep the process alive. It is `errored` at once after a write that it did not take. */
  dial(): Promise<Duplex>;
  /** For what `dial` has thrown. */
  refusal(error: unknown): SandpoolError;
  toString(): string;
}

function ownSocket(): string {
  const folder = [process.env.XDG_RUNTIME_DIR, process.env.XDG_STATE_HOME].find((one) => one?.startsWith("/"));
  return `${folder ?? `${homedir()}/.local/state`}/sandpool/sandpool.sock`;
}

export class LocalSocket implements Endpoint {
  readonly #path: string;
  /** Nobody has named it, and it is this user's own. */
  readonly mayBeStarted: boolean;

  constructor(named = process.env.SANDPOOL_SOCKET) {
    const own = ownSocket();
    this.#path = named || (!existsSync(own) && existsSync(SERVICE_SOCKET) ? SERVICE_SOCKET : own);
    this.mayBeStarted = !named && this.#path === own;
  }

  dial(): Promise<Duplex> {
    return new Promise((resolve, reject) => {
      const socket = createConnection({ path: this.#path }, () => resolve(socket));
      socket.on("error", reject).unref();
    });
  }

  refusal(error: unknown): SandpoolError {
    const code = codeOf(error);
    if (code === "EAGAIN") {
      return new OverloadedError(
        `sandpoold at ${this.#path} is not taking connections as fast as they come; try again`,
      );
    }
    const remedy =
      code === "EACCES"
        ? "join the socket's group, or have its operator widen socket_mode"
        : "start `sandpoold`, wait if it is restarting, or set SANDPOOL_SOCKET to its socket";
    return new UnavailableError(`cannot reach sandpoold at ${this.#path} (${code}); ${remedy}`);
  }

  toString(): string {
    return this.#path;
  }
}

/** Resolves once one listens. sandpoold sees to it that clients who come together get the same one. */
export async function startDaemon(): Promise<void> {
  const program = findProgram("sandpoold");
  if (!program) {
    throw new UnavailableError(
      "no daemon is running, and there is no `sandpoold` on the PATH to start; add it, or set SANDPOOL_SOCKET",
    );
  }
  const { ok, stderr } = await runProgram([program, "--on-demand"]);
  if (!ok) throw new UnavailableError(stderr.trim());
  process.stderr.write(stderr);
}
