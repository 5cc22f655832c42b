// Acquires a sandbox, with a folder of this host as its workspace if one is given.
import type { Channel } from "./channel.js";
import { BadRequestError } from "./errors.js";
import { type Choices, type Command, commandFields, idOf, pathOf, type RunOptions, type Terms } from "./options.js";
import type { Isolation } from "./results.js";
import { collect } from "./streams.js";
import { type Fields, fieldsOf } from "./wire.js";
import { sendChanges, sendWorkspace } from "./workspace/sending.js";
import { Survey } from "./workspace/shipment.js";

export interface Acquired {
  sandbox: string;
  warm: boolean;
  isolation: Isolation;
}

type Request = Omit<Terms, "workspace" | "volumes" | "headers" | "checkpoint"> & Fields;
interface Sync {
  folder: string;
  choices: Choices;
}

const OTHER_TERMS = new Set<string>([
  ...([
    "template",
    "checkpoint",
    "fromDisk",
    "image",
    "name",
    "vcpus",
    "memory",
    "disk",
    "volumes",
    "readOnly",
  ] as const),
  ...(["network", "secrets", "bandwidth", "waitMs", "ttlMs", "detached", "labels", "idempotencyKey"] as const),
  ...(["headers", "env", "user", "cwd", "signal"] as const),
] satisfies (keyof Terms)[]);

/** If its source has a workspace already, the folder must be synced after the acquire. */
async function prepare(channel: Channel, terms: Terms): Promise<[Request, Sync?]> {
  const { workspace, ignored, include, exclude, ...rest } = terms;
  const checkpoint = terms.checkpoint && idOf(terms.checkpoint);
  const request: Request = {
    ...rest,
    checkpoint,
    volumes: terms.volumes?.map(fieldsOf),
    headers: terms.headers?.map(fieldsOf),
  };
  if (workspace === undefined) {
    if (ignored || include?.length || exclude?.length) {
      throw new TypeError("`ignored`, `include` and `exclude` choose the files of a workspace; give `workspace` too");
    }
    return [request];
  }
  // The daemon would refuse a misspelt one too, but only once it has the files.
  const misspelt = Object.keys(rest).find((name) => !OTHER_TERMS.has(name));
  if (misspelt)
    throw new TypeError(`unknown option \`${misspelt}\`; for files, use \`ignored\`, \`include\` or \`exclude\``);
  const sync = { folder: pathOf(workspace), choices: { ignored, include, exclude } };
  const source = { template: terms.template, checkpoint, signal: terms.signal };
  if (terms.image || !(await channel.ask<{ hasWorkspace: boolean }>("has_workspace", source)).hasWorkspace) {
    await using survey = await Survey.of(sync.folder, sync.choices, terms.signal);
    return [{ ...request, workspace: await sendWorkspace(channel, survey) }];
  }
  if (terms.readOnly) {
    throw new BadRequestError("its checkpoint or template has a workspace, which keeps its mode; leave `readOnly` out");
  }
  return [{ ...request, readOnly: undefined }, sync];
}

/** It does not wait, as its caller may have been aborted. */
function releaseSoon(channel: Channel, sandbox: string): void {
  channel.link().tell("release", { sandbox });
}

async function acquireAndSync(channel: Channel, request: Request, { folder, choices }: Sync): Promise<Acquired> {
  await using survey = await Survey.of(folder, choices, request.signal);
  // A retry may find a sandbox that is in use. It must not overwrite that with other files, or release it.
  const mayBeRetry = request.idempotencyKey !== undefined;
  const labels = mayBeRetry ? { ...request.labels, "sandpool.workspace": survey.version } : request.labels;
  const acquired = await channel.ask<Acquired>("acquire", { ...request, labels });
  try {
    await sendChanges(channel, acquired.sandbox, survey, true);
  } catch (error) {
    if (!mayBeRetry) releaseSoon(channel, acquired.sandbox);
    throw error;
  }
  return acquired;
}

export async function acquire(channel: Channel, terms: Terms): Promise<Acquired> {
  const [request, sync] = await prepare(channel, terms);
  return sync ? acquireAndSync(channel, request, sync) : channel.ask<Acquired>("acquire", request);
}

export async function runOnce(channel: Channel, command: Command, options: Terms & RunOptions): Promise<Fields> {
  const { stdin, timeoutMs, onStdout, onStderr, maxOutput, ...terms } = options;
  const running = { stdin, timeoutMs, onStdout, onStderr, maxOutput, signal: terms.signal, ...commandFields(command) };
  const [request, sync] = await prepare(channel, terms);
  if (!sync) return collect(channel, "run", { ...request, ...running });
  const { sandbox } = await acquireAndSync(channel, request, sync);
  try {
    return await collect(channel, "exec", { ...running, sandbox });
  } finally {
    releaseSoon(channel, sandbox);
  }
}
