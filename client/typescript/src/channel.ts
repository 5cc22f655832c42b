// Requests to the daemon, over a link that is made when it is first needed and again after it is lost.
import { type Endpoint, LocalSocket } from "./daemon.js";
import { Holdings } from "./holdings.js";
import { type Call, Link } from "./link.js";
import type { Abortable } from "./options.js";
import { type Fields, fieldsOf, recordOf } from "./wire.js";

export class Channel implements Disposable {
  #link: Link | undefined;
  #holdings = new Holdings();

  constructor(
    readonly endpoint: Endpoint | undefined,
    readonly tenant: string | undefined,
    readonly patienceMs: number,
  ) {}

  link(): Link {
    const old = this.#link;
    if (old && !old.failure) return old;
    // Sandboxes are reclaimed where they were acquired, even if the default has changed since.
    const endpoint = old && this.#holdings.ids.size > 0 ? old.endpoint : (this.endpoint ?? new LocalSocket());
    const renew = () => void (this.#link && this.link());
    const { tenant, patienceMs } = this;
    return (this.#link = new Link(endpoint, { tenant, patienceMs, holdings: this.#holdings, renew }));
  }

  /** For the ops that have no window, and so must not share a connection. */
  apart(): Channel {
    return new Channel(this.endpoint, this.tenant, this.patienceMs);
  }

  fullId(sandbox: string): string {
    const node = this.endpoint?.node;
    return node === undefined || sandbox.includes("@") ? sandbox : `${sandbox}@${node}`;
  }

  open(op: string, fields: Fields, signal?: AbortSignal): Call {
    const { sandbox } = fields;
    const suffix = `@${this.endpoint?.node}`;
    const isFull = typeof sandbox === "string" && sandbox.endsWith(suffix);
    return this.link().open(op, isFull ? { ...fields, sandbox: sandbox.slice(0, -suffix.length) } : fields, signal);
  }

  /** With the protocol's own names. */
  async call(op: string, fields: Fields, signal?: AbortSignal): Promise<Fields> {
    return this.open(op, fields, signal).result();
  }

  /** With JavaScript's names, both ways. */
  async ask<T = unknown>(op: string, options: Abortable & Fields = {}): Promise<T> {
    return recordOf<T>(await this.call(op, fieldsOf(options), options.signal));
  }

  [Symbol.dispose](): void {
    const link = this.#link;
    this.#link = undefined;
    this.#holdings = new Holdings();
    link?.close();
  }
}
