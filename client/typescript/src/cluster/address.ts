// A node's gateway: the WebSocket that carries the daemon's protocol, and the routes for shared checkpoints.
import { once } from "node:events";
import type { Duplex } from "node:stream";
import { createWebSocketStream, WebSocket } from "ws";
import type { Endpoint } from "../daemon.js";
import { codeOf, type ErrorFields, errorFrom, PermissionDeniedError } from "../errors.js";
import { type SandpoolError, UnavailableError } from "../errors.js";
import { PIECE } from "../input.js";
import { fetchJson, LONGEST_DIAL_MS } from "./web.js";

const LONGEST_TRANSFER_MS = 600_000;

export class NodeAddress implements Endpoint {
  readonly #options: { headers: Record<string, string>; ca: Buffer | undefined };

  constructor(
    readonly node: string,
    public url: string,
    key: string,
    ca: Buffer | undefined,
  ) {
    this.#options = { headers: { "X-API-Key": key }, ca };
  }

  toString(): string {
    return `node ${this.node} (${this.url})`;
  }

  async dial(): Promise<Duplex> {
    const socket = new WebSocket(`${this.url}/cluster/socket`, {
      ...this.#options,
      perMessageDeflate: false,
      handshakeTimeout: LONGEST_DIAL_MS,
      finishRequest: (request) => request.on("socket", (plain) => plain.unref()).end(),
    });
    const stream = createWebSocketStream(socket).on("error", () => undefined);
    await once(socket, "open");
    // The gateway limits the size of a message, and a frame may be in several.
    const write = stream.write.bind(stream);
    stream.write = (frame: Buffer) => {
      if (socket.readyState !== WebSocket.OPEN) {
        stream.destroy(new Error("the gateway has closed the connection"));
        return false;
      }
      for (let at = 0; at < frame.length; at += PIECE) write(frame.subarray(at, at + PIECE));
      return true;
    };
    return stream;
  }

  refusal(error: unknown): SandpoolError {
    const [who, { message }] = [this.toString(), error as Error];
    if (message.endsWith(": 403")) {
      return new PermissionDeniedError(
        `${who} refuses this key; check that it is in that gateway's --keys, and that it runs with --cluster`,
      );
    }
    if (/CERT|UNABLE_TO_VERIFY/.test(codeOf(error))) {
      return new UnavailableError(`${who} is not trusted (${message}); give the cluster's authority as \`ca\``);
    }
    return new UnavailableError(
      `cannot reach ${who}: ${message}. Its sandboxes cannot be used until it is back; acquire another, from a ` +
        "saved checkpoint if you have one",
    );
  }

  async request<T>(method: string, path: string[], signal?: AbortSignal): Promise<T> {
    const url = `${this.url}/cluster/${path.map(encodeURIComponent).join("/")}`;
    const remedy = `check that node ${this.node} is up, and that \`ca\` is its authority`;
    const options = { ...this.#options, method, signal, timeout: LONGEST_TRANSFER_MS };
    const { status, body } = await fetchJson(url, options, remedy);
    if (status === 200 && body) return body as T;
    const { code, message } = (body ?? {}) as Partial<ErrorFields>;
    if (code && message) throw errorFrom({ code, message: `node ${this.node}: ${message.toString()}` });
    throw new UnavailableError(`${this.toString()} answers with status ${status}; ${remedy}`);
  }
}
