// The interpreter behind `run_code` for JavaScript. guest/interpreters/repl.h has what it says to the agent.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const Module = require("node:module");
const util = require("node:util");
const vm = require("node:vm");

const AGENT = 3;
// As in python.py.
const MOST_BYTES = 3 << 20;
const MOST_RESULTS = 256;
const LONGEST_TEXT = 64 << 10;
const LONGEST_ERROR = 1 << 20;
const PART = 60 << 10;

function header(kind, size) {
  const bytes = Buffer.from([kind, 0, 0, 0, 0]);
  bytes.writeUInt32BE(size, 1);
  return bytes;
}

/** Only the widest form of each type, which any reader of MessagePack takes. */
function pack(value) {
  if (value === null) return Buffer.from([0xc0]);
  if (typeof value === "boolean") return Buffer.from([value ? 0xc3 : 0xc2]);
  if (typeof value === "number") return Buffer.concat([header(0xcf, value / 2 ** 32), header(0, value >>> 0).subarray(1)]);
  if (Buffer.isBuffer(value)) return Buffer.concat([header(0xc6, value.length), value]);
  if (Array.isArray(value)) return Buffer.concat([header(0xdd, value.length), ...value.map(pack)]);
  if (typeof value === "object") {
    return Buffer.concat([header(0xdf, Object.keys(value).length), ...Object.entries(value).flat().map(pack)]);
  }
  const text = Buffer.from(value.replaceAll("\0", "\\x00"));
  return Buffer.concat([header(0xdb, text.length), text]);
}

function framed(message) {
  const body = pack(message);
  return Buffer.concat([header(0, body.length).subarray(1), body]);
}

function sendAhead(outcome) {
  const bytes = framed({ results: [], truncated: false, ...outcome });
  for (let at = 0; at < bytes.length; at += PART) {
    fs.writeFileSync(AGENT, framed({ part: bytes.subarray(at, at + PART) }));
    fs.readSync(AGENT, Buffer.alloc(1));
  }
}

/** It does not block, so that the code's timers and servers go on between requests. */
async function receive(size) {
  const bytes = Buffer.alloc(size);
  for (let at = 0; at < size; ) {
    const { bytesRead } = await util.promisify(fs.read)(AGENT, bytes, at, size - at, null);
    if (bytesRead === 0) process.exit(0);
    at += bytesRead;
  }
  return bytes;
}

/** What one piece of code shows. */
class Results {
  count = 0;
  room = MOST_BYTES;
  truncated = false;

  shorten(text, most) {
    if (text.length <= most) return text;
    this.truncated = true;
    return `${text.slice(0, most / 2)}\n...\n${text.slice(-most / 2)}`;
  }

  /** A list of one entry, or an empty one if there is no room. */
  entries(value, isValue) {
    const entry = { text: this.shorten(util.inspect(value), LONGEST_TEXT), is_value: isValue };
    if (isValue || (++this.count <= MOST_RESULTS && (this.room -= pack(entry).length) >= 0)) return [entry];
    this.truncated = true;
    return [];
  }

  describe(error) {
    const isError = util.types.isNativeError(error);
    const report = util.inspect(error).replace(/\n +at .*(javascript\.cjs|node:inspector|node:vm|evalmachine).*/g, "");
    return {
      name: isError ? String(error.name).slice(0, 256) : "Error",
      message: this.shorten(isError ? String(error.message) : report, LONGEST_ERROR),
      traceback: `${this.shorten(report, LONGEST_ERROR)}\n`,
    };
  }
}

/** Whether the text that follows `start` would be code, and not part of a string or a comment. */
function endsInCode(start) {
  try {
    new vm.Script(`async () => {${start} enum`);
    return false;
  } catch (error) {
    return error.message === "Unexpected reserved word";
  }
}

function asCall(names, from) {
  const module = `await __import(${from})`;
  if (from === undefined) return "__import(";
  if (names === undefined) return module;
  const usual = /^[\w$]+/.exec(names);
  const whole = /\*\s*as\s+([\w$]+)/.exec(names);
  const some = /\{[^}]*\}/.exec(names);
  const patterns = [usual && `{default: ${usual[0]}}`, whole?.[1], some?.[0].replace(/\s+as\s+/g, ": ")];
  return `const ${patterns.filter(Boolean).map((pattern) => `${pattern} = ${module}`)}`;
}

