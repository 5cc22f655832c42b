// One class for each of the protocol's error codes.

/** Any failure that the daemon reports, or a daemon that cannot be reached. */
export class SandpoolError extends Error {
  /** The protocol's name for it. */
  code = "internal";
  /** Such as "ENOENT", where a system call failed in the guest. */
  errno?: string;
  /** For a command or code: false if it surely did not run, so that a retry is safe. */
  mayHaveStarted?: boolean;

  constructor(message: string) {
    super(message);
    this.name = new.target.name;
  }
}

/** An argument is unknown, or has a wrong type or value. */
export class BadRequestError extends SandpoolError {
  override code = "bad_request";
}

/** No such sandbox, template, checkpoint, process or file. For a sandbox that ended, the message says how. */
export class NotFoundError extends SandpoolError {
  override code = "not_found";
}

/** A queue or another limit is full; try again later. */
export class OverloadedError extends SandpoolError {
  override code = "overloaded";
}

/** A wait has ended. A command's own timeout is in its result instead. */
export class TimeoutError extends SandpoolError {
  override code = "timeout";
}

/** The sandbox crashed, or ended while the request was open. */
export class SandboxLostError extends SandpoolError {
  override code = "sandbox_lost";
}

/** This version or back end cannot do that. */
export class UnsupportedError extends SandpoolError {
  override code = "unsupported";
}

/** The request was cancelled, or its stream or client was closed. */
export class CancelledError extends SandpoolError {
  override code = "cancelled";
}

/** A path or a name is in use, or the state of the sandbox forbids it. */
export class ConflictError extends SandpoolError {
  override code = "conflict";
}

/** It does not fit in one frame, one command line or one path. */
export class TooLargeError extends SandpoolError {
  override code = "too_large";
}

/** The guest's file permissions or the operator's limits forbid it. */
export class PermissionDeniedError extends SandpoolError {
  override code = "permission_denied";
}

/** The sandbox's disk, the host's disk or the store is full. */
export class NoSpaceError extends SandpoolError {
  override code = "no_space";
}

/** Another system call failed. */
export class IoError extends SandpoolError {
  override code = "io_error";
}

/** The template could not be built. */
export class TemplateFailedError extends SandpoolError {
  override code = "template_failed";
}

/** The daemon takes no new work; try again once it is back. */
export class ShuttingDownError extends SandpoolError {
  override code = "shutting_down";
}

/** A request that this one needed has failed. */
export class DependencyFailedError extends SandpoolError {
  override code = "dependency_failed";
}

/** The sandbox was rolled back while the request was open. It lives on. */
export class InterruptedError extends SandpoolError {
  override code = "interrupted";
}

/** A checkpoint is damaged, or an import is cut short. */
export class CorruptError extends SandpoolError {
  override code = "corrupt";
}

/** The owner has all that its quota allows; give something up. */
export class QuotaExceededError extends SandpoolError {
  override code = "quota_exceeded";
}

/** Saved memory cannot be restored on this host; `fromDisk` boots the saved disk. */
export class IncompatibleError extends SandpoolError {
  override code = "incompatible";
}

/** The daemon cannot be reached, or a machine from saved state did not start. */
export class UnavailableError extends SandpoolError {
  override code = "unavailable";
}

/** A fault in sandpool, or an answer from the guest that makes no sense. */
export class InternalError extends SandpoolError {
  override code = "internal";
}

const CLASSES = new Map(
  [
    BadRequestError,
    NotFoundError,
    OverloadedError,
    TimeoutError,
    SandboxLostError,
    UnsupportedError,
    CancelledError,
    ConflictError,
    TooLargeError,
    PermissionDeniedError,
    NoSpaceError,
    IoError,
    TemplateFailedError,
    ShuttingDownError,
    DependencyFailedError,
    InterruptedError,
    CorruptError,
    QuotaExceededError,
    IncompatibleError,
    UnavailableError,
    InternalError,
  ].map((kind) => [new kind("").code, kind]),
);

export interface ErrorFields {
  code: string;
  message: string | Buffer;
  errno?: string | null;
  may_have_started?: boolean | null;
}

/** @internal A code from a newer daemon gives the base class. */
export function errorFrom({ code, message, errno, may_have_started: started }: ErrorFields): SandpoolError {
  const error = new (CLASSES.get(code) ?? SandpoolError)(message.toString());
  return Object.assign(error, { code, errno: errno ?? undefined, mayHaveStarted: started ?? undefined });
}

/** @internal For `catch`: errors of these kinds give undefined. */
export function ignoring(...kinds: (typeof SandpoolError)[]): (error: unknown) => undefined {
  return (error) => {
    if (!kinds.some((kind) => error instanceof kind)) throw error;
  };
}

/** @internal That of a failed system call on this host, such as "ENOENT". */
export const codeOf = (error: unknown): string => (error as NodeJS.ErrnoException).code ?? "";
