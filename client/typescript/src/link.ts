// One connection to the daemon, and the requests that are open on it.
import type { Duplex } from "node:stream";
import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";
import { type Endpoint, LocalSocket, startDaemon } from "./daemon.js";
import { CancelledError, codeOf, type ErrorFields, errorFrom, type SandpoolError, UnavailableError } from "./errors.js";
import type { Holdings } from "./holdings.js";
import { type Fields, type Frame, framed, FrameReader } from "./wire.js";

/** A request waits this long for a daemon that has crashed, if the client has sandboxes to reclaim. */
const RESTART_PATIENCE_MS = 10_000;
/** A daemon that was stopped has no socket, but nor has a new one for a moment. */
const SOCKET_PATIENCE_MS = 100;
const RETRY_MS = 50;
/** Of a request with no window, which therefore has its connection to itself. */
const MOST_UNREAD_EVENTS = 16;
const RUN_SOMETHING = new Set<unknown>(["exec", "run", "spawn", "terminal", "run_code"]);

export class Call {
  readonly events: Frame[] = [];
  reply: Frame | undefined;
  /** Set once its caller has left without the reply. */
  abandoned: { reason: unknown } | undefined;
  readonly waiters: (() => void)[] = [];
  stopListening: (() => void) | undefined;
  onOver: (() => void) | undefined;

  constructor(
    readonly link: Link,
    readonly request: Fields & { id: number },
  ) {}

  get isOver(): boolean {
    return this.reply !== undefined || this.abandoned !== undefined;
  }

  /** Undefined once there are no more. */
  async nextEvent(): Promise<Frame | undefined> {
    while (this.events.length === 0 && !this.isOver) await this.link.waitFor(this);
    if (this.events.length <= 1) this.link.readOn();
    const event = this.events.shift();
    this.#tidy();
    return event;
  }

  /** Drops the events that have not been taken. */
  async result(): Promise<Fields> {
    while (await this.nextEvent());
    if (this.abandoned) throw this.abandoned.reason;
    if (this.reply?.error) throw errorFrom(this.reply.error);
    return this.reply?.result ?? {};
  }

  /** The work stops, and what it has made is given back. */
  abandon(reason: unknown = new CancelledError("the stream was closed before its end")): void {
    if (this.abandoned || (this.reply && this.events.length === 0)) return;
    this.abandoned = { reason };
    this.events.length = 0;
    if (!this.reply) this.link.tell("cancel", { request: this.request.id });
    this.link.readOn();
    this.wake();
  }

  #tidy(): void {
    if (this.isOver && this.events.length === 0) this.stopListening?.();
  }

  wake(): void {
    if (this.isOver) this.onOver?.();
    this.#tidy();
    for (const waiter of this.waiters.splice(0)) waiter();
  }
}

export interface LinkSettings {
  tenant: string | undefined;
  patienceMs: number;
  holdings: Holdings;
  /** Makes the next link. */
  renew: () => void;
}

/** One that has sandboxes to reclaim keeps trying to connect. Its requests wait meanwhile. */
export class Link {
  failure: ErrorFields | undefined;
  readonly #settings: LinkSettings;
  readonly #calls = new Map<number, Call>();
  /** The frames of which the daemon has got nothing, by their requests' ids. */
  #unsent = new Map<number, Buffer>();
  /** It is also what keeps the process alive, and only while somebody waits. */
  readonly #watchdog: NodeJS.Timeout;
  #socket: Duplex | undefined;
  #hasAnswered = false;
  #isFlushDue = false;
  #lastId = 0;
  #waiting = 0;
  #silences = 0;

  constructor(
    readonly endpoint: Endpoint,
    settings: LinkSettings,
  ) {
    this.#settings = settings;
    this.#watchdog = setInterval(() => this.#checkForSilence(), settings.patienceMs / 2).unref();
    this.#start();
  }

