// A connection to the daemon, and what is not about one sandbox.
import { open } from "node:fs/promises";
import { build } from "./builds.js";
import { Channel } from "./channel.js";
import { saveAs } from "./copying.js";
import { type Endpoint, LocalSocket } from "./daemon.js";
import { PIECE } from "./input.js";
import { runOnce } from "./leases.js";
import { type Abortable, type Command, type HostPath, idOf, type Labels, pathOf } from "./options.js";
import type { Recipe, RunOptions, SecretOptions, Terms } from "./options.js";
import { type Built, type Checkpoint, parse, Result } from "./results.js";
import type { SandboxInfo, Secret, Stats, Volume } from "./results.js";
import { asItIs, pour, Stream } from "./streams.js";
import type { Fields } from "./wire.js";
import { archiveOf } from "./workspace/tar.js";

export interface ClientOptions {
  /**
   * By default SANDPOOL_SOCKET, or else where the daemon listens by default. If none listens at that last place, one is
   * started.
   */
  socket?: HostPath;
  /** Only a uid in the daemon's `proxy_uids` may give one. */
  tenant?: string;
  /** A daemon that answers nothing for this long, not even a ping, is given up. By default a minute. */
  patienceMs?: number;
  /** @internal */
  endpoint?: Endpoint;
}

/** It connects at its first request, and again after the daemon has been away. While idle, it lets the process exit. */
export class Client implements AsyncDisposable {
  /** @internal */
  readonly channel: Channel;

  constructor(options: ClientOptions = {}) {
    if (typeof options !== "object") throw new TypeError("give the socket as in `new Client({ socket })`");
    const { socket, tenant, patienceMs = 60_000, endpoint } = options;
    if (!(patienceMs > 0 && patienceMs < 2 ** 31)) throw new RangeError("patienceMs is above 0, and at most 24 days");
    this.channel = new Channel(socket ? new LocalSocket(pathOf(socket)) : endpoint, tenant, patienceMs);
  }

  /** Any op that has no streams, with the protocol's own fields and result. */
  call(op: string, fields: Record<string, unknown> = {}, { signal }: Abortable = {}): Promise<Record<string, unknown>> {
    return this.channel.call(op, fields, signal);
  }

  ping(options: Abortable = {}): Promise<{ version: string; protocol: number }> {
    return this.channel.ask("ping", options);
  }

  /** Its `pools` are the templates that you can use. */
  stats(options: Abortable = {}): Promise<Stats> {
    return this.channel.ask("stats", options);
  }

  /** For the daemon's operator: it hands out no more sandboxes. Gives how many it still has. */
  async drain(options: { undo?: boolean } = {}): Promise<number> {
    return (await this.channel.ask<{ sandboxes: number }>("drain", options)).sandboxes;
  }

  /** Runs one command in a fresh sandbox and destroys that, in one round trip. */
  async run(command: Command, options: Terms & RunOptions = {}): Promise<Result> {
    return new Result(await runOnce(this.channel, command, options));
  }

  /** Yours that have all these labels, oldest first. */
  async sandboxes(options: Abortable & { labels?: Labels; sandbox?: string } = {}): Promise<SandboxInfo[]> {
    const { sandboxes } = await this.channel.ask<{ sandboxes: Fields[] }>("list", options);
    return sandboxes.map(parse.sandbox).map((one) => ({ ...one, id: this.channel.fullId(one.id) }));
  }

  /** Yours that have all these labels, oldest first. */
  async checkpoints(options: Abortable & { labels?: Labels; sandbox?: string } = {}): Promise<Checkpoint[]> {
    const all: Checkpoint[] = [];
    for (;;) {
      const rest = { ...options, createdAfterMs: all.at(-1)?.createdMs };
      const page = await this.channel.ask<{ checkpoints: Fields[]; more: boolean }>("list_checkpoints", rest);
      all.push(...page.checkpoints.map(parse.checkpoint));
      if (!page.more) return all;
    }
  }

