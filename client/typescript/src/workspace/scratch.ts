// A temporary folder, which is made when it is first needed.
import { mkdirSync, mkdtempSync, writeFileSync } from "node:fs";
import { rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, dirname, resolve } from "node:path";
import { bufferOf, type Raw } from "./folders.js";

export class Scratch implements AsyncDisposable {
  #path: string | undefined;

  get path(): string {
    return (this.#path ??= mkdtempSync(resolve(tmpdir(), "sandpool-")));
  }

  /** Undefined until it is made. */
  get name(): Raw | undefined {
    return this.#path && basename(this.#path);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#path) await rm(this.#path, { recursive: true, force: true });
  }
}

export function makeFolders(path: Raw): void {
  mkdirSync(bufferOf(path), { recursive: true });
}

export function writeFile(path: Raw, data: Raw): void {
  makeFolders(dirname(path));
  writeFileSync(bufferOf(path), data, "latin1");
}
