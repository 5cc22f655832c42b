// Chooses the node for a sandbox, and tries others if that one cannot serve.
import { createHash } from "node:crypto";
import { errorFrom, SandpoolError, UnavailableError } from "../errors.js";
import type { Labels, Terms } from "../options.js";
import type { SandboxInfo } from "../results.js";
import { askAll, type Node, type Question, ranked, shuffled, survey, surveyMs, type Wanted } from "./nodes.js";

/** A sandbox that was acquired with an idempotency key has the key's hash in this label. */
export const KEY_LABEL = "sandpool.key";
/** @internal If it is from a save, this has the ids of that and of its local copy, which a repeat must name again. */
export const SOURCE_LABEL = "sandpool.source";
const AT_ONCE = 8;
const MOST_TRIED = 32;
const IS_AWAY = ["unavailable", "shutting_down"];
const ANOTHER_MAY_DO = [...IS_AWAY, "overloaded", "quota_exceeded", "no_space", "template_failed", "incompatible"];
ANOTHER_MAY_DO.push("not_found", "permission_denied");

export type ClusterTerms = Terms & { checkpoint?: string };

/** As a daemon's statistics name it. */
function wholeName(image: string): string {
  const [name = "", digest] = image.replace(/^docker:\/\//, "").split("@");
  const untagged = name.replace(/:[^:/]*$/, "");
  return digest ? `${untagged}@${digest}` : name === untagged ? `${name}:latest` : name;
}

/** @internal */
export function wantedBy({ template = "default", image, checkpoint, memory }: ClusterTerms): Wanted {
  return { template, image: image && wholeName(image), saved: checkpoint, memory };
}

export function keyLabel(key: string): Labels {
  return { [KEY_LABEL]: createHash("sha256").update(key).digest("hex").slice(0, 32) };
}

async function having<T>(nodes: Node[], list: Question<T[]>): Promise<Map<Node, T[]>> {
  const lists = [...(await askAll(nodes, surveyMs(nodes), list))];
  return new Map(lists.filter((pair): pair is [Node, T[]] => Array.isArray(pair[1]) && pair[1].length > 0));
}

/** @internal */
export async function withCopy(nodes: Node[], saved: string): Promise<Node[]> {
  const answering = nodes.filter((node) => !node.error);
  const found = await having(answering, (to, signal) =>
    to.checkpoints({ labels: { "sandpool.shared": saved }, signal }),
  );
  return [...found.keys()];
}

/** @internal The first try may have gone to any node that it could try, if those before were draining or full then. */
export async function withKey(nodes: Node[], key: string): Promise<[Node, SandboxInfo] | undefined> {
  const tried = shuffled(nodes, key).slice(0, MOST_TRIED);
  const found = await having(tried, (to, signal) => to.sandboxes({ labels: keyLabel(key), signal }));
  const labelled = [...found].flatMap(([node, listed]) => listed.map((one): [Node, SandboxInfo] => [node, one]));
  return labelled.find(([, one]) => one.hasIdempotencyKey); // forks have the label too, but not the key
}

/** Best first, within each few. So the cost of a choice does not grow with the cluster. */
async function* candidates(all: Node[], wanted: Wanted, key: string | undefined): AsyncGenerator<Node> {
  const nodes = shuffled(all, key).slice(0, MOST_TRIED);
  // With a key, tries that run at once must meet on one node.
  if (key !== undefined) return yield* nodes;
  for (let few; (few = nodes.splice(0, AT_ONCE)).length > 0;) {
    await survey(few.filter((node) => node.isStale));
    const holders = wanted.saved ? await withCopy(few, wanted.saved) : [];
    yield* ranked(few, (node) => node.rank(wanted, holders.includes(node)));
  }
}

/** @internal */
export async function onBest<T>(nodes: Node[], work: (node: Node) => Promise<T>, terms: ClusterTerms = {}): Promise<T> {
  const errors: SandpoolError[] = [];
  for await (const node of candidates(nodes, wantedBy(terms), terms.idempotencyKey)) {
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
