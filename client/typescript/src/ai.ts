// Tools for Vercel's AI SDK, with which a model works in one sandbox.
import { type Tool, tool } from "ai";
import { z } from "zod";
import type { CodeResult, Result } from "./results.js";
import type { Sandbox } from "./sandbox.js";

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
  runCode: Tool<{ code: string; language?: "python" | "javascript" }, Printed & { value?: string; error?: string }>;
  readFile: Tool<{ path: string; offset?: number }, { text: string; nextOffset?: number }>;
  writeFile: Tool<{ path: string; text: string }, { bytes: number }>;
};

function checked(name: string, value: number, least: number, most: number): void {
  if (!Number.isInteger(value) || value < least || value > most) {
    throw new RangeError(`${name} is a whole number from ${least} to ${most}, not ${value}`);
  }
}

/** It keeps both ends, since a command's errors tend to come last. */
function shortened(text: string, most: number): string {
  if (text.length <= most) return text;
  const half = Math.floor(most / 2);
  return `${text.slice(0, half)}\n[${text.length - 2 * half} characters left out]\n${text.slice(-half)}`.toWellFormed();
}

/** The sandbox stays yours to release. An error in a tool goes to the model, as the AI SDK has it. */
export function sandboxTools(sandbox: Sandbox, options: ToolOptions = {}): SandboxTools {
  const { timeoutMs = 120_000, maxCharacters = 20_000, ...unknown } = options;
  if (typeof sandbox?.run !== "function") throw new TypeError("give a sandbox, as from `await Sandbox.create()`");
  for (const name in unknown) throw new TypeError(`unknown option ${name}; there are timeoutMs and maxCharacters`);
  checked("timeoutMs", timeoutMs, 1, 365 * 86_400_000);
  checked("maxCharacters", maxCharacters, 100, 1_000_000);

  const printed = (result: Result | CodeResult, ...more: (string | false)[]): Printed => ({
    stdout: shortened(result.stdout, maxCharacters),
    stderr: shortened(result.stderr, maxCharacters),
    notes: [
      result.timedOut && `It was stopped at its timeout of ${timeoutMs} ms.`,
      result.truncated && "The end of its output was dropped.",
      result.networkRefused.length > 0 && `The sandbox is not allowed to reach ${result.networkRefused.join(", ")}.`,
      ...more,
    ].filter((note) => note !== false),
  });

  return {
    runCommand: tool({
      description: "Runs a shell command in a Linux sandbox. Files stay between calls, but shell variables do not.",
      inputSchema: z.object({ command: z.string(), cwd: z.string().optional().describe("The folder to start in.") }),
      async execute({ command, cwd }, { abortSignal: signal }) {
        const result = await sandbox.run(command, { cwd, timeoutMs, signal });
        return { exitCode: result.exitCode, ...printed(result, result.oomKilled && "It ran out of memory.") };
      },
    }),
    runCode: tool({
      description: "Runs code as a notebook's cell, and gives its last expression. Variables stay between calls.",
      inputSchema: z.object({
        code: z.string(),
        language: z.enum(["python", "javascript"]).optional().describe("Python by default."),
      }),
      async execute({ code, language }, { abortSignal: signal }) {
        const result = await sandbox.runCode(code, { language, timeoutMs, signal });
        const { value, exception } = result;
        return {
          ...printed(result, result.stateLost && "The interpreter has ended, and its variables are lost."),
          ...(value !== undefined && { value: shortened(value, maxCharacters) }),
          ...(exception && {
            error: shortened(exception.traceback || `${exception.name}: ${exception.message}`, maxCharacters),
          }),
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
