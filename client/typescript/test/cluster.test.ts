// Two real nodes behind TLS, of which "warm" keeps a sandbox ready and "cold" does not.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { Cluster, nomad } from "sandpool/cluster";

const nodes = JSON.parse(process.env.NODES);

test("the warm node is preferred, and ids lead back to it", async () => {
  await using cluster = new Cluster({ nodes: { ...nodes, dead: "https://127.0.0.1:1" } });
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

test("a sandbox is saved, restored and moved", { skip: !process.env.HAS_STORE && "it needs weed" }, async () => {
  await using cluster = new Cluster({ nodes: { warm: nodes.warm, cold: nodes.cold } });
  await using box = await cluster.sandbox();
  await box.files.write("file", "saved");
  const saved = await cluster.save(box);
  await box.files.remove("file");
  await cluster.restore(box, saved);
  assert.deepEqual(await cluster.saved(), [saved]);
  await cluster.delete(saved);
  await using moved = await cluster.move(box);
  assert.notEqual(moved.id.split("@")[1], box.id.split("@")[1]);
  assert.deepEqual([await moved.files.readText("file"), await cluster.saved()], ["saved", []]);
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