  /** Adds or replaces these, and leaves the rest. */
  async labelCheckpoint(
    checkpoint: Checkpoint | string,
    labels: Labels,
    options: { remove?: readonly string[] } = {},
  ): Promise<void> {
    await this.channel.ask("label_checkpoint", { ...options, checkpoint: idOf(checkpoint), labels });
  }

  async deleteCheckpoint(checkpoint: Checkpoint | string): Promise<void> {
    await this.channel.ask("delete_checkpoint", { checkpoint: idOf(checkpoint) });
  }

  /** Writes it to a file that only you can read, and gives the size. */
  async exportCheckpoint(checkpoint: Checkpoint | string, file: HostPath, options: Abortable = {}): Promise<number> {
    using channel = this.channel.apart();
    const stream = new Stream(channel, "export_checkpoint", { ...options, checkpoint: idOf(checkpoint) }, asItIs);
    return await saveAs(stream, pathOf(file), 0o600);
  }

  async importCheckpoint(
    file: HostPath,
    options: Abortable & { name?: string; labels?: Labels; forTenant?: string } = {},
  ): Promise<Checkpoint> {
    await using source = await open(file);
    const data = source.createReadStream({ highWaterMark: PIECE });
    return parse.checkpoint(await pour(this.channel, "import_checkpoint", options, data));
  }

  /** Makes a checkpoint a template, with a warm pool of its own. */
  promote(
    checkpoint: Checkpoint | string,
    template: string,
    options: { warm?: number; max?: number } = {},
  ): Promise<{ template: string; warm: number; max: number }> {
    return this.channel.ask("promote", { ...options, checkpoint: idOf(checkpoint), template });
  }

  /** Builds on sandpool's Debian, a `dockerfile`, an `image`, or `layers`. */
  async buildTemplate(name: string, recipe: Recipe = {}): Promise<Built> {
    using channel = this.channel.apart();
    return await build(channel, name, recipe);
  }

  async deleteTemplate(name: string): Promise<void> {
    await this.channel.ask("delete_template", { template: name });
  }

  /** It starts empty, or as a copy of your `folder`. `size` is the most bytes that it can hold. */
  async createVolume(name: string, options: Abortable & { folder?: HostPath; size?: number } = {}): Promise<Volume> {
    const { folder, ...rest } = options;
    const all = { ...rest, volume: name };
    if (folder === undefined) return parse.volume(await this.channel.ask("create_volume", all));
    return parse.volume(await pour(this.channel, "create_volume", all, archiveOf(pathOf(folder))));
  }

  async volumes(options: Abortable = {}): Promise<Volume[]> {
    return (await this.channel.ask<{ volumes: Fields[] }>("list_volumes", options)).volumes.map(parse.volume);
  }

  async deleteVolume(name: string): Promise<void> {
    await this.channel.ask("delete_volume", { volume: name });
  }

  /** A key that sandboxes can send to those hosts, but not read. For a change, the hosts may be left out. */
  async addSecret(
    name: string,
    value: string,
    hosts: readonly string[] = [],
    options: SecretOptions & Abortable = {},
  ): Promise<Secret> {
    return parse.secret(await this.channel.ask("add_secret", { ...options, secret: name, value, hosts }));
  }

  async secrets(options: Abortable = {}): Promise<Secret[]> {
    return (await this.channel.ask<{ secrets: Fields[] }>("list_secrets", options)).secrets.map(parse.secret);
  }

  async deleteSecret(name: string, options: Abortable = {}): Promise<void> {
    await this.channel.ask("delete_secret", { ...options, secret: name });
  }

  /** Cancels its requests, and ends the sandboxes that it acquired and did not detach. */
  close(): void {
    this.channel[Symbol.dispose]();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve(this.close());
  }
}

/** @internal For sandboxes that are given none. */
export const sharedClient = new Client();
