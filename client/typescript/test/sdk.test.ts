// The SDK on real sandboxes. tests/python/test_typescript.py runs these files, with a daemon in SANDPOOL_SOCKET.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { getEventListeners } from "node:events";
import * as fs from "node:fs";
import { createConnection, createServer } from "node:net";
import { PassThrough } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { pack, unpack } from "msgpackr";
import * as sandpool from "sandpool";

const { Client, Sandbox } = sandpool;
const client = new Client();
const box = await Sandbox.create({ client, env: { MODE: "fast" } });
after(() => box.release());

const output = async (command, where = box) => (await where.run(command)).check().stdout;
const modeOf = (path) => fs.statSync(path).mode & 0o777;
async function eventually(condition) {
  for (const deadline = performance.now() + 90_000; !(await condition()); await sleep(20)) {
    assert.ok(performance.now() < deadline, "it did not come about");
  }
}
function put(files) {
  for (const [path, data] of Object.entries(files)) {
    fs.mkdirSync(path.replace(/[^/]*$/, ""), { recursive: true });
    fs.writeFileSync(path, data);
  }
}
/** Gives a client of a stand-in, for what a real daemon does only by chance or at great cost. Its results are short. */
function scriptedDaemon(socket, resultFor) {
  const serve = async (peer) => {
    let bytes = Buffer.of();
    for await (const piece of peer) {
      bytes = Buffer.concat([bytes, piece]);
      for (
        let end;
        bytes.length >= 4 && bytes.length >= (end = 4 + bytes.readUInt32BE());
        bytes = bytes.subarray(end)
      ) {
        const request = unpack(bytes.subarray(4, end));
        const body = pack({ id: request.id, result: resultFor(request) });
        peer.write(Buffer.concat([Buffer.of(0, 0, 0, body.length), body]));
      }
    }
  };
  createServer((peer) => serve(peer).catch(() => undefined))
    .listen(socket)
    .unref();
  return new Client({ socket });
}

test("a sandbox ends with its block, and is found by its name", async () => {
  const labels = { snake_case: "é", ["__proto__x"]: "y" };
  {
    await using own = await Sandbox.create({ name: "one", labels, ttlMs: 600_000.5, disk: 8 * 2 ** 30 });
    await own.setLabels({ more: "1" }, { remove: ["__proto__x"] });
    await own.setTtl(60 * 86_400_000);
    const info = await (await Sandbox.attach("one")).info();
    assert.deepEqual([info.id, info.labels, info.disk], [own.id, { snake_case: "é", more: "1" }, 8 * 2 ** 30]);
    assert.ok(info.ttlMs > 2 ** 32);
  }
  assert.deepEqual(await client.sandboxes({ labels: { more: "1" } }), []);
});

test("a result has the exact bytes, and errors have their types", async () => {
  const result = await box.run("printf '%s \\xff' $MODE; cat >&2; exit 3", { stdin: "é" });
  assert.deepEqual([result.stdout, result.stdoutBytes.at(-1), result.stderr], ["fast \ufffd", 255, "é"]);
  assert.throws(() => result.check(), { name: "CommandFailedError", message: /exit code 3/ });
  assert.equal((await box.run(["sleep", "99"], { timeoutMs: 100 })).timedOut, true);
  assert.equal((await client.run(["echo", "$HOME"])).stdout, "$HOME\n");
  await assert.rejects(
    box.files.read("missing"),
    (error) => error instanceof sandpool.NotFoundError && error.errno === "ENOENT",
  );
  await assert.rejects(box.run("true", { timeout: 1 }), { name: "TypeError", message: /timeoutMs/ });
  await assert.rejects(box.run("true", { other: 1 }), { name: "BadRequestError", message: /other/ });
  await assert.rejects(box.files.read("/etc/passwd", "utf8"), /options are one object/);
  await assert.rejects(box.files.write("object", { a: 1 }), /JSON.stringify/);
  await assert.rejects(box.run("x".repeat(17 << 20)), sandpool.TooLargeError);
  await assert.rejects(new Client({ socket: "missing" }).run("true"), { code: "unavailable", mayHaveStarted: false });
});

