// A volume lives on one node. Only that node knows, so the client asks them all.
import { ConflictError, NotFoundError, UnavailableError } from "../errors.js";
import type { Volume } from "../results.js";
import { answersIn, askAll, namesOf, type Node, ranked, shuffled, survey, surveyMs } from "./nodes.js";

export interface NodeVolume extends Volume {
  /** The name of the node on which it lives. */
  node: string;
}

/** @internal */
export function volumeOn({ address, client }: Node, volume: Volume): NodeVolume {
  return { ...volume, ...(volume.writer && { writer: client.channel.fullId(volume.writer) }), node: address.node };
}

/** @internal Of the nodes that answer. */
export async function volumesByNode(nodes: Node[], limitMs: number): Promise<Map<Node, Volume[]>> {
  return answersIn(await askAll(nodes, limitMs, (to, signal) => to.volumes({ signal })));
}

async function search(nodes: Node[]): Promise<{ holdersOf: (name: string) => Node[]; silent: string }> {
  const found = await volumesByNode(nodes, surveyMs(nodes));
  return {
    holdersOf: (name) => nodes.filter((node) => found.get(node)?.some((one) => one.name === name)),
    silent: namesOf(nodes.filter((node) => !found.has(node))),
  };
}

/** @internal The one node that has all these volumes. */
export async function homeOf(nodes: Node[], names: string[]): Promise<Node> {
  const { holdersOf, silent } = await search(nodes);
  const homes = names.map((name) => {
    const holders = holdersOf(name);
    if (holders.length > 1) {
      throw new ConflictError(
        `the nodes ${namesOf(holders)} each have a volume '${name}'; delete all but one, through \`client(NODE)\``,
      );
    }
    if (holders[0]) return holders[0];
    throw silent
      ? new UnavailableError(`no node that answers has a volume '${name}'; try again when ${silent} is back`)
      : new NotFoundError(`no node in the cluster has a volume '${name}' of yours; \`volumes()\` lists them`);
  });
  if (new Set(homes).size === 1) return homes[0]!;
  const places = homes.map((node, at) => `'${names[at]}' is on ${node.address.node}`).join(", ");
  throw new ConflictError(`a sandbox's volumes must be on one node, but ${places}; create them with the same \`node\``);
}

/** @internal */
export async function homeForNew(nodes: Node[], name: string, chosen: Node | undefined): Promise<Node> {
  const { holdersOf, silent } = await search(nodes);
  const holders = namesOf(holdersOf(name));
  if (holders) {
    throw new ConflictError(`you have a volume '${name}' on node ${holders}; delete it, or choose another name`);
  }
  if (chosen) return chosen;
  if (silent) {
    throw new UnavailableError(`${silent} does not answer, and may have a volume '${name}'; wait, or give \`node\``);
  }
  await survey(nodes);
  // By its name, so that two callers who create it at once meet on one node, which refuses the second.
  return ranked(shuffled(nodes, name), (node) => [!node.takesWork])[0]!;
}
