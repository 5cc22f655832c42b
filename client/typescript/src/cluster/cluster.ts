// Sandboxes from whichever node suits. It keeps no state that another client would need.
import { readFileSync } from "node:fs";
import type { Client } from "../client.js";
import {
  ConflictError,
  ignoring,
  NotFoundError,
  SandpoolError,
  ShuttingDownError,
  UnavailableError,
} from "../errors.js";
import type { Abortable, HostPath, Labels, SecretOptions } from "../options.js";
import type { SandboxInfo, Secret } from "../results.js";
import { Sandbox } from "../sandbox.js";
import { NodeAddress } from "./address.js";
import { answersIn, askAll, Node, type NodeInfo, survey } from "./nodes.js";
import { nomad } from "./nomad.js";
import {
  type ClusterTerms,
  KEY_LABEL,
  keyLabel,
  onBest,
  SOURCE_LABEL,
  wantedBy,
  withCopy,
  withKey,
} from "./placement.js";
import { changeSecret, listSecrets } from "./secrets.js";
import { homeForNew, homeOf, type NodeVolume, volumeOn, volumesByNode } from "./volumes.js";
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

const LIST_LASTS_MS = 5000;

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

  async #requestAny<T>(method: string, path: string[], signal?: AbortSignal): Promise<T> {
    return onBest(await this.#list(), ({ address }) => address.request<T>(method, path, signal));
  }

  async #fetch({ address }: Node, saved: unknown, signal?: AbortSignal): Promise<string> {
    const path = ["checkpoints", checked(saved), "fetch"];
    return (await address.request<{ checkpoint: string }>("POST", path, signal)).checkpoint;
  }

  async #acquire(given: ClusterTerms, besides?: Node): Promise<Sandbox> {
    const terms = { ...given };
    const { checkpoint: saved, idempotencyKey: key, signal } = terms;
    let volumes = terms.volumes?.map((mount) => mount.volume);
    const nodes = (await this.#list()).filter((node) => node !== besides);
    if (key !== undefined) terms.labels = { ...terms.labels, ...keyLabel(key) };
    const fromCopy = (checkpoint: string) => ({
      checkpoint,
      labels: key === undefined ? terms.labels : { ...terms.labels, [SOURCE_LABEL]: `${saved} ${checkpoint}` },
    });
    const [holder, held] = (key !== undefined && (await withKey(nodes, key))) || [];
    const [source, copy] = held?.labels[SOURCE_LABEL]?.split(" ") ?? [];
    if (holder && copy && source === saved) {
      const secrets = terms.secrets ?? (held?.secrets?.length ? held.secrets : undefined);
      const same = Sandbox.create({ ...terms, ...fromCopy(copy), secrets, client: holder.client });
      const found = await same.catch(ignoring(ShuttingDownError, NotFoundError)); // it has ended meanwhile
      if (found) return found;
    }
    if (saved !== undefined && !(terms.secrets && volumes)) {
      const path = ["checkpoints", checked(saved)];
      const had = await this.#requestAny<{ secrets: string[]; volumes: string[] }>("GET", path, signal);
      if (had.secrets.length > 0) terms.secrets ??= had.secrets; // a node's import drops them
      volumes ??= had.volumes;
    }
    const acquire = async (node: Node) => {
      node.countTaken(wantedBy(terms));
      const local = saved ? fromCopy(await this.#fetch(node, saved, signal)) : {};
      return Sandbox.create({ ...terms, ...local, client: node.client });
    };
    if (volumes?.length) return acquire(await homeOf(nodes, volumes));
    // A draining node refuses a key only if its sandbox has ended.
    const again = holder && (await acquire(holder).catch(ignoring(ShuttingDownError)));
    return again || onBest(nodes, acquire, terms);
  }

  /** From the node of its volumes, or else one that has it warm, if any has. `checkpoint` is an id from `save`. */
  sandbox(terms: ClusterTerms = {}): Promise<Sandbox> {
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
    await survey(nodes);
    return nodes.map((node) => node.info());
  }

  /** Yours on the nodes that answer. */
  async sandboxes({ labels }: { labels?: Labels } = {}): Promise<SandboxInfo[]> {
    const lists = await askAll(await this.#list(), this.#patienceMs, (to, signal) => to.sandboxes({ labels, signal }));
    return [...answersIn(lists).values()].flat();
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
    return (await this.#requestAny<{ checkpoints: string[] }>("GET", ["checkpoints"])).checkpoints;
  }

  /** From the shared store, and from the nodes that answer. Sandboxes that came from it go on. */
  async delete(saved: string): Promise<void> {
    const path = ["checkpoints", checked(saved)];
    await this.#requestAny("DELETE", path);
    for (const { address } of await withCopy(await this.#list(), saved)) await address.request("DELETE", path);
  }

  /** Goes on with it on another node, under a new id. Nothing else should use it meanwhile. */
  async move(sandbox: Sandbox | string): Promise<Sandbox> {
    const [node, own] = await this.#nodeOf(sandbox);
    const old = await Sandbox.attach(own, { client: node.client });
    if ((await old.info()).volumes?.length) {
      throw new ConflictError(
        `${old.id} has a volume, which cannot leave its node; save it, and start from that with \`volumes: []\``,
      );
    }
    const saved = await this.save(old);
    const forget = () => this.delete(saved).catch(ignoring(SandpoolError)); // `saved` still lists it
    let moved: Sandbox | undefined;
    try {
      const { labels: all, detached, ttlMs, state, headers } = await old.info();
      const labels = Object.fromEntries(
        Object.entries(all).filter(([name]) => name !== KEY_LABEL && name !== SOURCE_LABEL),
      );
      moved = await this.#acquire({ checkpoint: saved, labels, detached, headers, ttlMs: Math.max(ttlMs, 1) }, node);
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

  /** It lives on that `node`, or on one that its name picks. Sandboxes that have it run there. */
  async createVolume(
    name: string,
    options: Abortable & { folder?: HostPath; size?: number; node?: string } = {},
  ): Promise<NodeVolume> {
    const { node, ...rest } = options;
    const home = await homeForNew(await this.#list(), name, node === undefined ? undefined : await this.#named(node));
    return volumeOn(home, await home.client.createVolume(name, rest));
  }

  /** Yours on the nodes that answer. */
  async volumes(): Promise<NodeVolume[]> {
    const found = await volumesByNode(await this.#list(), this.#patienceMs);
    return [...found].flatMap(([node, volumes]) => volumes.map((one) => volumeOn(node, one)));
  }

  async deleteVolume(name: string): Promise<void> {
    await (await homeOf(await this.#list(), [name])).client.deleteVolume(name);
  }

  /** On every node. If some fail, the error names them. For a change, the hosts may be left out. */
  async addSecret(
    name: string,
    value: string,
    hosts: readonly string[] = [],
    options: SecretOptions = {},
  ): Promise<Secret> {
    const nodes = await this.#list(true);
    // A node that is new does not know them.
    if (hosts.length === 0 && !options.forHeaders) {
      const known = (await this.secrets()).find((one) => one.name === name);
      hosts = known?.hosts ?? [];
      options = { ...options, forHeaders: known?.hosts.length === 0 };
    }
    return changeSecret(nodes, name, this.#patienceMs, (to, signal) =>
      to.addSecret(name, value, hosts, { ...options, signal }),
    );
  }

  /** Yours on the nodes that answer, each as it was last changed. */
  async secrets(): Promise<Secret[]> {
    return listSecrets(await this.#list(), this.#patienceMs);
  }

  /** From every node. If some fail, the error names them. */
  async deleteSecret(name: string): Promise<void> {
    await changeSecret(await this.#list(true), name, this.#patienceMs, (to, signal) =>
      to.deleteSecret(name, { signal }),
    );
  }

  /** Ends the sandboxes that it acquired and did not detach. */
  close(): void {
    for (const node of this.#known.values()) node.client.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve(this.close());
  }
}
