// Requests for JSON, with no proxy and no redirect, so that a key goes only where it was meant to.
import { once } from "node:events";
import { type IncomingMessage, request as plainRequest } from "node:http";
import { request as secureRequest, type RequestOptions } from "node:https";
import { UnavailableError } from "../errors.js";

export const LONGEST_DIAL_MS = 5000;
const LARGEST_ANSWER = 16 << 20;

const isLoopback = (host: string) => /^(localhost|\[::1\]|127(\.\d+){3})$/.test(host);

/** With no slash at its end. Unless `isSecret`, it may be plain HTTP anywhere. */
export function webAddress(given: string, what: string, isSecret = true): string {
  const url = URL.parse(given);
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    throw new TypeError(`${JSON.stringify(given)} is not an address for ${what}; write it as https://HOST:PORT`);
  }
  if (isSecret && url.protocol === "http:" && !isLoopback(url.hostname)) {
    throw new TypeError(`the key for ${what} would cross the network in the clear to ${url.origin}; use https`);
  }
  return url.href.replace(/\/+$/, "");
}

/** The body is undefined unless it is JSON. */
export async function fetchJson(
  url: string,
  options: RequestOptions & { timeout: number },
  remedy: string,
): Promise<{ status?: number; body: unknown }> {
  const request = (url.startsWith("https:") ? secureRequest : plainRequest)(url, {
    ...options,
    agent: false,
    timeout: Math.min(options.timeout, LONGEST_DIAL_MS),
  });
  request.on("socket", (socket) => socket.once("connect", () => socket.setTimeout(options.timeout)));
  request.on("timeout", () => request.destroy(new Error("it does not answer"))).on("error", () => undefined);
  const pieces: Buffer[] = [];
  let response: IncomingMessage;
  let size = 0;
  try {
    [response] = (await once(request.end(), "response")) as [IncomingMessage];
    for await (const piece of response as AsyncIterable<Buffer>) {
      if ((size += piece.length) > LARGEST_ANSWER) break;
      pieces.push(piece);
    }
  } catch (error) {
    options.signal?.throwIfAborted();
    throw new UnavailableError(`cannot reach ${new URL(url).origin} (${(error as Error).message}); ${remedy}`);
  }
  try {
    return { status: response.statusCode, body: JSON.parse(Buffer.concat(pieces).toString()) };
  } catch {
    return { status: response.statusCode, body: undefined };
  }
}
