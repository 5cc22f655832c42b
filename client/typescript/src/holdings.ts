// The sandboxes that end with a client's connection, and that it must reclaim if the daemon restarts.
import type { Fields } from "./wire.js";

/** Those that reach their time to live end unseen, so beyond this many the oldest are forgotten. */
const MOST = 16384;
/** Well above the daemon's default `limits.downtime`, after which its supervisor ends them. */
const LONGEST_DOWNTIME_MS = 6 * 3600_000;

export class Holdings {
  readonly ids = new Set<unknown>();
  #lostAt: number | undefined;

  note({ op, sandbox, detached }: Fields, result: Fields | undefined): void {
    if (op === "reclaim") {
      this.#lostAt = undefined;
      if (result) this.#add(sandbox);
      else this.ids.delete(sandbox);
    }
    if (result && op === "acquire" && !detached) this.#add(result.sandbox);
    if (result && op === "fork" && this.ids.has(sandbox))
      for (const copy of result.sandboxes as string[]) this.#add(copy);
  }

  #add(id: unknown): void {
    this.ids.add(id);
    if (this.ids.size > MOST) this.ids.delete(this.ids.values().next().value);
  }

  /** For a connection that has been lost: whether any may still be waiting to be reclaimed. */
  mayWait(): boolean {
    this.#lostAt = this.ids.size > 0 ? (this.#lostAt ?? performance.now()) : undefined;
    return this.#lostAt !== undefined && performance.now() - this.#lostAt < LONGEST_DOWNTIME_MS;
  }
}
