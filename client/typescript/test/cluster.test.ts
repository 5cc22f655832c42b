// Two real nodes behind TLS, of which "warm" keeps a sandbox ready and "cold" does not.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { get } from "node:https";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { Client, Sandbox } from "sandpool";
import { Cluster, nomad } from "sandpool/cluster";

const nodes = JSON.parse(process.env.NODES);
const image = process.env.IMAGE;
const withDead = { ...nodes, dead: "https://127.0.0.1:1" };
const patienceMs = 300_000; // so that a busy machine changes no choice of node
const nodeOf = (box) => box.id.split("@")[1];

async function whileDrained(node, work) {
  await using operator = new Client({ socket: JSON.parse(process.env.SOCKETS)[node] });
  await operator.drain();
  return await work().finally(() => operator.drain({ undo: true }));
}

test("the warm node is preferred, and ids lead back to it", async () => {
  await using cluster = new Cluster({ nodes: withDead, patienceMs });
  await using box = await cluster.sandbox({ labels: { job: "1" } });
  assert.match(box.id, /@warm$/);
  const data = randomBytes(3 << 20);
  await box.files.write("noise", data);
  assert.equal((await box.run(`: ${"x".repeat(2 << 20)}; echo long`)).stdout, "long\n");
  const [listed] = await cluster.sandboxes({ labels: { job: "1" } });
  assert.ok(data.equals(await (await cluster.attach(listed.id)).files.read("noise")));
  assert.deepEqual(
    (await cluster.nodes()).map((node) => node.state),
    ["serving", "serving", "failed"],
  );
});

test("a wrong key, authority or address is named", async () => {
  await assert.rejects(new Cluster({ nodes, key: "wrong" }).sandbox(), /refuses this key/);
  await assert.rejects(new Cluster({ nodes, ca: "" }).sandbox(), /is not trusted/);
  assert.throws(() => new Cluster({ nodes: { a: "http://a.test" } }), /in the clear/);
});

test("a repeated key finds its sandbox during a drain and after one", async () => {
  await using cluster = new Cluster({ nodes, patienceMs });
  const terms = { idempotencyKey: "job" };
  const first = await cluster.sandbox(terms);
  await first.fork();
  const second = await whileDrained(nodeOf(first), async () => {
    assert.equal((await cluster.sandbox(terms)).id, first.id);
    await first.release();
    return cluster.sandbox(terms);
  });
  assert.notEqual(nodeOf(second), nodeOf(first));
  await using again = await cluster.sandbox(terms);
  assert.equal(again.id, second.id);
  // The Python SDK looks for the same label.
  assert.deepEqual((await again.info()).labels, { "sandpool.key": "5e8c9902207afaeb7120430c585a445f" });
});

test("an image and a size lead to the node that suits, and a preview opens", async () => {
  await using cluster = new Cluster({ nodes, patienceMs });
  await Sandbox.create({ client: await cluster.client("warm"), image });
  await using box = await cluster.sandbox({ image });
  assert.deepEqual([nodeOf(box), (await box.run("echo $FROM")).stdout], ["warm", "image\n"]);
  (await box.run("echo page >/tmp/index.html; httpd -p 80 -h /tmp")).check();
  const { host, port, search } = new URL((await box.preview(80)).url);
  const options = { headers: { host }, servername: "", ca: readFileSync(process.env.SANDPOOL_CA) };
  const [page] = await once(get(`https://127.0.0.1:${port}/${search}`, options), "response");
  assert.equal(await text(page), "page\n");
  await using large = await cluster.sandbox({ image, memory: 3 * 2 ** 30 });
  assert.equal(nodeOf(large), "cold");
});

