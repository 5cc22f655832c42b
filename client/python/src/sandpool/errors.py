"""One exception class for each of the protocol's error codes."""

from __future__ import annotations

from typing import Any, ClassVar


class SandpoolError(Exception):
    """Any failure that the daemon reports, or a daemon that cannot be reached."""

    _classes: ClassVar[dict[str, type[SandpoolError]]] = {}

    code = "internal"
    #: Such as "ENOENT", where a system call failed in the guest.
    errno: str | None = None
    #: For a command or code: False if it surely did not run, so that a retry is safe.
    may_have_started: bool | None = None

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            SandpoolError._classes.setdefault(cls.code, cls)


def error_from(fields: dict[str, Any]) -> SandpoolError:
    """A code from a newer daemon gives the base class."""
    message = fields["message"]
    kind = SandpoolError._classes.get(fields["code"], SandpoolError)
    error = kind(message if isinstance(message, str) else message.decode(errors="backslashreplace"))
    error.code = fields["code"]
    error.errno = fields.get("errno")
    error.may_have_started = fields.get("may_have_started")
    return error


class BadRequest(SandpoolError):
    """An argument is unknown, or has a wrong type or value."""

    code = "bad_request"


class NotFound(SandpoolError):
    """No such sandbox, template, checkpoint, process or file. For a sandbox that ended, the message says how."""

    code = "not_found"


class Overloaded(SandpoolError):
    """A queue or another limit is full; try again later."""

    code = "overloaded"


class Timeout(SandpoolError):
    """A wait has ended. A command's own timeout is in its result instead."""

    code = "timeout"


class SandboxLost(SandpoolError):
    """The sandbox crashed, or ended while the request was open."""

    code = "sandbox_lost"


class Unsupported(SandpoolError):
    """This version or back end cannot do that."""

    code = "unsupported"


class Cancelled(SandpoolError):
    """The request was cancelled, or its stream or client was closed."""

    code = "cancelled"


class Conflict(SandpoolError):
    """A path or a name is in use, or the state of the sandbox forbids it."""

    code = "conflict"


class TooLarge(SandpoolError):
    """It does not fit in one frame, one command line or one path."""

    code = "too_large"


class PermissionDenied(SandpoolError):
    """The guest's file permissions or the operator's limits forbid it."""

    code = "permission_denied"


class NoSpace(SandpoolError):
    """The sandbox's disk, the host's disk or the store is full."""

    code = "no_space"


class IoError(SandpoolError):
    """Another system call failed."""

    code = "io_error"


class TemplateFailed(SandpoolError):
    """The template could not be built."""

    code = "template_failed"


class ShuttingDown(SandpoolError):
    """The daemon takes no new work; try again once it is back."""

    code = "shutting_down"


class DependencyFailed(SandpoolError):
    """A request that this one needed has failed."""

    code = "dependency_failed"


class Interrupted(SandpoolError):
    """The sandbox was rolled back while the request was open. It lives on."""

    code = "interrupted"


class Corrupt(SandpoolError):
    """A checkpoint is damaged, or an import is cut short."""

    code = "corrupt"


class QuotaExceeded(SandpoolError):
    """The owner has all that its quota allows; give something up."""

    code = "quota_exceeded"


class Incompatible(SandpoolError):
    """Saved memory cannot be restored on this host; `from_disk` boots the saved disk."""

    code = "incompatible"


class Unavailable(SandpoolError):
    """The daemon cannot be reached, or a machine from saved state did not start."""

    code = "unavailable"


class Internal(SandpoolError):
    """A fault in sandpool, or an answer from the guest that makes no sense."""

    code = "internal"
