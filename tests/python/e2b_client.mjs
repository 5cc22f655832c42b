// E2B's own JavaScript packages, given only environment variables.
import assert from "node:assert/strict";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { CommandExitError, Sandbox, Secret, Template, Volume } from "e2b";

assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);
await assert.rejects(Sandbox.create({ apiKey: "e2b_" + "0".repeat(40) }), /key add/);

const metadata = { job: "a&b=é %20+" };
const box = await Sandbox.create({ metadata, envs: { MODE: "é" }, timeoutMs: 600_000, allowInternetAccess: false });
assert.deepEqual((await box.getInfo()).metadata, metadata);
assert.equal((await Sandbox.list({ query: { metadata } }).nextItems())[0].sandboxId, box.sandboxId);
await box.setTimeout(900_000);
assert.ok((await box.getInfo()).endAt - Date.now() > 800_000);
await box.updateNetwork({ denyOut: ["0.0.0.0/0"], allowOut: ["127.0.0.1"] });
assert.deepEqual((await box.getInfo()).network.allowOut, ["127.0.0.1"]);

assert.equal((await box.commands.run("echo $MODE $PWD")).stdout, "é /home/user\n");
await assert.rejects(box.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
const cat = await box.commands.run("cat", { background: true, stdin: true });
assert.deepEqual((await box.commands.list()).map((one) => one.pid), [cat.pid]);
await box.commands.sendStdin(cat.pid, "fed");
await box.commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "fed");

let shown = "";
const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (data) => { shown += Buffer.from(data); } });
await box.pty.resize(terminal.pid, { cols: 100, rows: 30 });
await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /30 100/);

assert.equal(await box.files.makeDir("notes"), true);
const change = Promise.withResolvers();
const watch = await box.files.watchDir("notes", change.resolve);
await box.files.write([{ path: 'notes/é "1"', data: "€" }, { path: "notes/empty", data: "" }]);
assert.deepEqual([(await change.promise).name, (await change.promise).type], ['é "1"', "create"]);
await watch.stop();
assert.deepEqual([await box.files.read('notes/é "1"'), await box.files.read("notes/empty")], ["€", ""]);
await box.files.rename("notes/empty", "notes/moved");
assert.deepEqual((await box.files.list("notes")).map((one) => [one.name, one.size]), [["moved", 0], ['é "1"', 3]]);
assert.equal(await box.files.exists("none"), false);
assert.equal(await (await fetch(await box.downloadUrl('notes/é "1"'))).text(), "€");

await box.files.write("tagged", "x", { metadata: { kind: "a" } });
assert.deepEqual((await box.files.getInfo("tagged")).metadata, { kind: "a" });
assert.ok((await box.getMetrics())[0].memUsed > 0);
assert.match(box.getHost(80), /^80-sb-\w+\.localhost:\d+$/);
const secret = await Secret.create("js-key", "its value");
const rules = { "a.test": [{ transform: { headers: { "X-Key": Secret.fill(secret.name) } } }] };
await box.updateNetwork({ rules });
assert.deepEqual((await box.getInfo()).network.rules, rules);
assert.equal(await Secret.destroy(secret.secretId), true);
const volume = await Volume.create("js");
assert.deepEqual(await volume.list("/").catch((error) => error.message), []);
assert.equal(await Volume.destroy(volume.volumeId), true);

const recipe = Template({ fileContextPath: process.env.FILES }).fromBaseImage().copy("note", "./").runCmd("cat note >copy");
await Template.build(recipe, "js:v1", { memoryMB: 512, cpuCount: 1 });
await Template.assignTags("js:v1", "default");
assert.equal(await Template.exists("js"), true);
const coder = await Interpreter.create("js");
const context = await coder.createCodeContext({ cwd: "/home/user" });
const ran = await coder.runCode("print('é'); {'said': open('copy').read()}", { context });
assert.deepEqual([ran.logs.stdout.join(""), ran.results[0].json, ran.executionCount], ["é\n", { said: "noted" }, 1]);
assert.equal((await coder.runCode("exit 3", { language: "bash" })).error.name, "CommandFailed");
await coder.removeCodeContext(context);
await coder.kill();

assert.equal(await box.pause(), true);
assert.equal(await box.isRunning(), false);
assert.equal(await (await Sandbox.connect(box.sandboxId)).isRunning(), true);
const { snapshotId } = await box.createSnapshot();
const clone = await Sandbox.create(snapshotId);
assert.equal(await clone.files.exists("notes/moved"), true);
assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);

await Promise.all([box.kill(), clone.kill()]);
await assert.rejects(box.commands.run("true"), /was released/);
console.log("passed");