test("a reader that stands still holds up no other stream, and loses nothing", async () => {
  const data = randomBytes(6 << 20);
  await using slow = box.stream("tee /tmp/passed", { stdin: new Blob([data]) });
  await eventually(
    async () => (await box.files.exists("/tmp/passed")) && (await box.files.stat("/tmp/passed")).size > 1 << 20,
  );
  let seen = "";
  const other = await box.run("printf '\\xc3'; sleep 0.2; printf '\\xa9 cut\\xc3'", {
    onStdout: (piece) => (seen += piece),
    maxOutput: 2,
  });
  assert.deepEqual([seen, other.stdout, other.truncated], ["é cut\ufffd", "é", true]);
  await box.run("cat", { stdin: data, onStdout: () => undefined });
  assert.ok((await box.files.stat("/tmp/passed")).size < data.length);
  assert.ok(data.equals(await buffer(slow.bytes())));
  assert.equal((await slow.result()).exitCode, 0);
});

test("an abort, a break or a failed source ends the work and nothing else", async () => {
  const isGone = () => eventually(async () => !(await box.run("pgrep -x sleep")).ok);
  const abort = new AbortController();
  const running = box.run("echo; sleep 999", { signal: abort.signal, onStdout: () => abort.abort("mine") });
  await assert.rejects(running, (reason) => reason === "mine");
  await isGone();
  for await (const chunk of box.stream("echo; sleep 999")) if (chunk.text) break;
  await isGone();

  await box.files.write("kept", "old");
  function* failing() {
    yield Buffer.alloc(1 << 20);
    throw new Error("the source");
  }
  await assert.rejects(box.files.write("kept", failing()), /the source/);
  const { signal } = new AbortController();
  assert.equal(await box.files.readText("kept", { signal }), "old");
  assert.equal(getEventListeners(signal, "abort").length, 0);

  const endless = new PassThrough();
  await box.run("true", { stdin: endless });
  assert.ok(endless.destroyed);
  await client.call("exec", { sandbox: box.id, command: "head -c 9M /dev/zero", stream: true });

  await assert.rejects(box.run("touch never", { signal: AbortSignal.abort() }), { name: "AbortError" });
  assert.equal(await box.files.exists("never"), false);

  const late = new AbortController();
  const acquiring = client.call("acquire", { labels: { late: "1" } }, { signal: late.signal });
  late.abort();
  await assert.rejects(acquiring, { name: "AbortError" });
  await client.ping();
  await eventually(async () => (await client.sandboxes({ labels: { late: "1" } })).length === 0);
});

test("what an aborted request has made anyway is given back, unless a retry may want it", async () => {
  const undone = [];
  await using scripted = scriptedDaemon("undo", ({ op, sandbox, process, watch }) => {
    if (["release", "signal", "unwatch"].includes(op)) undone.push([op, process ?? watch ?? sandbox].join(" "));
    return { sandbox: "new", sandboxes: ["a", "b"], process: "p", watch: "w" };
  });
  for (const [op, fields] of [["acquire", { idempotency_key: "kept" }], ["acquire"], ["fork"], ["spawn"], ["watch"]]) {
    const abort = new AbortController();
    const calling = scripted.call(op, fields, { signal: abort.signal });
    abort.abort();
    await assert.rejects(calling, { name: "AbortError" });
  }
  // The first comes after their replies, and the second after what the SDK has sent for those.
  await scripted.ping();
  await scripted.ping();
  assert.deepEqual(undone, ["release new", "release a", "release b", "signal p", "unwatch w"]);
});

