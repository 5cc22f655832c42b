// The patterns of `include` and `exclude`. One that matches nothing by mistake would send what it was to keep back.
import { lstatSync } from "node:fs";
import { bufferOf, nameOf, type Raw, rawOf, realPath } from "./folders.js";
import { Ignores } from "./ignores.js";
import { parentOf } from "./repository.js";

/** If the pattern is a path as a shell would complete it, the one that was meant. */
function meantByHostPath(root: Raw, given: Raw): Raw | undefined {
  const trimmed = given.replace(/\/+$/, "");
  const wild = given.search(/[*?[\\]/);
  const plain = wild < 0 ? trimmed : parentOf(given.slice(0, wild));
  const top = `${realPath(root) ?? root}/`;
  const onHost = trimmed.includes("/") ? realPath(plain) : undefined;
  if (!onHost || lstatSync(bufferOf(top + plain), { throwIfNoEntry: false })) return undefined;
  return `${onHost}/`.startsWith(top) ? onHost.slice(top.length - 1) + given.slice(plain.length) : undefined;
}

function lineOf(root: Raw, given: string): Raw {
  const refuse = (why: string) => new TypeError(`the pattern ${JSON.stringify(given)} ${why}`);
  const pattern = rawOf(given.replace(/^\.\//, "/"));
  if (/^[/ ]*$|\n/.test(pattern) || pattern.split("/").includes("..")) {
    throw refuse("names nothing in the workspace; write it like a line of .gitignore");
  }
  const meant = meantByHostPath(root, rawOf(given));
  if (meant) {
    throw refuse(`is a path on the host, but patterns start from the workspace's folder; write "${nameOf(meant)}"`);
  }
  if (pattern.replace(/\\./gs, "").includes(",")) {
    throw refuse("has a comma; give each pattern by itself, or write \\, for a comma in a name");
  }
  return pattern.startsWith("#") ? "\\" + pattern : pattern;
}

export function patternsOf(root: Raw, patterns: readonly string[]): Ignores {
  return new Ignores().plus(patterns.map((given) => lineOf(root, given)).join("\n"));
}
