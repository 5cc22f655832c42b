// Sandboxes from whichever node suits. It keeps no state that another client would need.
import { readFileSync } from "node:fs";
import type { Client } from "../client.js";
import { errorFrom, ignoring, NotFoundError, SandpoolError, UnavailableError } from "../errors.js";
import type { Abortable, HostPath, Labels, Terms } from "../options.js";
import type { SandboxInfo } from "../results.js";
import { Sandbox } from "../sandbox.js";
import { NodeAddress } from "./address.js";
import { Node, type NodeInfo, ranked, shuffled } from "./nodes.js";
import { nomad } from "./nomad.js";
import { webAddress } from "./web.js";

type Addresses = Readonly<Record<string, string>>;
/** The gateways' addresses by the nodes' names, or a function that gives them. */
export type Directory = Addresses | (() => Addresses | Promise<Addresses>);

export interface ClusterOptions {
  /** By default `nomad()`. */
  nodes?: Directory;
  /** By default SANDPOOL_API_KEY. */
  key?: string;
  /** The file of the authority that signed the nodes' certificates. By default SANDPOOL_CA. */
  ca?: HostPath;
  /** A node that answers nothing for this long is given up. By default 20 seconds. */
  patienceMs?: number;
}

const AT_ONCE = 8;
const MOST_TRIED = 32;
const LIST_LASTS_MS = 5000;
const SURVEY_MS = 2000;
const IS_AWAY = ["unavailable", "shutting_down"];
const ANOTHER_MAY_DO = [...IS_AWAY, "overloaded", "quota_exceeded", "no_space", "template_failed", "incompatible"];
ANOTHER_MAY_DO.push("not_found", "permission_denied");

function checked(saved: unknown): string {
  if (typeof saved === "string" && saved.startsWith("saved-")) return saved;
  throw new NotFoundError("that is not an id that `save` gives; other checkpoints work only on their own node");
}

export class Cluster implements AsyncDisposable {
  readonly #key: string;
  readonly #ca: Buffer | undefined;
  readonly #patienceMs: number;
  readonly #directory: Directory;
  /** One that has left the list is kept, as its sandboxes may live on. */
  readonly #known = new Map<string, Node>();
  #listed: Node[] = [];
  #listedAt = -Infinity;

