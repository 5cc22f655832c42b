/// <reference types="node" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />
export { Client, type ClientOptions } from "./client.js";
export type { Button, Desktop } from "./desktop/desktop.js";
export {
  BadRequestError,
  CancelledError,
  ConflictError,
  CorruptError,
  DependencyFailedError,
  IncompatibleError,
  InternalError,
  InterruptedError,
  IoError,
  NoSpaceError,
  NotFoundError,
  OverloadedError,
  PermissionDeniedError,
  QuotaExceededError,
  SandboxLostError,
  SandpoolError,
  ShuttingDownError,
  TemplateFailedError,
  TimeoutError,
  TooLargeError,
  UnavailableError,
  UnsupportedError,
} from "./errors.js";
export type { Files, Watch } from "./files.js";
export type * from "./options.js";
export type { Forward, Tunnel } from "./ports.js";
export type { Process } from "./processes.js";
export { CodeResult, CommandFailedError, Logs, Result } from "./results.js";
export type * from "./results.js";
export { Sandbox } from "./sandbox.js";
export type { Session } from "./sessions.js";
export type { Stream } from "./streams.js";
export type { FetchOptions } from "./workspace/fetch.js";