test("files and folders go both ways, with odd names, modes and links", async () => {
  const deep = `tree/${"long".repeat(40)}/é`;
  put({ [deep]: "deep", "tree/large": randomBytes(1 << 20) });
  fs.writeFileSync(Buffer.from("tree/\xff", "latin1"), "odd", { mode: 0o700 });
  fs.symlinkSync("/etc", "tree/link");
  await using watch = await box.files.watch(".");
  assert.equal(await box.files.upload("tree", "in"), (1 << 20) + 7);
  for await (const change of watch) if (change.path === "in" && change.dir) break;
  await box.files.mkdir("later");
  assert.ok((await watch.changes()).every((change) => change.path !== "in" || change.kind !== "created"));
  const odd = (await box.files.listDir("in")).find((entry) => entry.size === 3);
  assert.deepEqual([odd.mode & 0o777, await box.files.readText(`in/${odd.name}`)], [0o700, "odd"]);
  await box.files.move("in", "moved");
  await box.files.download("moved", "back");
  execFileSync("diff", ["-r", "--no-dereference", "tree", "back"]);
  assert.equal(modeOf(Buffer.from("back/\xff", "latin1")), 0o700);
  fs.mkdirSync("linked");
  fs.symlinkSync("../back", `linked/${"long".repeat(40)}`);
  await assert.rejects(box.files.download("moved", "linked"), /onto a file or link/);
  fs.chmodSync("tree/large", 0o750);
  await box.files.upload("tree/large", "single");
  assert.deepEqual(
    [(await box.files.stat("single")).mode & 0o777, await box.files.exists("single/in")],
    [0o750, false],
  );
  fs.writeFileSync("single", "", { mode: 0o700 });
  assert.equal(await box.files.download("single", "single"), 1 << 20);
  assert.equal(modeOf("single"), 0o700);
  await output("mkdir many; cd many; seq 2050 | xargs touch");
  assert.equal((await box.files.listDir("many")).length, 2050);
  await assert.rejects(box.files.listDir("many", { limit: 2049 }), sandpool.TooLargeError);
  fs.truncateSync("single", 99 << 20);
  await using small = await Sandbox.create({ disk: 64 << 20 });
  await assert.rejects(small.files.upload("single", "large"), sandpool.NoSpaceError);
  await box.files.remove("moved", { recursive: true });
  assert.equal(await box.files.exists("moved/large"), false);

  const volume = await client.createVolume("data", { folder: "tree", size: 32 << 20 });
  const volumes = [{ volume: volume.name, path: "/tree", readOnly: true }];
  await using reader = await Sandbox.create({ volumes });
  assert.equal(await output(`cat /${deep} /tree/?; stat -c %a /tree/large`, reader), "deepodd750\n");
  await reader.release();
  await client.deleteVolume("data");
  assert.deepEqual(await client.volumes(), []);
});

test("sessions, interpreters, processes and terminals keep their state", async () => {
  await using shell = await box.session({ cwd: "/tmp" });
  await shell.run("word=kept");
  assert.equal((await shell.run(["eval", 'echo $word $PWD "it\'s"'])).stdout, "kept /tmp it's\n");
  const shown = [];
  const ran = await box.runCode("x = 6; display(x); print('a'); x * 7", { onResult: (one) => shown.push(one.text) });
  assert.deepEqual([ran.value, ran.stdout, shown], ["42", "a\n", ["6", "42"]]);
  await box.restartInterpreter();
  assert.equal((await box.streamCode("x").result()).exception.name, "NameError");
  assert.deepEqual((await box.interpreters()).map((one) => one.name).sort(), ["python", shell.name]);
  await shell.close();
  assert.equal((await box.interpreters()).length, 1);

  const process = await box.spawn("cat; sleep 999");
  await process.write("in");
  await process.closeStdin();
  await eventually(async () => (await process.logs()).stdout === "in");
  await assert.rejects(process.wait({ timeoutMs: 1 }), sandpool.TimeoutError);
  await (await box.processes())[0].kill("SIGTERM");
  assert.equal((await process.attach().result()).signal, 15);
  const terminal = await box.terminal({ command: "read; stty size" });
  await terminal.resize(5, 70);
  await terminal.write("\n");
  assert.match((await terminal.wait()).stdout, /5 70/);
});

