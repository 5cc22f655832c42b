// What is known of each node, and the order in which to try them.
import { createHash } from "node:crypto";
import { Client } from "../client.js";
import { SandpoolError, UnavailableError } from "../errors.js";
import type { Pool, Stats } from "../results.js";
import type { NodeAddress } from "./address.js";

/** For how long a node's figures are believed, and for how long one that has failed is tried last. */
const FRESH_MS = 1000;
const SHUNNED_MS = 5000;

export interface NodeInfo {
  name: string;
  url: string;
  state: "serving" | "draining" | "failed";
  /** Why it has failed. */
  error?: string;
  pools: Pool[];
}

/** @internal Lower is better, and earlier entries count for more. */
export type Rank = (boolean | number | string)[];

/** @internal */
export class Node {
  readonly client: Client;
  error: SandpoolError | undefined;
  #stats: Stats | undefined;
  #learntAt = -Infinity;

  constructor(
    readonly address: NodeAddress,
    patienceMs: number,
  ) {
    this.client = new Client({ endpoint: address, patienceMs });
  }

  /** Gives a failure as its outcome. */
  async ask<T>(
    limitMs: number,
    question: (client: Client, signal: AbortSignal) => Promise<T>,
  ): Promise<T | SandpoolError> {
    const signal = AbortSignal.timeout(limitMs);
    try {
      return await question(this.client, signal);
    } catch (error) {
      if (error instanceof SandpoolError) return error;
      if (!signal.aborted) throw error;
      return new UnavailableError(`${this.address.toString()} has not answered in ${limitMs} ms; check that it is up`);
    }
  }

  learn(outcome: Stats | SandpoolError): void {
    this.#learntAt = performance.now();
    [this.#stats, this.error] = outcome instanceof SandpoolError ? [undefined, outcome] : [outcome, undefined];
  }

  get isStale(): boolean {
    return performance.now() - this.#learntAt > (this.error ? SHUNNED_MS : FRESH_MS);
  }

  #pool(template = "default"): Pool | undefined {
    return this.#stats?.pools.find((one) => one.template === template);
  }

  /** So that a burst spreads before the next figures come. */
  countTaken(template?: string): void {
    const pool = this.#pool(template);
    if (pool) Object.assign(pool, { warm: pool.warm - 1, leased: pool.leased + 1 });
  }

  /** `hasCopy` is given for a start from a checkpoint. */
  rank(template?: string, hasCopy?: boolean): Rank {
    const pools = hasCopy === undefined ? [this.#pool(template) ?? []].flat() : (this.#stats?.pools ?? []);
    const [first] = pools;
    if (!first || this.#stats?.draining || this.#stats?.diskFull) return [true, this.error !== undefined];
    const total = (count: (pool: Pool) => number) => pools.reduce((sum, pool) => sum + count(pool), 0);
    const load = total((pool) => pool.leased + pool.waiting) / total((pool) => pool.max);
    if (hasCopy !== undefined) return [false, load >= 1, !hasCopy, load];
    return [false, !["ready", "asleep"].includes(first.state) || Boolean(first.blocked), first.warm <= 0, load];
  }

  info(): NodeInfo {
    const state = this.error ? "failed" : this.#stats?.draining ? "draining" : "serving";
    const { node: name, url } = this.address;
    return { name, url, state, error: this.error?.message, pools: this.#stats?.pools ?? [] };
  }
}

/** @internal */
export function ranked(nodes: Node[], rankOf: (node: Node) => Rank): Node[] {
  const compare = (one: Rank, other: Rank) => {
    const at = one.findIndex((value, index) => value !== other[index]);
    return at < 0 ? 0 : one[at]! < other[at]! ? -1 : 1;
  };
  const pairs = nodes.map((node) => ({ node, rank: rankOf(node) }));
  return pairs.sort((one, other) => compare(one.rank, other.rank)).map(({ node }) => node);
}

/** @internal With a seed, every client finds the same order, and a node that comes or goes leaves the others in theirs. */
export function shuffled(nodes: Node[], seed: string | undefined): Node[] {
  if (seed === undefined) return ranked(nodes, (node) => [node.error !== undefined && !node.isStale, Math.random()]);
  return ranked(nodes, ({ address }) => [createHash("sha256").update(`${address.node} '${seed}'`).digest("hex")]);
}
