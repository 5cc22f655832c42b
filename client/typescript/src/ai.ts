// Tools for Vercel's AI SDK, with which a model works in one sandbox.
import { type Tool, tool } from "ai";
import { z } from "zod";
import type { CodeResult, Result } from "./results.js";
import type { Sandbox } from "./sandbox.js";
import type { Stream } from "./streams.js";

export type ToolOptions = {
  /** The longest that a command or code may run: 2 minutes by default. */
  timeoutMs?: number;
  /** How many characters of each text the model gets: 20,000 by default, and at most a million. */
  maxCharacters?: number;
};

/** `notes` has what the output does not show, such as a timeout. */
export type Printed = { stdout: string; stderr: string; notes: string[] };

export type SandboxTools = {
  runCommand: Tool<{ command: string; cwd?: string }, Printed & { exitCode: number }>;
  runCode: Tool<
    { code: string; language?: "python" | "javascript" },
    Printed & { displayed?: string; value?: string; error?: string }
  >;
  readFile: Tool<{ path: string; offset?: number }, { text: string; nextOffset?: number }>;
  writeFile: Tool<{ path: string; text: string }, { bytes: number }>;
};

function checked(name: string, value: number, least: number, most: number): void {
  if (!Number.isInteger(value) || value < least || value > most) {
    throw new RangeError(`${name} is a whole number from ${least} to ${most}, not ${value}`);
  }
}

/** It keeps both ends of a text of any length, since a command's errors tend to come last. */
class Ends {
  readonly #most: number;
  #first = "";
  #last = "";
  #length = 0;

  constructor(most: number) {
    this.#most = most;
  }

  add(text: string): this {
    this.#first += text.slice(0, this.#most - this.#first.length);
    this.#last += text;
    if (this.#last.length > 2 * this.#most) this.#last = this.#last.slice(-this.#most);
    this.#length += text.length;
    return this;
  }

  get text(): string {
    if (this.#length <= this.#most) return this.#first;
    const half = Math.floor(this.#most / 2);
    const gap = `\n[${this.#length - 2 * half} characters left out]\n`;
    return (this.#first.slice(0, half) + gap + this.#last.slice(-half)).toWellFormed();
  }
}

/** The sandbox stays yours to release. An error in a tool goes to the model, as the AI SDK has it. */
export function sandboxTools(sandbox: Sandbox, options: ToolOptions = {}): SandboxTools {
  const { timeoutMs = 120_000, maxCharacters = 20_000, ...unknown } = options;
  if (typeof sandbox?.run !== "function") throw new TypeError("give a sandbox, as from `await Sandbox.create()`");
  for (const name in unknown) throw new TypeError(`unknown option ${name}; there are timeoutMs and maxCharacters`);
  checked("timeoutMs", timeoutMs, 1, 365 * 86_400_000);
  checked("maxCharacters", maxCharacters, 100, 1_000_000);

  const shortened = (text: string) => new Ends(maxCharacters).add(text).text;

  async function followed<T extends Result | CodeResult>(stream: Stream<T>, note: (result: T) => string | false) {
    const [stdout, stderr] = [new Ends(maxCharacters), new Ends(maxCharacters)];
    for await (const chunk of stream) (chunk.stream === "stderr" ? stderr : stdout).add(chunk.text);
    const result = await stream.result();
    const notes = [
      result.timedOut && `It was stopped at its timeout of ${timeoutMs} ms.`,
      result.truncated && "Some of its output was dropped.",
      result.networkRefused.length > 0 && `The sandbox is not allowed to reach ${result.networkRefused.join(", ")}.`,
      note(result),
    ].filter((one) => one !== false);
    return { result, printed: { stdout: stdout.text, stderr: stderr.text, notes } };
  }

  return {
    runCommand: tool({
      description: "Runs a shell command in a Linux sandbox. Files stay between calls, but shell variables do not.",
      inputSchema: z.object({ command: z.string(), cwd: z.string().optional().describe("The folder to start in.") }),
      async execute({ command, cwd }, { abortSignal: signal }) {
        const { result, printed } = await followed(
          sandbox.stream(command, { cwd, timeoutMs, signal }),
          ({ oomKilled }) => oomKilled && "It ran out of memory.",
        );
        return { exitCode: result.exitCode, ...printed };
      },
    }),
    runCode: tool({
      description: "Runs code as a notebook's cell, and gives its last expression. Variables stay between calls.",
      inputSchema: z.object({
        code: z.string(),
        language: z.enum(["python", "javascript"]).optional().describe("Python by default."),
      }),
      async execute({ code, language }, { abortSignal: signal }) {
        const { result, printed } = await followed(
          sandbox.streamCode(code, { language, timeoutMs, signal }),
          ({ stateLost }) => stateLost && "The interpreter has ended, and its variables are lost.",
        );
        const { value, exception } = result;
        const displayed = result.results.filter((one) => !one.isValue).map((one) => one.text);
        return {
          ...printed,
          ...(displayed.length > 0 && { displayed: shortened(displayed.join("\n")) }),
          ...(value !== undefined && { value: shortened(value) }),
          ...(exception && { error: shortened(exception.traceback || `${exception.name}: ${exception.message}`) }),
        };
      },
    }),
    readFile: tool({
      description: "Reads a text file in the sandbox. If there is more, call again with nextOffset as the offset.",
      inputSchema: z.object({ path: z.string(), offset: z.int().min(0).optional().describe("In bytes.") }),
      async execute({ path, offset = 0 }, { abortSignal: signal }) {
        const data = await sandbox.files.read(path, { offset, length: maxCharacters + 1, signal });
        if (data.length <= maxCharacters) return { text: data.toString() };
        let end = maxCharacters;
        while (end > maxCharacters - 3 && (data[end]! & 0xc0) === 0x80) end--; // not within a character
        return { text: data.toString("utf8", 0, end), nextOffset: offset + end };
      },
    }),
    writeFile: tool({
      description: "Writes a text file in the sandbox, in place of any that is there. It makes missing folders.",
      inputSchema: z.object({ path: z.string(), text: z.string() }),
      async execute({ path, text }, { abortSignal: signal }) {
        return { bytes: await sandbox.files.write(path, text, { signal }) };
      },
    }),
  };
}
