// Times warm acquires through the TypeScript SDK, each after a `ping` on a bare socket from the same Node.
// bench/sdk.py runs it with the daemon's socket, and reads the nanoseconds of each as JSON.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { log } from "node:console";
import process from "node:process";
import { createConnection } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, Sandbox } from "./dist/index.js";

const [path, rounds, warm] = [process.argv[2], Number(process.argv[3]), Number(process.argv[4])];
const client = new Client({ socket: path });
const bare = createConnection(path);
const PING = Buffer.from("\0\0\0\x0d\x82\xa2id\x01\xa2op\xa4ping", "latin1");

async function timed(times, action) {
  const start = process.hrtime.bigint();
  const outcome = await action();
  times.push(Number(process.hrtime.bigint() - start));
  return outcome;
}

const [pings, acquires] = [[], []];
for (let round = 0; round < rounds; round++) {
  for (let pool; pool?.warm !== warm || pool.leased + pool.stopping > 0; await sleep(200)) {
    [pool] = (await client.stats()).pools;
  }
  const boxes = [];
  while (boxes.length < warm) {
    const reply = await timed(pings, () => new Promise((resolve) => bare.once("data", resolve).write(PING)));
    assert.ok(reply.includes("protocol"));
    boxes.push(await timed(acquires, () => Sandbox.create({ client })));
  }
  assert.ok(boxes.every((box) => box.warm));
  await Promise.all(boxes.map((box) => box.release()));
}
bare.destroy();
log(JSON.stringify([acquires, pings]));
