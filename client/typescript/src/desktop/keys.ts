// X11's numbers for characters and named keys.

const SHIFT = 0xffe1;
const NAMED = new Map<string, number>([
  ...Object.entries({
    backspace: 0xff08,
    tab: 0xff09,
    "enter return": 0xff0d,
    "escape esc": 0xff1b,
    home: 0xff50,
    "left arrowleft": 0xff51,
    "up arrowup": 0xff52,
    "right arrowright": 0xff53,
    "down arrowdown": 0xff54,
    pageup: 0xff55,
    pagedown: 0xff56,
    end: 0xff57,
    insert: 0xff63,
    menu: 0xff67,
    "delete del": 0xffff,
    space: 0x20,
    plus: 0x2b,
    minus: 0x2d,
    shift: SHIFT,
    "ctrl control": 0xffe3,
    alt: 0xffe9,
    "super meta cmd win": 0xffeb,
  }).flatMap(([names, keysym]) => names.split(" ").map((name) => [name, keysym] as const)),
  ...Array.from({ length: 12 }, (_, at) => [`f${at + 1}`, 0xffbe + at] as const),
]);

const isOneCharacter = (text: string) => [...text].length === 1;

export function keysymOf(character: string): number {
  if (character === "\n" || character === "\t") return NAMED.get(character === "\n" ? "enter" : "tab")!;
  if (/[\p{Cc}\p{Cs}]/u.test(character)) {
    throw new RangeError(
      `${JSON.stringify(character)} cannot be typed; press it as a key, such as "ctrl+c" or "Escape"`,
    );
  }
  const point = character.codePointAt(0)!;
  return point < 0x100 ? point : 0x1000000 + point;
}

/** Such as "ctrl+shift+t". With other keys, a letter's case follows Shift alone. */
export function chordOf(keys: string): number[] {
  const chord: number[] = [];
  for (const written of keys.replace(/(^|\+)\+$/, "$1plus").split("+")) {
    const name = written.trim() || written;
    const cased = chord.includes(SHIFT) ? name.toUpperCase() : name.toLowerCase();
    const keysym = isOneCharacter(name)
      ? keysymOf(chord.length > 0 && isOneCharacter(cased) ? cased : name)
      : NAMED.get(name.toLowerCase().replaceAll("_", ""));
    if (keysym === undefined) {
      const known = [...NAMED.keys()].join(", ");
      throw new RangeError(`there is no key ${JSON.stringify(name)}; give a character, or one of: ${known}`);
    }
    chord.push(keysym);
  }
  return chord;
}
