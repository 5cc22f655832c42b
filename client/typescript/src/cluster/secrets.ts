// Each node keeps its own copy of a secret, so the client tells them all.
import { errorFrom, NotFoundError, SandpoolError } from "../errors.js";
import type { Secret } from "../results.js";
import { answersIn, askAll, namesOf, type Node, type Question } from "./nodes.js";

/** @internal */
export async function changeSecret<T>(nodes: Node[], name: string, limitMs: number, change: Question<T>): Promise<T> {
  const outcomes = await askAll(nodes, limitMs, change);
  // A node that never had the secret is as a deletion wants it.
  const failures = [...outcomes].flatMap(([node, error]) =>
    error instanceof SandpoolError && !(error instanceof NotFoundError) ? [{ node, error }] : [],
  );
  if (failures[0] && failures.length < nodes.length) {
    const [{ code, message }, where] = [failures[0].error, namesOf(failures.map(({ node }) => node))];
    throw errorFrom({
      code,
      message: `${name} may be unchanged on ${where}; repeat the call when this is mended: ${message}`,
    });
  }
  return [...answersIn(outcomes).values()][0]!;
}

/** @internal */
export async function listSecrets(nodes: Node[], limitMs: number): Promise<Secret[]> {
  const copies = [...answersIn(await askAll(nodes, limitMs, (to, signal) => to.secrets({ signal }))).values()].flat();
  copies.sort((one, other) => one.name.localeCompare(other.name) || one.changedMs - other.changedMs);
  return [...new Map(copies.map((one) => [one.name, one])).values()];
}