  constructor({ nodes = nomad(), key, ca = process.env.SANDPOOL_CA, patienceMs = 20_000 }: ClusterOptions = {}) {
    this.#key = (key ?? process.env.SANDPOOL_API_KEY ?? "").trim();
    if (!/^[!-~]+$/.test(this.#key)) {
      throw new TypeError("give the key that `sandpool-gateway key add` printed, as `key` or in SANDPOOL_API_KEY");
    }
    this.#ca = ca ? readFileSync(ca) : undefined;
    this.#patienceMs = patienceMs;
    this.#directory = nodes;
    if (typeof nodes !== "function") this.#take(nodes);
  }

  #take(found: Addresses): void {
    this.#listed = Object.entries(found).map(([name, given]) => {
      if (!/^[\w.-]{1,64}$/.test(name)) {
        throw new TypeError(`${JSON.stringify(name)} cannot name a node; use up to 64 letters, digits, dots, _ and -`);
      }
      const url = webAddress(given, `node ${name}`);
      const node = this.#known.get(name) ?? new Node(new NodeAddress(name, url, this.#key, this.#ca), this.#patienceMs);
      this.#known.set(name, node);
      node.address.url = url;
      return node;
    });
  }

  /** While the directory is down or empty, its last list serves. */
  async #list(afresh = false): Promise<Node[]> {
    const isDue = afresh || this.#listed.length === 0 || performance.now() - this.#listedAt > LIST_LASTS_MS;
    if (isDue && typeof this.#directory === "function") {
      this.#listedAt = performance.now();
      try {
        const found = await this.#directory();
        if (Object.keys(found).length > 0) this.#take(found);
      } catch (error) {
        if (this.#listed.length === 0) throw error;
      }
    }
    if (this.#listed.length === 0) throw new UnavailableError("the cluster has no node; start one, or check the job");
    return this.#listed;
  }

  async #named(name: string): Promise<Node> {
    await this.#list(!this.#known.has(name));
    const node = this.#known.get(name);
    if (node) return node;
    throw new UnavailableError(
      `node ${JSON.stringify(name)} is not in the cluster, so what it has cannot be used until it is back; acquire ` +
        "another sandbox, from a saved checkpoint if you have one",
    );
  }

  async #nodeOf(sandbox: Sandbox | string): Promise<[Node, string]> {
    const [own = "", name] = (typeof sandbox === "string" ? sandbox : sandbox.id).split("@");
    if (name) return [await this.#named(name), own];
    throw new NotFoundError(
      `${JSON.stringify(own)} is not the id of a cluster's sandbox, which ends in @ and its node`,
    );
  }

  async #survey(nodes: Node[]): Promise<void> {
    const learn = async (node: Node) => node.learn(await node.ask(SURVEY_MS, (to, signal) => to.stats({ signal })));
    await Promise.all(nodes.map(learn));
  }

  async #holders(nodes: Node[], saved: string): Promise<Node[]> {
    const labels = { "sandpool.shared": saved };
    const ifHolder = async (node: Node) => {
      const found = node.error ?? (await node.ask(SURVEY_MS, (to, signal) => to.checkpoints({ labels, signal })));
      return Array.isArray(found) && found.length > 0 ? [node] : [];
    };
    return (await Promise.all(nodes.map(ifHolder))).flat();
  }

  /** Best first, within each few. So the cost of a choice does not grow with the cluster. */
  async *#candidates({ template, checkpoint, idempotencyKey }: Terms, besides?: Node): AsyncGenerator<Node> {
    const others = (await this.#list()).filter((node) => node !== besides);
    const nodes = shuffled(others, idempotencyKey).slice(0, MOST_TRIED);
    for (let few; (few = nodes.splice(0, AT_ONCE)).length > 0;) {
      await this.#survey(few.filter((node) => node.isStale));
      const holders = checkpoint ? await this.#holders(few, checked(checkpoint)) : undefined;
      yield* idempotencyKey === undefined ? ranked(few, (node) => node.rank(template, holders?.includes(node))) : few;
    }
  }

  async #onBest<T>(work: (node: Node) => Promise<T>, terms: Terms = {}, besides?: Node): Promise<T> {
    const errors: SandpoolError[] = [];
    for await (const node of this.#candidates(terms, besides)) {
      try {
        return await work(node);
      } catch (error) {
        if (!(error instanceof SandpoolError)) throw error;
        if (!ANOTHER_MAY_DO.includes(error.code) && !(error.code === "timeout" && terms.waitMs === 0)) throw error;
        errors.push(error);
        if (IS_AWAY.includes(error.code)) node.learn(error);
      }
    }
    if (!errors[0]) throw new UnavailableError("the cluster has no other node; add one");
    const causes = [...new Set(errors.map((error) => error.message))].slice(0, 3);
    throw errorFrom({ code: errors[0].code, message: `no node could do it: ${causes.join(" | ")}` });
  }

  async #fetch({ address }: Node, saved: unknown, signal?: AbortSignal): Promise<string> {
    const path = ["checkpoints", checked(saved), "fetch"];
    return (await address.request<{ checkpoint: string }>("POST", path, signal)).checkpoint;
  }

  #acquire(terms: Terms, besides?: Node): Promise<Sandbox> {
    const acquire = async (node: Node) => {
      node.countTaken(terms.template);
      const checkpoint = terms.checkpoint && (await this.#fetch(node, terms.checkpoint, terms.signal));
      return Sandbox.create({ ...terms, checkpoint, client: node.client });
    };
    return this.#onBest(acquire, terms, besides);
  }

  /** From a node that has one warm, if any has. `checkpoint` is an id from `save`. */
  sandbox(terms: Terms & { checkpoint?: string } = {}): Promise<Sandbox> {
    return this.#acquire(terms);
  }

  /** One of yours that exists. Its id says where. */
  async attach(id: string): Promise<Sandbox> {
    return Sandbox.attach(id, { client: (await this.#nodeOf(id))[0].client });
  }

  /** For what belongs to one node, such as building a template there. */
  async client(node: string): Promise<Client> {
    return (await this.#named(node)).client;
  }

  async nodes(): Promise<NodeInfo[]> {
    const nodes = await this.#list(true);
    await this.#survey(nodes);
    return nodes.map((node) => node.info());
  }

  /** Yours on the nodes that answer. */
  async sandboxes({ labels }: { labels?: Labels } = {}): Promise<SandboxInfo[]> {
    const ask = (node: Node) => node.ask(this.#patienceMs, (to, signal) => to.sandboxes({ labels, signal }));
    const lists = await Promise.all((await this.#list()).map(ask));
    if (lists[0] instanceof SandpoolError && !lists.some(Array.isArray)) throw lists[0];
    return lists.flatMap((list) => (list instanceof SandpoolError ? [] : list));
  }

  /** Takes a checkpoint into the shared store, and gives an id that works on every node until it is deleted. */
  async save(sandbox: Sandbox | string, { signal }: Abortable = {}): Promise<string> {
    const [{ address }, own] = await this.#nodeOf(sandbox);
    return (await address.request<{ checkpoint: string }>("POST", ["sandboxes", own, "save"], signal)).checkpoint;
  }

  /** Rolls it back, wherever that was saved. */
  async restore(sandbox: Sandbox | string, saved: string, options: Abortable & { fromDisk?: boolean } = {}) {
    const [node, own] = await this.#nodeOf(sandbox);
    const checkpoint = await this.#fetch(node, saved, options.signal);
    await node.client.channel.ask("restore", { ...options, sandbox: own, checkpoint });
  }

  /** Yours in the shared store, oldest first. */
  async saved(): Promise<string[]> {
    const list = ({ address }: Node) => address.request<{ checkpoints: string[] }>("GET", ["checkpoints"]);
    return (await this.#onBest(list)).checkpoints;
  }

  /** From the shared store, and from the nodes that answer. Sandboxes that came from it go on. */
  async delete(saved: string): Promise<void> {
    const path = ["checkpoints", checked(saved)];
    await this.#onBest(({ address }) => address.request("DELETE", path));
    for (const { address } of await this.#holders(await this.#list(), saved)) await address.request("DELETE", path);
  }

  /** Goes on with it on another node, under a new id. Nothing else should use it meanwhile. */
  async move(sandbox: Sandbox | string): Promise<Sandbox> {
    const [node, own] = await this.#nodeOf(sandbox);
    const old = await Sandbox.attach(own, { client: node.client });
    const saved = await this.save(old);
    const forget = () => this.delete(saved).catch(ignoring(SandpoolError)); // `saved` still lists it
    let moved: Sandbox | undefined;
    try {
      const { labels, detached, ttlMs, state } = await old.info();
      moved = await this.#acquire({ checkpoint: saved, labels, detached, ttlMs: Math.max(ttlMs, 1) }, node);
      if (state === "paused") await moved.pause();
    } catch (error) {
      await moved?.release().catch(ignoring(SandpoolError));
      if (await old.info().catch(ignoring(SandpoolError))) await forget();
      else (error as Error).message += `. The sandbox has gone meanwhile, but is saved as ${saved}`;
      throw error;
    }
    await forget();
    await old.release().catch(ignoring(UnavailableError));
    return moved;
  }

  /** Ends the sandboxes that it acquired and did not detach. */
  close(): void {
    for (const node of this.#known.values()) node.client.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve(this.close());
  }
}
