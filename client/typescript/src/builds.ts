// Turns a recipe into a `build_template` request and its input.
import { createReadStream } from "node:fs";
import { open, readFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Channel } from "./channel.js";
import { contextOf } from "./context.js";
import { PIECE } from "./input.js";
import { type Command, pathOf, type Recipe } from "./options.js";
import type { Built } from "./results.js";
import { Stream } from "./streams.js";
import { type Fields, fieldsOf, recordOf } from "./wire.js";
import { Scratch } from "./workspace/scratch.js";
import { archiveOf } from "./workspace/tar.js";

/** As in a template's file, a string is for sh. */
const argvOf = (command?: Command) => (typeof command === "string" ? ["/bin/sh", "-c", command] : command);

export async function build(channel: Channel, template: string, recipe: Recipe): Promise<Built> {
  const { dockerfile, context, target, buildArgs, buildNetwork, layers, steps = [], ready, onOutput, ...rest } = recipe;
  if (dockerfile === undefined && (context ?? target ?? buildArgs ?? buildNetwork) !== undefined) {
    throw new TypeError("context, target, buildArgs and buildNetwork belong to a Dockerfile; give `dockerfile` too");
  }
  const request: Fields = { ...rest, template, stream: true };
  Object.assign(request, { start: argvOf(recipe.start), afterCopy: argvOf(recipe.afterCopy) });
  Object.assign(request, typeof ready === "number" ? { readyPort: ready } : { ready: argvOf(ready) });

  // The request states each archive's size, so they are all written first.
  await using scratch = new Scratch();
  await using archives = await open(join(scratch.path, "archives"), "a+");
  async function add(archive: AsyncIterable<Buffer> | Iterable<Buffer>): Promise<number> {
    let size = 0;
    for await (const piece of archive) {
      recipe.signal?.throwIfAborted();
      await archives.appendFile(piece);
      size += piece.length;
    }
    return size;
  }

  if (dockerfile !== undefined) {
    const path = pathOf(dockerfile);
    const text = await readFile(path);
    const size = await add(contextOf(context === undefined ? dirname(path) : pathOf(context), path, text));
    request.dockerfile = { text, context: size, target, args: buildArgs, network: buildNetwork };
  }
  const sizes: number[] = [];
  for (const layer of layers ?? []) sizes.push(await add(createReadStream(layer, { highWaterMark: PIECE })));
  const described: Fields[] = [];
  for (const step of steps) {
    const fields = fieldsOf(step);
    if ("run" in step) fields.run = argvOf(step.run);
    if ("copy" in step)
      Object.assign(fields, { copy: await add(archiveOf(pathOf(step.copy))), title: pathOf(step.copy) });
    described.push(fields);
  }

  const input = archives.createReadStream({ start: 0, highWaterMark: PIECE });
  const all = { ...request, layers: layers && sizes, steps: described };
  const stream = new Stream(channel, "build_template", all, recordOf<Built>, input);
  for await (const { stream: kind, text } of stream) await onOutput?.(kind === "progress" ? text + "\n" : text);
  return await stream.result();
}
