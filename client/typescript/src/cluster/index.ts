export { Cluster, type ClusterOptions, type Directory } from "./cluster.js";
export type { NodeInfo } from "./nodes.js";
export { nomad, type NomadOptions } from "./nomad.js";
export type { NodeVolume } from "./volumes.js";
