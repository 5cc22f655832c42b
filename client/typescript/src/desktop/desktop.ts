// The screen, mouse and keyboard of a sandbox that runs a VNC server on its port 5900.
import { setTimeout as sleep } from "node:timers/promises";
import { NotFoundError, TimeoutError, UnsupportedError } from "../errors.js";
import type { Sandbox } from "../sandbox.js";
import { chordOf, keysymOf } from "./keys.js";
import { keyEvent, pngOf, pointerEvent, Screen } from "./screen.js";

export type Button = "left" | "middle" | "right";
type PointerStep = [x: number, y: number, buttons: number];

const VNC_PORT = 5900;
const LONGEST_TEXT = 10_000;
const BUTTONS = { left: 1, middle: 2, right: 4 };
const WHEEL = { up: 8, down: 16, left: 32, right: 64 };
const MOST_NOTCHES = 100;
const LONGEST_ACTION_MS = 60_000;
/** The server gives each character that the keyboard lacks one of its few unused keys, and never takes that back. */
const SPARE_KEYS = 8;
const TIME_TO_READ_KEYS_MS = 1000;

const isForeign = (keysym: number) => keysym > 0x7f && keysym >> 8 !== 0xff;

function* batchesOf(keysyms: number[]): Generator<number[]> {
  const foreign = new Set<number>();
  let start = 0;
  for (const [at, keysym] of keysyms.entries()) {
    if (!isForeign(keysym) || foreign.has(keysym)) continue;
    if (foreign.size === SPARE_KEYS) {
      yield keysyms.slice(start, (start = at));
      foreign.clear();
    }
    foreign.add(keysym);
  }
  yield keysyms.slice(start);
}

/** Positions are pixels from the top left. An action resolves once the X server has it; programs react later. */
export class Desktop {
  readonly #box: Sandbox;

  /** @internal */
  constructor(box: Sandbox) {
    this.#box = box;
  }

  /** Each action has a connection of its own, as a restore would cut one that was kept. */
  async #onScreen<T>(action: (screen: Screen) => T | Promise<T>): Promise<T> {
    const signal = AbortSignal.timeout(LONGEST_ACTION_MS);
    const screen = new Screen(this.#box.connect(VNC_PORT, { signal }));
    screen.tunnel.on("error", () => undefined); // the next read throws it
    try {
      await screen.greet();
      return await action(screen);
    } catch (error) {
      if (signal.aborted) throw new TimeoutError("the desktop has not answered in a minute; try again");
      if (!(error instanceof NotFoundError && error.errno === "ECONNREFUSED")) throw error;
      throw new UnsupportedError("this sandbox has no desktop; acquire one from the `desktop` template");
    } finally {
      screen.tunnel.destroy();
    }
  }

  async #point(steps: PointerStep[]): Promise<void> {
    await this.#onScreen((screen) => {
      const { width, height } = screen;
      const outside = steps.find(([x, y]) => !(x >= 0 && x < width && y >= 0 && y < height));
      if (outside) throw new RangeError(`(${outside[0]}, ${outside[1]}) is off the screen of ${width} by ${height}`);
      const events = steps.flatMap((step) => pointerEvent(...step));
      return screen.capture(1, 1, events);
    });
  }

  #pressAt(x: number, y: number, buttons: number[]): Promise<void> {
    return this.#point([0, ...buttons.flatMap((button) => [button, 0])].map((held) => [x, y, held]));
  }

  async #press(events: number[]): Promise<void> {
    await this.#onScreen((screen) => screen.capture(1, 1, events));
  }

  size(): Promise<{ width: number; height: number }> {
    return this.#onScreen(({ width, height }) => ({ width, height }));
  }

  /** The whole screen, as a PNG file's bytes. */
  screenshot(): Promise<Buffer> {
    return this.#onScreen(async (screen) => {
      return pngOf(screen.width, screen.height, await screen.capture(screen.width, screen.height));
    });
  }

  move(x: number, y: number): Promise<void> {
    return this.#pressAt(x, y, []);
  }

  async click(x: number, y: number, { button = "left", count = 1 }: { button?: Button; count?: number } = {}) {
    if (!Object.hasOwn(BUTTONS, button) || ![1, 2, 3].includes(count)) {
      throw new RangeError('a click has the button "left", "middle" or "right", and a count of 1 to 3');
    }
    await this.#pressAt(x, y, Array<number>(count).fill(BUTTONS[button]));
  }

  drag(x: number, y: number, toX: number, toY: number): Promise<void> {
    const held = BUTTONS.left;
    const halfway: PointerStep = [(x + toX) >> 1, (y + toY) >> 1, held];
    return this.#point([[x, y, 0], [x, y, held], halfway, [toX, toY, held], [toX, toY, 0]]);
  }

  /** Turns the wheel over that point by so many notches. Negative ones go up and left. */
  async scroll(x: number, y: number, { down = 0, right = 0 }: { down?: number; right?: number }): Promise<void> {
    if (![down, right].every((count) => Number.isInteger(count) && Math.abs(count) <= MOST_NOTCHES)) {
      throw new RangeError(`a scroll has at most ${MOST_NOTCHES} whole notches each way`);
    }
    const notches = (count: number, forth: number, back: number) => {
      return Array<number>(Math.abs(count)).fill(count > 0 ? forth : back);
    };
    await this.#pressAt(x, y, [...notches(down, WHEEL.down, WHEEL.up), ...notches(right, WHEEL.right, WHEEL.left)]);
  }

  /** Presses one key, or several together: "Enter", "ctrl+l", "ctrl+shift+t". */
  async key(keys: string): Promise<void> {
    const chord = chordOf(keys);
    const down = chord.flatMap((key) => keyEvent(key, true));
    await this.#press([...down, ...chord.toReversed().flatMap((key) => keyEvent(key, false))]);
  }

  /** Types up to 10,000 characters of any script. A newline is Enter. */
  async type(text: string): Promise<void> {
    const keysyms = Array.from(text.replaceAll("\r\n", "\n"), keysymOf);
    if (keysyms.length > LONGEST_TEXT) {
      throw new RangeError(`at most ${LONGEST_TEXT} characters can be typed at once; write a file instead`);
    }
    for (const batch of batchesOf(keysyms)) {
      // As late as can be, since a slow program reads its keys by the layout of now.
      if (batch.some(isForeign)) {
        await sleep(TIME_TO_READ_KEYS_MS);
        (await this.#box.run(["setxkbmap", "-display", ":0", "us"], { timeoutMs: LONGEST_ACTION_MS })).check();
      }
      await this.#press(batch.flatMap((key) => [...keyEvent(key, true), ...keyEvent(key, false)]));
    }
  }
}