test("the keys of attributes, variables and headers stay as they are, and output can exceed one reply", async () => {
  const headers = [{ host: "a.test", set: { x_a: "1" }, onlyIf: { x_a: "0" } }];
  await using own = await Sandbox.create({ client, headers });
  assert.deepEqual((await own.info()).headers, headers);
  await own.setNetwork([], { headers: [] });
  assert.deepEqual((await own.info()).headers, []);
  await own.files.write("tagged", "", { attributes: { a_b: "c" } });
  assert.deepEqual((await own.files.stat("tagged")).attributes, { a_b: "c" });
  await own.spawn("sleep 500", { env: { a_b: "c" } });
  assert.deepEqual((await own.processes())[0].info.env, { a_b: "c" });
  assert.equal((await own.run("head -c 9000000 /dev/zero", { maxOutput: 8e6 })).stdoutBytes.length, 8e6);
  const saved = await own.checkpoint({ labels: { old: "1" } });
  await client.labelCheckpoint(saved, { a_b: "c" }, { remove: ["old"] });
  assert.deepEqual((await client.checkpoints({ sandbox: own.id }))[0].labels, { a_b: "c" });
  await client.deleteCheckpoint(saved);
});

test("a port is a duplex stream, and can be forwarded", async () => {
  const server = await box.spawn(`python3 -Suc '
import socket
server = socket.create_server(("127.0.0.1", 7000)); print()
while True:
    with server.accept()[0] as peer: peer.sendall(peer.makefile("rb").read())'`);
  for await (const chunk of server.attach()) if (chunk.text) break;
  const data = randomBytes(3 << 20);
  assert.ok(data.equals(await buffer(box.connect(7000).end(data))));
  await using byPort = await box.forward(7000);
  await using byPath = await box.forward(7000, "private");
  assert.deepEqual([modeOf("private"), byPath.port], [0o600, 0]);
  for (const to of [{ port: byPort.port, host: "127.0.0.1" }, { path: "private" }]) {
    assert.ok(data.equals(await buffer(createConnection(to).end(data))));
  }
  await byPort.close();
  await assert.rejects(text(createConnection(byPort.port, "127.0.0.1").end()), { code: "ECONNREFUSED" });
  await assert.rejects(text(box.connect(1)), { errno: "ECONNREFUSED" });
  await assert.rejects(box.desktop.size(), /no desktop/);

  const preview = await box.preview(7000, { ttlMs: 600_000 });
  await box.revokePreviews(await box.preview(7000));
  assert.deepEqual(await box.previews(), [preview]);
  await box.revokePreviews();
  assert.deepEqual(await box.previews(), []);
  await server.kill();
});

test("checkpoints are restored, forked, exported and promoted", async () => {
  const { placeholder } = await client.addSecret("KEY", "a long value", ["a.test"]);
  await using own = await Sandbox.create({ secrets: (await client.secrets()).map((one) => one.name) });
  await own.run("echo $KEY >file");
  const saved = await own.checkpoint({ name: "saved" });
  await own.run("rm file");
  await own.restore(saved);
  await own.pause();
  await own.resume();
  assert.equal((await own.info()).state, "running");
  await own.setNetwork(["127.0.0.1:1"]);
  assert.deepEqual((await own.info()).network, ["127.0.0.1:1"]);
  await using copy = (await own.fork())[0];
  assert.equal(await output("cat file", copy), `${placeholder}\n`);
  assert.equal(await client.exportCheckpoint(saved, "export"), fs.statSync("export").size);
  assert.equal(modeOf("export"), 0o600);
  const imported = await client.importCheckpoint("export", { name: "again" });
  await client.promote(imported, "promoted", { warm: 0 });
  assert.ok((await client.run("test -s file", { template: "promoted" })).ok);
  await client.deleteTemplate("promoted");
  assert.deepEqual(
    (await client.checkpoints()).map((one) => one.id),
    [saved.id, imported.id],
  );
  for (const one of [saved, imported]) await client.deleteCheckpoint(one);
  await client.deleteSecret("KEY");
});

