// What is known of each node, and the order in which to try them.
import { createHash } from "node:crypto";
import { Client } from "../client.js";
import { SandpoolError, UnavailableError } from "../errors.js";
import type { Pool, Stats } from "../results.js";
import type { NodeAddress } from "./address.js";

/** For how long a node's figures are believed, and for how long one that has failed is tried last. */
const FRESH_MS = 1000;
const SHUNNED_MS = 5000;
const SHORTEST_SURVEY_MS = 2000;
const USUAL_MEMORY = 1 << 30;
const MEMORY_OF_VMM = 96 << 20;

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

/** @internal What makes one node better than another for a sandbox. `template` counts only without the next two. */
export interface Wanted {
  template: string;
  image: string | undefined;
  saved: string | undefined;
  memory: number | undefined;
}

/** Against a node's `limits.memory`. Statistics do not give a template's size, so the usual one stands in. */
const chargeOf = ({ memory = USUAL_MEMORY }: Wanted) => memory + MEMORY_OF_VMM;

/** @internal */
export type Question<T> = (client: Client, signal: AbortSignal) => Promise<T>;

function loadOf(pools: Pool[]): number {
  const total = (count: (pool: Pool) => number) => pools.reduce((sum, pool) => sum + count(pool), 0);
  return total((pool) => pool.leased + pool.waiting) / (total((pool) => pool.max) || 1);
}

const serves = (pool?: Pool) => pool !== undefined && ["ready", "asleep"].includes(pool.state) && !pool.blocked;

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
  async ask<T>(limitMs: number, question: Question<T>): Promise<T | SandpoolError> {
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

  get takesWork(): boolean {
    return this.#stats !== undefined && !this.#stats.draining && !this.#stats.diskFull;
  }

  #pool({ template, image, saved }: Wanted): Pool | undefined {
    return this.#stats?.pools.find((one) => !saved && (image ? one.image === image : one.template === template));
  }

  /** So that a burst spreads before the next figures come. */
  countTaken(wanted: Wanted): void {
    const pool = this.#pool(wanted);
    if (pool) Object.assign(pool, { warm: pool.warm - 1, leased: pool.leased + 1 });
    if (this.#stats) this.#stats.memoryFreeBytes -= chargeOf(wanted);
  }

  rank(wanted: Wanted, hasCopy: boolean): Rank {
    const pool = this.#pool(wanted);
    if (!this.#stats || !this.takesWork) return [true, this.error !== undefined];
    const isSmall = Boolean(wanted.memory ?? wanted.image) && chargeOf(wanted) > this.#stats.memoryFreeBytes;
    if (wanted.saved || wanted.image) {
      const load = loadOf(this.#stats.pools);
      const isFull = load >= 1 || (pool !== undefined && (pool.waiting > 0 || loadOf([pool]) >= 1));
      return [false, isSmall, isFull, !hasCopy && !serves(pool), load];
    }
    return pool ? [false, !serves(pool), isSmall, pool.warm <= 0, loadOf([pool])] : [true, false];
  }

  info(): NodeInfo {
    const state = this.error ? "failed" : this.#stats?.draining ? "draining" : "serving";
    const { node: name, url } = this.address;
    return { name, url, state, error: this.error?.message, pools: this.#stats?.pools ?? [] };
  }
}

/** @internal */
export async function askAll<T>(
  nodes: Node[],
  limitMs: number,
  question: Question<T>,
): Promise<Map<Node, T | SandpoolError>> {
  return new Map(await Promise.all(nodes.map(async (node) => [node, await node.ask(limitMs, question)] as const)));
}

/** @internal If no node has answered, it throws the first one's error. */
export function answersIn<T>(outcomes: Map<Node, T | SandpoolError>): Map<Node, T> {
  const answers = [...outcomes].filter((pair): pair is [Node, T] => !(pair[1] instanceof SandpoolError));
  const [first] = outcomes.values();
  if (answers.length === 0 && first instanceof SandpoolError) throw first;
  return new Map(answers);
}

/** @internal How long a node has to answer a question that is put to many. */
export function surveyMs(nodes: Node[]): number {
  return Math.max(SHORTEST_SURVEY_MS, ...nodes.map((node) => node.client.channel.patienceMs / 10));
}

/** @internal */
export async function survey(nodes: Node[]): Promise<void> {
  for (const [node, outcome] of await askAll(nodes, surveyMs(nodes), (to, signal) => to.stats({ signal })))
    node.learn(outcome);
}

/** @internal */
export function namesOf(nodes: Node[]): string {
  return nodes
    .map((node) => node.address.node)
    .sort()
    .join(", ");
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