test("a volume lives on one node, and its sandboxes go there", async () => {
  await using cluster = new Cluster({ nodes, patienceMs });
  await using short = new Cluster({ nodes: withDead, patienceMs });
  const size = 16 << 20;
  const mounts = (...names) => names.map((volume) => ({ volume, path: `/${volume}`, readOnly: true }));
  mkdirSync("data");
  writeFileSync("data/file", "data");
  assert.equal((await cluster.createVolume("data", { folder: "data", size, node: "cold" })).node, "cold");
  await assert.rejects(cluster.createVolume("data", { size, node: "warm" }), /on node cold/);
  await whileDrained("cold", async () => {
    for (const name of "abc") assert.equal((await cluster.createVolume(name, { size })).node, "warm");
  });
  await using box = await cluster.sandbox({ image, volumes: mounts("data") });
  assert.deepEqual([nodeOf(box), await box.files.readText("/data/file")], ["cold", "data"]);
  assert.equal((await cluster.volumes()).find((one) => one.readers).node, "cold");
  await assert.rejects(cluster.move(box), /cannot leave/);
  const saved = process.env.HAS_STORE && (await cluster.save(box));
  await box.release();
  await assert.rejects(cluster.sandbox({ volumes: mounts("data", "a") }), /'data' is on cold, 'a' is on warm/);
  await assert.rejects(short.createVolume("unknown"), /dead does not answer/);
  await assert.rejects(short.deleteVolume("unknown"), /when dead is back/);
  const warm = await cluster.client("warm");
  await warm.createVolume("data", { size });
  await assert.rejects(saved ? cluster.sandbox({ checkpoint: saved }) : cluster.deleteVolume("data"), /each have/);
  await warm.deleteVolume("data");
  for (const name of ["data", ..."abc"]) await cluster.deleteVolume(name);
  await assert.rejects(cluster.sandbox({ volumes: mounts("data") }), { code: "not_found" });
  if (saved) await cluster.delete(saved);
});

test("a secret is on every node, and a change names the nodes that it missed", async () => {
  await using cluster = new Cluster({ nodes, patienceMs });
  await using short = new Cluster({ nodes: withDead, patienceMs });
  const [cold, warm] = [await cluster.client("cold"), await cluster.client("warm")];
  await cold.addSecret("KEY", "the old value", ["a.test"]);
  await assert.rejects(short.addSecret("KEY", "the new value"), /KEY may be unchanged on dead;/);
  for (const from of [short, warm])
    assert.deepEqual(
      (await from.secrets()).map((one) => one.hosts),
      [["a.test"]],
    );
  await cold.deleteSecret("KEY");
  await cluster.deleteSecret("KEY");
  await assert.rejects(cluster.deleteSecret("KEY"), { code: "not_found" });
});

test("a sandbox is saved, restored and moved", { skip: !process.env.HAS_STORE && "it needs weed" }, async () => {
  await using cluster = new Cluster({ nodes: { warm: nodes.warm, cold: nodes.cold }, patienceMs });
  await cluster.addSecret("KEY", "a long value", ["a.test"]);
  await using box = await cluster.sandbox({ image, secrets: ["KEY"], idempotencyKey: "moving", labels: { job: "2" } });
  await box.files.write("file", "saved");
  const saved = await cluster.save(box);
  await box.files.remove("file");
  await cluster.restore(box, saved);
  assert.deepEqual(await cluster.saved(), [saved]);
  {
    const terms = { checkpoint: saved, idempotencyKey: "resumed" };
    await using resumed = await cluster.sandbox(terms);
    await cluster.delete(saved);
    assert.equal((await cluster.sandbox(terms)).id, resumed.id);
  }
  await using moved = await cluster.move(box);
  assert.notEqual(moved.id.split("@")[1], box.id.split("@")[1]);
  assert.deepEqual([await moved.files.readText("file"), await cluster.saved()], ["saved", []]);
  const { secrets, labels } = await moved.info();
  assert.deepEqual([secrets, labels], [["KEY"], { job: "2" }]);
  await cluster.deleteSecret("KEY");
});

test("nodes are found in a list of Nomad's form", async () => {
  const registration = { NodeID: "0123456789abcdef", Address: "127.0.0.1", Port: Number(new URL(nodes.warm).port) };
  await using server = createServer((request, response) => {
    response.statusCode = request.headers["x-nomad-token"] === "token" ? 200 : 403;
    response.end(JSON.stringify([registration]));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const address = `http://127.0.0.1:${server.address().port}`;
  await using cluster = new Cluster({ nodes: nomad({ address, token: "token" }) });
  assert.equal((await (await cluster.client("0123456789abc")).ping()).protocol, 1);
  await assert.rejects(nomad({ address })(), /NOMAD_TOKEN/);
});
