// As much of the remote framebuffer protocol (RFC 6143) as screenshots and input need. The server is not trusted.
import { promisify } from "node:util";
import { crc32, deflate } from "node:zlib";
import { InternalError } from "../errors.js";
import type { Tunnel } from "../ports.js";
import { ByteQueue } from "../wire.js";

const MOST_PIXELS = 4096 * 4096;
const LONGEST_TEXT = 1 << 20;
const MOST_MESSAGES = 10_000;
const [UPDATE, BELL, CLIPBOARD] = [0, 2, 3];

const short = (number: number) => [(number >> 8) & 0xff, number & 0xff];
const long = (number: number) => [...short(number >>> 16), ...short(number)];

// The server has no choices to make, so the whole greeting goes at once: no password, a shared screen, pixels of red,
// green, blue and a spare byte, and no compression, which would cost an emulated guest more than it saves.
const VERSION = "RFB 003.008\n";
const PIXEL_FORMAT = [...long(0), 32, 24, 0, 1, ...short(255), ...short(255), ...short(255), 0, 8, 16, 0, 0, 0];
const GREETING = Buffer.from([...Buffer.from(VERSION), 1, 1, ...PIXEL_FORMAT, 2, 0, ...short(1), ...long(0)]);

export const keyEvent = (keysym: number, isDown: boolean): number[] => [4, Number(isDown), 0, 0, ...long(keysym)];
export const pointerEvent = (x: number, y: number, buttons: number): number[] => [5, buttons, ...short(x), ...short(y)];

export async function pngOf(width: number, height: number, pixels: Buffer): Promise<Buffer> {
  const chunk = (kind: string, data: Buffer) => {
    const body = Buffer.concat([Buffer.from(kind), data]);
    return Buffer.concat([Buffer.from(long(data.length)), body, Buffer.from(long(crc32(body)))]);
  };
  // Each row starts with a zero, for no filter.
  const rows = Buffer.alloc(height * (3 * width + 1));
  for (let from = 0, to = 0; from < pixels.length; from++) {
    if (from % (4 * width) === 0) to++;
    if (from % 4 !== 3) rows[to++] = pixels[from]!;
  }
  return Buffer.concat([
    Buffer.from("\x89PNG\r\n\x1a\n", "latin1"),
    chunk("IHDR", Buffer.from([...long(width), ...long(height), 8, 2, 0, 0, 0])),
    chunk("IDAT", await promisify(deflate)(rows, { level: 4 })),
    chunk("IEND", Buffer.of()),
  ]);
}

function insist(holds: boolean, what: string): asserts holds {
  if (!holds)
    throw new InternalError(`the desktop's VNC server ${what}; restore a checkpoint, or acquire another sandbox`);
}

export class Screen {
  width = 0;
  height = 0;
  readonly #pieces: AsyncIterator<Buffer>;
  readonly #received = new ByteQueue();

  constructor(readonly tunnel: Tunnel) {
    this.#pieces = tunnel[Symbol.asyncIterator]() as AsyncIterator<Buffer>;
  }

  async #read(size: number): Promise<Buffer> {
    while (this.#received.size < size) {
      const next = await this.#pieces.next();
      insist(!next.done, "closed the connection");
      this.#received.add(next.value);
    }
    return this.#received.take(size);
  }

  async #skipText(size: number): Promise<void> {
    insist(size <= LONGEST_TEXT, "sent too long a text");
    await this.#read(size);
  }

  async greet(): Promise<void> {
    this.tunnel.write(GREETING);
    insist((await this.#read(12)).toString() === VERSION, "does not speak RFB 3.8");
    insist((await this.#read((await this.#read(1)).readUInt8())).includes(1), "wants a password");
    const facts = await this.#read(28);
    insist(facts.readUInt32BE() === 0, "refused the connection");
    [this.width, this.height] = [facts.readUInt16BE(4), facts.readUInt16BE(6)];
    const pixels = this.width * this.height;
    insist(pixels > 0 && pixels <= MOST_PIXELS, "has a screen that is empty or too large");
    await this.#skipText(facts.readUInt32BE(24));
  }

  /** The top left of the screen, once the server has taken those events. */
  async capture(width: number, height: number, events: number[] = []): Promise<Buffer> {
    this.tunnel.write(Buffer.from([...events, 3, 0, ...long(0), ...short(width), ...short(height)]));
    for (let count = 0; ; count++) {
      const [kind] = await this.#read(1);
      if (kind === UPDATE) return this.#update(width, height);
      insist(count < MOST_MESSAGES && (kind === BELL || kind === CLIPBOARD), "sent no picture");
      if (kind === CLIPBOARD) await this.#skipText((await this.#read(7)).readUInt32BE(3));
    }
  }

  async #update(width: number, height: number): Promise<Buffer> {
    const pixels = Buffer.alloc(4 * width * height);
    let room = 2 * this.width * this.height;
    for (let left = (await this.#read(3)).readUInt16BE(1); left > 0; left--) {
      const header = await this.#read(12);
      const [x = 0, y = 0, across = 0, down = 0] = [0, 2, 4, 6].map((at) => header.readUInt16BE(at));
      room -= Math.max(across, 1) * down;
      insist(header.readInt32BE(8) === 0 && room >= 0, "sent a picture that makes no sense");
      const data = await this.#read(4 * across * down);
      const kept = 4 * Math.max(Math.min(across, width - x), 0);
      for (let row = 0; row < Math.min(down, height - y); row++) {
        data.copy(pixels, 4 * ((y + row) * width + x), 4 * row * across, 4 * row * across + kept);
      }
    }
    return pixels;
  }
}
