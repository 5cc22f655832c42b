// The patterns of git's ignore and attributes files, as they apply in one folder.
import type { Raw } from "./folders.js";
import { matches } from "./globs.js";

const ANY_FOLDERS = "**";

interface Rule {
  parts: Raw[];
  isNegated: boolean;
  onlyFolders: boolean;
  attributes: Raw;
}

function linesOf(text: Raw): Raw[] {
  const lines = text.replace(/^\xef\xbb\xbf/, "").split("\n");
  return lines.filter((line) => !line.startsWith("#")).map((line) => line.replace(/\r$/, "").split("\0")[0]!);
}

/** None, if it can match nothing. */
function rulesOf(line: Raw, attributes: Raw = ""): Rule[] {
  const pattern = line.replace(/^!/, "").replace(/\/$/, "");
  const parts = pattern.includes("/") ? [] : [ANY_FOLDERS];
  for (const part of pattern.replace(/^\//, "").split("/")) {
    if (!part) return [];
    if (!/^\*\*+$/.test(part)) parts.push(part);
    else if (parts.at(-1) !== ANY_FOLDERS) parts.push(ANY_FOLDERS);
  }
  return [{ parts, isNegated: line.startsWith("!"), onlyFolders: line.endsWith("/"), attributes }];
}

function lineOf({ parts, isNegated, onlyFolders, attributes }: Rule): Raw {
  const isBare = parts.length === 2 && parts[0] === ANY_FOLDERS && !/^[#!]/.test(parts[1]!);
  return `${isNegated ? "!" : ""}${isBare ? parts[1] : "/" + parts.join("/")}${onlyFolders ? "/" : ""}${attributes}\n`;
}

export class Ignores {
  constructor(
    readonly rules: readonly Rule[] = [],
    readonly anyCase = false,
  ) {}

  /** With the lines of an ignore file in this folder. Later ones come first. */
  plus(text: Raw): Ignores {
    const added = linesOf(text).flatMap((line) => rulesOf(line.replace(/(\\.)| +$/gs, "$1")));
    return new Ignores(this.rules.concat(added), this.anyCase);
  }

  /** Likewise for an attributes file, whose lines go on after their patterns. */
  plusAttributes(text: Raw): Ignores {
    const added = linesOf(text).flatMap((line) => {
      const [, pattern, attributes] = /^[ \t]*([^# \t][^ \t]*)([ \t].*[^ \t])[ \t]*$/s.exec(line) ?? [];
      return pattern ? rulesOf(pattern, attributes) : [];
    });
    return new Ignores(this.rules.concat(added), this.anyCase);
  }

  covers(name: Raw, isFolder: boolean): boolean {
    const last = this.rules.findLast(({ parts, onlyFolders }) => {
      const endsHere = parts.length === 1 || (parts.length === 2 && parts[0] === ANY_FOLDERS);
      return endsHere && (isFolder || !onlyFolders) && matches(parts.at(-1)!, name, this.anyCase);
    });
    return last?.isNegated === false;
  }

  /** The patterns that can still match in the folder `name`, whether or not that is covered itself. */
  inside(name: Raw): Ignores {
    // A pattern with several ** can reach one of its parts in many ways. Of equal rules, the last one counts.
    const below = new Map<Raw, Rule>();
    const add = (rule: Rule) => {
      const line = lineOf(rule);
      below.delete(line);
      below.set(line, rule);
    };
    for (const rule of this.rules) {
      if (rule.parts[0] === ANY_FOLDERS) add(rule);
      const [first, ...parts] = rule.parts.slice(rule.parts[0] === ANY_FOLDERS ? 1 : 0);
      if (parts.length > 0 && matches(first!, name, this.anyCase)) add({ ...rule, parts });
    }
    return new Ignores([...below.values()], this.anyCase);
  }

  /** A file that would say the same if it were in this folder. */
  text(): Raw {
    return this.rules.map(lineOf).join("");
  }
}