  #start(): void {
    const waiting = this.#unsent;
    [this.#unsent, this.#socket, this.#hasAnswered] = [new Map<number, Buffer>(), undefined, false];
    for (const sandbox of this.#settings.holdings.ids) this.tell("reclaim", { sandbox });
    for (const [id, frame] of waiting) this.#unsent.set(id, frame);
    this.#connect().catch(({ code, message }: SandpoolError) => this.#fail({ code, message, may_have_started: false }));
  }

  open(op: string, fields: Fields, signal?: AbortSignal): Call {
    signal?.throwIfAborted();
    const call = new Call(this, { tenant: this.#settings.tenant, ...fields, id: ++this.#lastId, op });
    const frame = framed(call.request);
    if (op === "release") this.#settings.holdings.ids.delete(fields.sandbox);
    this.#calls.set(call.request.id, call);
    if (signal) {
      const abort = () => call.abandon(signal.reason);
      signal.addEventListener("abort", abort);
      call.stopListening = () => signal.removeEventListener("abort", abort);
    }
    if (this.failure) this.#fail(this.failure);
    else this.#send(call.request.id, frame);
    return call;
  }

  #send(id: number, frame: Buffer): void {
    this.#unsent.set(id, frame);
    if (this.endpoint.node === undefined) this.#flush();
    else if (!this.#isFlushDue) void this.#flushAfterPoll();
  }

  /** TCP takes a write though its peer has closed. Only a read shows that, and two turns of the loop include one. */
  async #flushAfterPoll(): Promise<void> {
    this.#isFlushDue = true;
    await nextTurn();
    await nextTurn();
    this.#isFlushDue = false;
    this.#flush();
  }

  #flush(): void {
    const socket = this.#socket;
    if (!socket || this.failure) return;
    for (const [id, frame] of this.#unsent) {
      socket.write(frame);
      if (socket.errored) return this.#onClosed(socket);
      this.#unsent.delete(id);
    }
  }

  /** For a request whose reply nobody wants. */
  tell(op: string, fields: Fields = {}): void {
    this.open(op, fields);
  }

  waitFor(call: Call): Promise<void> {
    if (this.#waiting++ === 0) this.#watchdog.ref();
    return new Promise((resolve) => {
      call.waiters.push(() => {
        if (--this.#waiting === 0) this.#watchdog.unref();
        resolve();
      });
    });
  }

  readOn(): void {
    if (this.#socket?.isPaused()) this.#socket.resume();
  }

  close(): void {
    this.#fail({ code: "cancelled", message: "the client has been closed" });
  }

  async #connect(): Promise<void> {
    const { endpoint } = this;
    let mayStart = endpoint instanceof LocalSocket && endpoint.mayBeStarted;
    let awaitedSince: number | undefined;
    let missingSince: number | undefined;
    while (!this.failure) {
      try {
        return this.#begin(await endpoint.dial());
      } catch (error) {
        const refusal = endpoint.refusal(error);
        if (this.#settings.holdings.mayWait() && endpoint.node === undefined) {
          const now = performance.now();
          awaitedSince = this.#waiting > 0 ? (awaitedSince ?? now) : undefined;
          missingSince = this.#waiting > 0 && codeOf(error) !== "ECONNREFUSED" ? (missingSince ?? now) : undefined;
          const isLate = now - (awaitedSince ?? now) > Math.min(RESTART_PATIENCE_MS, this.#settings.patienceMs);
          if (!isLate && now - (missingSince ?? now) <= SOCKET_PATIENCE_MS) {
            await sleep(RETRY_MS, undefined, { ref: false });
            continue;
          }
        }
        if (!mayStart || !(refusal instanceof UnavailableError)) throw refusal;
        mayStart = false;
        await startDaemon();
      }
    }
  }

  #begin(socket: Duplex): void {
    if (this.failure) return void socket.destroy();
    this.#socket = socket;
    const reader = new FrameReader();
    const onClosed = () => this.#onClosed(socket);
    socket.on("error", onClosed).on("end", onClosed).on("close", onClosed);
    socket.on("data", (piece: Buffer) => {
      if (socket !== this.#socket) return;
      this.#silences = 0;
      this.#hasAnswered = true;
      try {
        for (const frame of reader.add(piece)) this.#deliver(frame);
      } catch {
        this.#fail(this.#loss("does not speak sandpool's protocol, so that is some other program's socket"));
      }
    });
    this.#flush();
  }

  /** It may have closed long ago, while the event loop was blocked. Requests that it never took get a new connection. */
  #onClosed(socket: Duplex): void {
    if (socket !== this.#socket || this.failure) return;
    const more = this.endpoint.node === undefined ? "" : ", or your key is revoked";
    const loss = this.#loss(`closed the connection, so it has stopped or is restarting${more}`);
    if (!this.#hasAnswered || this.#unsent.size === 0) return this.#fail(loss);
    socket.destroy();
    for (const call of this.#calls.values()) if (!this.#unsent.has(call.request.id)) this.#answer(call, loss);
    this.#start();
  }

  #deliver(frame: Frame): void {
    // Nothing says which request it means, so none can go on.
    if (frame.id === null) return this.#fail(frame.error!);
    const call = this.#calls.get(frame.id);
    if (!call) return;
    if (frame.event === undefined) {
      this.#calls.delete(frame.id);
      call.reply = frame;
      this.#settings.holdings.note(call.request, frame.result);
      if (call.abandoned && frame.result) this.#undo(call.request, frame.result);
    } else if (!call.abandoned && call.events.push(frame) > MOST_UNREAD_EVENTS && !call.request.window) {
      this.#socket?.pause();
    }
    call.wake();
  }

  #undo({ op, sandbox, idempotency_key: key }: Fields, result: Fields): void {
    // A retry with the same key wants it.
    if (op === "acquire" && key === undefined) this.tell("release", { sandbox: result.sandbox });
    if (op === "fork") for (const copy of result.sandboxes as string[]) this.tell("release", { sandbox: copy });
    if (op === "spawn" || op === "terminal") this.tell("signal", { sandbox, process: result.process, signal: 9 });
    if (op === "watch") this.tell("unwatch", { sandbox, watch: result.watch });
  }

  #checkForSilence(): void {
    if (this.#calls.size === 0 || !this.#socket || this.#socket.isPaused()) this.#silences = 0;
    else if (++this.#silences === 2) this.tell("ping");
    else if (this.#silences > 2)
      this.#fail(this.#loss(`has not answered for ${this.#settings.patienceMs / 1000} seconds`));
  }

  #loss(what: string): ErrorFields {
    const message =
      `sandpoold at ${this.endpoint.toString()} ${what}. Check that it runs, and try again: the next call reconnects. ` +
      "After a crash or an upgrade, sandboxes go on, and `processes` lists the commands that were running.";
    return { code: "unavailable", message };
  }

  #answer(call: Call, error: ErrorFields): void {
    const { id, op } = call.request;
    const started = RUN_SOMETHING.has(op) ? error.may_have_started !== false : undefined;
    this.#calls.delete(id);
    call.reply = { id, error: { ...error, may_have_started: started } };
    call.wake();
  }

  /** Answers every open call, and all later ones. */
  #fail(cause: ErrorFields): void {
    const isNews = !this.failure;
    const error = (this.failure ??= cause);
    for (const call of this.#calls.values()) this.#answer(call, error);
    if (!isNews) return;
    clearInterval(this.#watchdog);
    this.#socket?.destroy();
    if (["unavailable", "overloaded", "quota_exceeded"].includes(error.code) && this.#settings.holdings.mayWait()) {
      const isSoon = error.code === "unavailable" && this.endpoint.node === undefined;
      setTimeout(this.#settings.renew, isSoon ? RETRY_MS : 1000).unref();
    }
  }
}