test("a repository goes in, is synced, and its commits come home", async () => {
  const git = (...words) =>
    execFileSync("git", ["-C", "repo", "-c", "user.name=a", "-c", "user.email=a@a.test", ...words]).toString();
  put({ "repo/.gitignore": ".env", "repo/.env": "secret", "repo/old": "1" });
  for (const words of [
    ["init", "-q"],
    ["add", "."],
    ["commit", "-qm", "First"],
  ])
    git(...words);
  await using own = await Sandbox.create({ workspace: "repo", name: "work", exclude: ["/out"] });
  const saved = await own.checkpoint();
  fs.renameSync("repo/old", "repo/new");
  put({ "repo/out": "" });
  assert.deepEqual((await own.sync()).removed > 0, true);
  fs.rmSync("repo/out");
  assert.equal(await output("ls -A; echo 2 >new", own), ".git\n.gitignore\nnew\n");
  assert.match(String(await own.diff()), /\+2/);
  put({ "repo/new": "3" });
  await assert.rejects(own.sync(), sandpool.ConflictError);
  await output("git add -A; git commit -qm Second", own);
  const fetched = await own.fetch({ repository: "repo" });
  assert.deepEqual([fetched.commits, git("log", "--format=%s", fetched.branch)], [1, "Second\nFirst\n"]);
  for (const checkpoint of [saved, undefined]) {
    assert.equal(
      (await client.run("ls; git log --format=%s", { workspace: "repo", exclude: ["/out"], checkpoint })).stdout,
      "new\nFirst\n",
    );
  }
  await client.deleteCheckpoint(saved);
  await assert.rejects(client.run("ls", { workspace: "repo", exlude: ["new"] }), /use .* `exclude`/);
  await assert.rejects(client.run("ls", { workspace: "repo", exclude: ["repo/new"] }), /write "\/new"/);
});

test("a template is built from a Dockerfile that keeps to its .dockerignore, and from steps", async () => {
  const ignore = "\ufeff**/*.log\r\nsecret\r\n!secret/ke[p]t\r\n";
  put({ "app/.dockerignore": ignore, "app/a/b.log": "", "app/a/c": "", "app/secret/kept": "", "app/secret/x": "" });
  put({ "app/Dockerfile": "FROM scratch\nCOPY sh /bin/sh\nCOPY . /app\n" });
  fs.copyFileSync("/bin/busybox", "app/sh");
  let said = "";
  await client.buildTemplate("app", { dockerfile: "app/Dockerfile", warm: 0, onOutput: (piece) => (said += piece) });
  assert.match(said, /COPY/);
  assert.equal((await client.run("echo /app/*/*", { template: "app" })).stdout, "/app/a/c /app/secret/kept\n");
  await client.buildTemplate("app", { steps: [{ copy: "app/a", to: "/a" }, { run: "ls /a >/listed" }], warm: 0 });
  assert.equal((await client.run("cat /listed", { template: "app" })).stdout, "b.log\nc\n");
  await client.deleteTemplate("app");
});

test("checkpoints that come in pages are all listed", async () => {
  await using paged = scriptedDaemon("pager", ({ created_after_ms: after = 0 }) => {
    return { checkpoints: [{ created_ms: after + 1 }], more: after < 2 };
  });
  assert.deepEqual(
    (await paged.checkpoints()).map((one) => one.createdMs),
    [1, 2, 3],
  );
});

test("a peer that is silent even to a ping, or is no daemon, is given up", async () => {
  let heard = "";
  for (const [answer, message] of [
    ["", /has not answered/],
    ["HTTP/1.1 400\r\n", /some other program/],
  ]) {
    const server = createServer((peer) => peer.on("data", (frame) => (heard += frame)).write(answer)).listen("peer");
    await assert.rejects(new Client({ socket: "peer", patienceMs: answer ? 60_000 : 50 }).stats(), message);
    await new Promise((done) => server.close(done));
  }
  assert.match(heard, /ping/);
});
