// E2B's own JavaScript package, given only environment variables.
import assert from "node:assert/strict";
import { CommandExitError, Sandbox } from "e2b";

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
