// The tools for Vercel's AI SDK, in whole runs of a scripted model.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { generateText, isStepCount } from "ai";
import { Sandbox } from "sandpool";
import { sandboxTools } from "sandpool/ai";
import { scripted } from "./scripted-model.js";

const box = await Sandbox.create();
after(() => box.release());

async function outputs(calls, options = {}, abortSignal = undefined) {
  const tools = sandboxTools(box, options);
  const run = { model: scripted(...calls), tools, prompt: "go", stopWhen: isStepCount(20), abortSignal };
  const parts = (await generateText(run)).steps.flatMap((step) => step.content);
  return parts.filter(({ type }) => /tool-(result|error)/.test(type)).map((part) => part.output ?? part.error);
}

test("files, commands and code are of one sandbox, and code keeps its variables", async () => {
  const got = await outputs([
    ["writeFile", { path: "/tmp/it's new/n", text: "é6" }],
    ["runCommand", { command: "cat n; echo bad >&2; exit 3", cwd: "/tmp/it's new" }],
    ["runCode", { code: `n = int(open("/tmp/it's new/n").read()[1:])` }],
    ["runCode", { code: "print('hi'); n * 7" }],
  ]);
  assert.deepEqual(got, [
    { bytes: 3 },
    { exitCode: 3, stdout: "é6", stderr: "bad\n", notes: [] },
    { stdout: "", stderr: "", notes: [] },
    { stdout: "hi\n", stderr: "", notes: [], value: "42" },
  ]);
});

test("failures go to the model, and the run goes on", async () => {
  const [missing, raised, ended, invalid] = await outputs([
    ["readFile", { path: "/missing" }],
    ["runCode", { code: "1 / 0" }],
    ["runCode", { code: "import os; os._exit(1)" }],
    ["readFile", { path: "/etc/passwd", offset: -1 }],
  ]);
  assert.equal(missing.errno, "ENOENT");
  assert.match(raised.error, /ZeroDivisionError/);
  assert.match(ended.notes[0], /variables are lost/);
  assert.match(String(invalid), /offset/);
  const [slow] = await outputs([["runCommand", { command: "sleep 1000" }]], { timeoutMs: 50 });
  assert.deepEqual(slow.notes, ["It was stopped at its timeout of 50 ms."]);
});

test("long output keeps its ends, and a long file comes in pieces of whole characters", async () => {
  await box.files.write("/tmp/long", "€".repeat(50));
  const [long, first, rest] = await outputs(
    [
      ["runCommand", { command: "seq 10000" }],
      ["readFile", { path: "/tmp/long" }],
      ["readFile", { path: "/tmp/long", offset: 99 }],
    ],
    { maxCharacters: 100 },
  );
  assert.match(long.stdout, /^1\n2\n.{46}\n\[48794 characters left out\]\n.{44}10000\n$/s);
  assert.deepEqual([first, rest], [{ text: "€".repeat(33), nextOffset: 99 }, { text: "€".repeat(17) }]);
});

test("the end of an output of many megabytes is its real end, and what code displays is not lost", async () => {
  const [command, code] = await outputs(
    [
      ["runCommand", { command: "head -c 5000000 /dev/zero; echo end" }],
      ["runCode", { code: "print('x' * 5_000_000 + 'end'); display(7); 8" }],
    ],
    { maxCharacters: 100 },
  );
  for (const { stdout, notes } of [command, code]) {
    assert.match(stdout, /^.{50}\n\[4999904 characters left out\]\n.{46}end\n$/);
    assert.deepEqual(notes, []);
  }
  assert.deepEqual([code.displayed, code.value], ["7", "8"]);
});

test("aborting the run kills its command", async () => {
  const controller = new AbortController();
  const run = outputs([["runCommand", { command: "exec sleep 1001" }]], { timeoutMs: 1e6 }, controller.signal);
  const settled = run.catch(() => {});
  (await box.run("until pgrep -fx 'sleep 1001'; do :; done", { timeoutMs: 60_000 })).check();
  controller.abort();
  (await box.run("while pgrep -fx 'sleep 1001'; do :; done", { timeoutMs: 60_000 })).check();
  await settled;
});

test("wrong arguments are refused at once", () => {
  assert.throws(() => sandboxTools(Promise.resolve(box)), /give a sandbox/);
  assert.throws(() => sandboxTools(box, { timeout: 5 }), /unknown option timeout;/);
  assert.throws(() => sandboxTools(box, { maxCharacters: 0 }), /from 100 to 1000000, not 0/);
});
