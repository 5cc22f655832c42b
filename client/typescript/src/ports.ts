// Connections to a sandbox's ports.
import { once } from "node:events";
import { chmod, link, mkdtemp, rm } from "node:fs/promises";
import { type AddressInfo, createServer, type Server, type Socket } from "node:net";
import { dirname, join, resolve } from "node:path";
import { Duplex } from "node:stream";
import type { Channel } from "./channel.js";
import { ConflictError, errorFrom, NotFoundError } from "./errors.js";
import { piecesOf } from "./input.js";
import type { Abortable } from "./options.js";
import { asItIs, Stream, WINDOW } from "./streams.js";
import type { Fields } from "./wire.js";

const MOST_CONNECTIONS = 256;

type Done = (error?: Error | null) => void;

/** A TCP connection in the guest. It fails with `NotFoundError` if nothing listens. */
export class Tunnel extends Duplex {
  readonly #stream: Stream<unknown>;

  /** @internal */
  constructor(channel: Channel, sandbox: string, port: number, { signal }: Abortable = {}) {
    super();
    this.#stream = new Stream(channel, "connect", { sandbox, port, window: WINDOW, signal }, asItIs);
  }

  async #send(fields: Fields): Promise<void> {
    const { call } = this.#stream;
    try {
      await call.link.open("send", { request: call.request.id, ...fields }).result();
    } catch (error) {
      if (!(error instanceof NotFoundError) && !call.abandoned) throw error;
      if (call.abandoned) throw call.abandoned.reason;
      if (call.reply?.error) throw errorFrom(call.reply.error);
      throw new ConflictError("the connection has ended, so it takes no more bytes");
    }
  }

  override _write(chunk: Buffer, _encoding: string, done: Done): void {
    const sendAll = async () => {
      for await (const data of piecesOf(chunk)) await this.#send({ data });
    };
    sendAll().then(() => done(), done);
  }

  override _final(done: Done): void {
    this.#send({ eof: true }).then(() => done(), done);
  }

  override _read(): void {
    this.#stream.next().then(
      (event) => this.push(event?.data.length ? event.data : null),
      (error: Error) => this.destroy(error),
    );
  }

  override _destroy(error: Error | null, done: Done): void {
    // After an orderly end, a cancellation could still drop what was sent.
    if (error || !this.readableEnded || !this.writableFinished) this.#stream.close();
    done(error);
  }
}

/** Nobody else can connect between its making and the change of its mode. */
async function listenPrivately(server: Server, path: string): Promise<void> {
  const folder = await mkdtemp(join(dirname(path), "."));
  try {
    await once(server.listen(join(folder, "s")), "listening");
    await chmod(join(folder, "s"), 0o600);
    await link(join(folder, "s"), path);
  } finally {
    await rm(folder, { recursive: true });
  }
}

/** Serves a guest's port on this host until it is closed. It carries 256 connections at once, and refuses more. */
export class Forward implements AsyncDisposable {
  /** The loopback port, or 0 for a Unix socket. */
  port = 0;
  readonly #server = createServer({ allowHalfOpen: true, noDelay: true });
  readonly #peers = new Set<Socket>();
  #path: string | undefined;

  private constructor() {}

  /** @internal */
  static async start(connect: () => Tunnel, local: number | string): Promise<Forward> {
    const forward = new Forward();
    const server = forward.#server.on("connection", (peer) => forward.#carry(peer, connect()));
    server.maxConnections = MOST_CONNECTIONS;
    try {
      if (typeof local === "number") {
        await once(server.listen(local, "127.0.0.1"), "listening");
        forward.port = (server.address() as AddressInfo).port;
      } else {
        await listenPrivately(server, local);
        forward.#path = resolve(local);
      }
    } catch (error) {
      server.close();
      throw error;
    }
    return forward;
  }

  #carry(peer: Socket, tunnel: Tunnel): void {
    this.#peers.add(peer);
    peer.on("error", () => tunnel.destroy());
    peer.on("close", () => {
      this.#peers.delete(peer);
      if (!peer.readableEnded || !peer.writableFinished) tunnel.destroy();
    });
    tunnel.on("error", () => peer.destroySoon());
    peer.pipe(tunnel).pipe(peer);
  }

  get url(): string {
    return `http://127.0.0.1:${this.port}`;
  }

  async close(): Promise<void> {
    this.#server.close();
    for (const peer of this.#peers) peer.destroy();
    if (this.#path) await rm(this.#path, { force: true });
    this.#path = undefined;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
