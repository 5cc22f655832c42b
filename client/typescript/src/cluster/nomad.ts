// Finds the nodes among Nomad's services.
import { readFileSync } from "node:fs";
import type { SecureContextOptions } from "node:tls";
import { PermissionDeniedError, UnavailableError } from "../errors.js";
import { fetchJson, webAddress } from "./web.js";

const PATIENCE_MS = 2000;

export interface NomadOptions {
  address?: string;
  service?: string;
  namespace?: string;
  token?: string;
  tls?: SecureContextOptions;
}

interface Registration {
  NodeID?: string;
  Address?: string;
  Port?: number;
  CreateIndex: number;
}

/**
 * A directory of each gateway's address, under the start of its node's id. What is left out comes from the variables
 * that Nomad's own command reads, such as NOMAD_ADDR.
 */
export function nomad(options: NomadOptions = {}): () => Promise<Record<string, string>> {
  const { env } = process;
  const { service = "sandpool", namespace = env.NOMAD_NAMESPACE || "default", token = env.NOMAD_TOKEN } = options;
  const address = webAddress(options.address || env.NOMAD_ADDR || "http://127.0.0.1:4646", "Nomad", Boolean(token));
  const read = (path?: string) => (path ? readFileSync(path) : undefined);
  const tls = options.tls ?? {
    ca: read(env.NOMAD_CACERT),
    cert: read(env.NOMAD_CLIENT_CERT),
    key: read(env.NOMAD_CLIENT_KEY),
  };
  const url = `${address}/v1/service/${encodeURIComponent(service)}?namespace=${encodeURIComponent(namespace)}&stale=true`;
  const remedy = "set NOMAD_ADDR to a Nomad agent";
  return async () => {
    const headers = token ? { "X-Nomad-Token": token } : {};
    const { status, body } = await fetchJson(url, { ...tls, headers, timeout: PATIENCE_MS }, remedy);
    if (status === 403) {
      throw new PermissionDeniedError(`Nomad at ${address} refuses; set NOMAD_TOKEN to a token with read-job`);
    }
    if (status !== 200 || !Array.isArray(body)) {
      throw new UnavailableError(`${address} gives no list of services (status ${status}); ${remedy}`);
    }
    const oldestFirst = (body as Registration[]).sort((one, other) => one.CreateIndex - other.CreateIndex);
    return Object.fromEntries(
      oldestFirst.flatMap(({ NodeID: id, Address: host, Port: port }) => {
        return id && host && port
          ? [[id.slice(0, 13), `https://${host.includes(":") ? `[${host}]` : host}:${port}`]]
          : [];
      }),
    );
  };
}