/** Only a module may import, and a module would keep its variables to itself. */
function withoutImports(source) {
  const imports = /(?<![.\w$])import\s*(?:\(|(?:([\w$*{][\w$\s,*{}]*?)\s*from\s*)?("[^"\n]*"|'[^'\n]*'))/g;
  let done = "";
  let end = 0;
  for (const found of source.matchAll(imports)) {
    done += source.slice(end, found.index);
    done += endsInCode(done) ? asCall(found[1], found[2]) : found[0];
    end = found.index + found[0].length;
  }
  return done + source.slice(end);
}

const session = new inspector.Session();
let results = null;
let interrupt = () => {};
let count = 0;
let cwd = "";
let env = {};

function valueOf(remote) {
  const { objectId, value, unserializableValue } = remote;
  session.post("Runtime.evaluate", { expression: "globalThis" }, (_error, { result }) => {
    session.post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (value) { this.__value = value; }",
      arguments: [{ objectId, value, unserializableValue }],
    });
  });
  session.post("Runtime.releaseObjectGroup", { objectGroup: "code" });
  return globalThis.__value;
}

/** The stack of a syntax error does not say where it is. */
function withPlace(error, { lineNumber, columnNumber }) {
  if (error instanceof SyntaxError && !error.stack.includes("<code-")) {
    error.stack = `${error}\n    at <code-${count}>:${lineNumber + 1}:${columnNumber + 1}`;
  }
  return error;
}

/** The inspector's mode for consoles allows `await` at the top, and a `let` or `const` that an earlier piece had too. */
function evaluate(source) {
  const expression = `${withoutImports(source)}\n//# sourceURL=<code-${++count}>`;
  return new Promise((resolve, reject) => {
    interrupt = () => reject(Object.assign(new Error("the code was interrupted"), { name: "Interrupted" }));
    globalThis.__value = () =>
      session.post("Runtime.evaluate", { expression, replMode: true, objectGroup: "code" }, (error, answer) => {
        if (error) return interrupt();
        const value = valueOf(answer.result);
        if (answer.exceptionDetails) return reject(withPlace(value, answer.exceptionDetails));
        return util.types.isPromise(value) ? value.then((settled) => resolve([settled]), reject) : resolve([value]);
      });
    try {
      vm.runInThisContext("__value()", { breakOnSigint: true });
    } catch {
      interrupt();
    }
  });
}

/** Applies only what differs from the last request, so that the code's own changes last. */
function settleIn(folder, variables) {
  const wanted = Object.fromEntries(variables.map((variable) => variable.split(/=(.*)/s, 2)));
  for (const name of Object.keys(env).filter((name) => !(name in wanted))) delete process.env[name];
  for (const name of Object.keys(wanted).filter((name) => wanted[name] !== env[name])) process.env[name] = wanted[name];
  env = wanted;
  if (folder !== cwd) process.chdir((cwd = folder));
  const here = `${process.cwd()}/<code>`;
  const importer = new Module(here);
  importer._compile("module.exports = (name, options) => import(name, options)", here);
  Object.assign(globalThis, { require: Module.createRequire(here), __import: importer.exports, __dirname: process.cwd() });
}

async function answer(request) {
  const [source, , , folder, ...variables] = request.toString().split("\0");
  const before = process.cpuUsage();
  const outcome = { results: [], exception: null };
  results = new Results();
  try {
    settleIn(folder, variables);
    const [value] = await evaluate(source);
    if (value !== undefined) outcome.results = results.entries(value, true);
  } catch (error) {
    sendAhead({ exception: results.describe(error) });
  }
  const { user, system } = process.cpuUsage(before);
  const usage = { cpu_ms: Math.round((user + system) / 1000), peak_memory_bytes: process.resourceUsage().maxRSS * 1024 };
  const { truncated } = results;
  results = null;
  return { ...outcome, truncated, ...usage };
}

async function main() {
  session.connect();
  for (const name of ["__value", "__import"]) Object.defineProperty(globalThis, name, { writable: true });
  globalThis.display = (...values) => {
    for (const value of results ? values : []) sendAhead({ results: results.entries(value, false) });
  };
  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);
  setInterval(() => {}, 2 ** 30); // or Node would end at an `await` that never settles
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => console.error("Uncaught", error));
  for (let message = {}; ; message = await answer(await receive((await receive(4)).readUInt32BE()))) {
    fs.writeFileSync(AGENT, framed(message));
  }
}

main();
