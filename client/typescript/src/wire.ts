// Frames, and how the protocol's names and values differ from JavaScript's.
import { isUtf8 } from "node:buffer";
import { Packr } from "msgpackr";
import { type ErrorFields, TooLargeError } from "./errors.js";

export type Fields = Record<string, unknown>;

export interface Frame {
  id: number | null;
  event?: string;
  data?: Buffer | string;
  result?: Fields;
  error?: ErrorFields;
}

const LARGEST_FRAME = 16 << 20;
const packr = new Packr({ useRecords: false, mapsAsObjects: true, int64AsType: "number", variableMapSize: true });

/** A name that is not UTF-8 has U+DC80 to U+DCFF for its bytes above 127, so that it can be given back. */
export function nameFrom(bytes: Buffer): string {
  if (isUtf8(bytes)) return bytes.toString();
  return Array.from(bytes, (byte) => String.fromCharCode(byte < 0x80 ? byte : 0xdc00 + byte)).join("");
}

export function bytesOf(name: string): Buffer {
  if (name.isWellFormed()) return Buffer.from(name);
  const isEscaped = (letter: string) => letter >= "\udc80" && letter <= "\udcff";
  return Buffer.concat(Array.from(name, (one) => (isEscaped(one) ? Buffer.of(one.charCodeAt(0)) : Buffer.from(one))));
}

function packable(value: unknown): unknown {
  if (typeof value === "string") return value.isWellFormed() ? value : bytesOf(value);
  // The library would send a large number as a float.
  if (typeof value === "number") return Number.isSafeInteger(value) && value > 0xffffffff ? BigInt(value) : value;
  if (typeof value !== "object" || value === null || value instanceof Uint8Array) return value;
  if (Array.isArray(value)) return value.map(packable);
  const entries = value instanceof Map ? [...(value as Map<unknown, unknown>)] : Object.entries(value);
  return new Map(entries.filter(([, one]) => one !== undefined).map(([key, one]) => [key, packable(one)]));
}

export function framed(request: Fields): Buffer {
  const body = packr.pack(packable(request));
  if (body.length > LARGEST_FRAME) {
    throw new TooLargeError(`this request takes ${body.length} bytes, and a frame has 16 MiB; send less at once`);
  }
  const frame = Buffer.allocUnsafe(4 + body.length);
  body.copy(frame, frame.writeUInt32BE(body.length));
  return frame;
}

export const unpack = (bytes: Buffer): Fields => packr.unpack(bytes) as Fields;

/** Bytes that have arrived in pieces, and are taken in others. */
export class ByteQueue {
  #pieces: Buffer[] = [];
  size = 0;

  add(piece: Buffer): void {
    this.#pieces.push(piece);
    this.size += piece.length;
  }

  /** It must have that many. */
  take(size: number): Buffer {
    if ((this.#pieces[0]?.length ?? -1) < size) this.#pieces = [Buffer.concat(this.#pieces)];
    const first = this.#pieces.shift()!;
    if (first.length > size) this.#pieces.unshift(first.subarray(size));
    this.size -= size;
    return first.subarray(0, size);
  }
}

export class FrameReader {
  #bytes = new ByteQueue();
  #wanted: number | undefined;

  /** Throws if they are not sandpool's. */
  *add(piece: Buffer): Generator<Frame> {
    this.#bytes.add(piece);
    while (this.#bytes.size >= (this.#wanted ?? 4)) {
      if (this.#wanted === undefined) {
        this.#wanted = this.#bytes.take(4).readUInt32BE();
        if (this.#wanted > LARGEST_FRAME) throw new RangeError("a frame is too long");
      } else {
        const body = this.#bytes.take(this.#wanted);
        this.#wanted = undefined;
        yield unpack(body) as unknown as Frame;
      }
    }
  }
}

/** Options under the protocol's names. The daemon refuses unknown ones by name. */
export function fieldsOf(options: object): Fields {
  const fields: Fields = {};
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined || name === "signal") continue;
    if (name === "0") throw new TypeError("options are one object, such as { cwd: '/tmp' }, and not text or a list");
    if (["timeout", "ttl", "wait"].includes(name)) throw new TypeError(`unknown option \`${name}\`; use \`${name}Ms\``);
    const isDuration = name.endsWith("Ms") && typeof value === "number";
    fields[name.replace(/[A-Z]/g, (letter) => "_" + letter.toLowerCase())] = isDuration ? Math.ceil(value) : value;
  }
  return fields;
}

const WITH_USERS_KEYS = new Set(["labels", "missing_layers", "env", "attributes", "set", "only_if"]);
const WITH_BYTES = new Set(["png", "jpeg", "pdf", "stdout", "stderr"]);

/** A result under JavaScript's names. Fields that are nil are left out. */
export function recordOf<T>(result: unknown): T {
  if (Buffer.isBuffer(result)) return nameFrom(result) as T;
  if (typeof result !== "object" || result === null) return result as T;
  if (Array.isArray(result)) return result.map(recordOf) as T;
  const record: Fields = {};
  for (const [key, value] of Object.entries(result)) {
    if (value === null) continue;
    const name = key.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
    record[name] = WITH_USERS_KEYS.has(key) || WITH_BYTES.has(key) ? value : recordOf(value);
  }
  return record as T;
}
