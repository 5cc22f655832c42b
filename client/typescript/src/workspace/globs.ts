// Matches one name against a pattern, as git and Docker do. It never goes back further than the last star.

const TOKEN = /\*+|\\.|\[(?:[!^]|(?![!^]))(?:\]|(?!\]))(?:\[:\w*:\]|\\.|[^\]\\])*\]|./gsu;
const IN_BRACKETS = /\[:(\w*):\]|\\?(.)(?:-\\?(.))?/gsu;
const CLASSES: Record<string, RegExp> = {
  alnum: /[a-zA-Z0-9]/,
  alpha: /[a-zA-Z]/,
  blank: /[ \t]/,
  cntrl: /[^ -~\x80-\uffff]/,
  digit: /[0-9]/,
  graph: /[!-~]/,
  lower: /[a-z]/,
  print: /[ -~]/,
  punct: /[!-/:-@[-`{-~]/,
  space: /[ \t-\r]/,
  upper: /[A-Z]/,
  xdigit: /[0-9a-fA-F]/,
};
const MOST_REMEMBERED = 16384;

/** Undefined for a star. */
type Test = ((spellings: string[]) => boolean) | undefined;

function testOf(token: string): Test {
  if (token.startsWith("*")) return undefined;
  if (token === "?") return () => true;
  if (token === "[" || token === "\\") return () => false; // it is never closed
  if (!token.startsWith("[")) return (spellings) => spellings.includes(token.replace(/^\\/, ""));
  const isNegated = token[1] === "!" || token[1] === "^";
  const members = [...token.slice(isNegated ? 2 : 1, -1).matchAll(IN_BRACKETS)];
  const has = (letter: string) =>
    members.some(([, name = "", first, last]) =>
      first === undefined
        ? Object.hasOwn(CLASSES, name) && CLASSES[name]?.test(letter)
        : letter === first || (last !== undefined && letter >= first && letter <= last),
    );
  return (spellings) => spellings.some(has) !== isNegated;
}

const compiled = new Map<string, Test[]>();

function compile(pattern: string): Test[] {
  if (compiled.size === MOST_REMEMBERED) compiled.clear();
  const tests = (pattern.match(TOKEN) ?? []).map(testOf);
  compiled.set(pattern, tests);
  return tests;
}

let last = { name: "", anyCase: false, letters: [] as string[][] };

/** One name meets many patterns in a row. */
function lettersOf(name: string, anyCase: boolean): string[][] {
  if (name !== last.name || anyCase !== last.anyCase) {
    const spell = (one: string) => (anyCase && one < "\x80" ? [one.toLowerCase(), one.toUpperCase()] : [one]);
    last = { name, anyCase, letters: Array.from(name, spell) };
  }
  return last.letters;
}

export function matches(pattern: string, name: string, anyCase: boolean): boolean {
  const tests = compiled.get(pattern) ?? compile(pattern);
  const letters = lettersOf(name, anyCase);
  let [at, afterStar, starTook] = [0, -1, 0];
  for (let used = 0; used < letters.length;) {
    if (at < tests.length && !tests[at]) [afterStar, starTook] = [++at, used];
    else if (tests[at]?.(letters[used]!)) [at, used] = [at + 1, used + 1];
    else if (afterStar >= 0) [at, used] = [afterStar, ++starTook];
    else return false;
  }
  return tests.slice(at).every((test) => !test);
}
