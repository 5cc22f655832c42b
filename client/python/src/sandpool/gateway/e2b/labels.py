"""The labels in which the daemon keeps, for the gateway, what only E2B's API has. Their names are a stored format."""

PREFIX = "sandpool."
_OWN = PREFIX + "e2b."

# Of a sandbox.
TEMPLATE = _OWN + "template"
PAUSED = _OWN + "paused"
AUTO_PAUSE = _OWN + "auto_pause"
#: That pause is to drop the memory.
AUTO_REBOOT = _OWN + "auto_reboot"
AUTO_RESUME = _OWN + "auto_resume"
PAUSE_AT = _OWN + "pause_at"
#: When a paused one ends, if that is beyond the daemon's longest time to live.
KEPT_UNTIL = _OWN + "kept_until"
#: It was paused without its memory.
REBOOT = _OWN + "reboot"
#: For how many seconds it is kept while it is paused, or 0 for ever.
RETENTION = _OWN + "retention"
#: Who reaches its ports: "public", or "private" for those with its token. Without it, nobody does.
TRAFFIC = _OWN + "traffic"
HIDES_LOOPBACK = _OWN + "hides_loopback"
HOST_MASK = _OWN + "host_mask"
HTTPS_PORTS = _OWN + "https_ports"
#: Followed by the digest of an idempotency key.
REQUEST = _OWN + "request."
#: The gateway has acquired it for its own work.
WORKER = _OWN + "worker"

# Of a checkpoint that is a snapshot. A secret has the first too.
NAME = _OWN + "name"
DISK_ONLY = _OWN + "disk_only"

# Of a checkpoint that is a template's build.
BUILD_OF = _OWN + "build_of"
BUILD = _OWN + "build"
VCPUS = _OWN + "vcpus"
MEMORY_MB = _OWN + "memory_mb"
DISK_MB = _OWN + "disk_mb"
#: Followed by the tag. Its value is when that was given, in milliseconds.
TAG = _OWN + "tag."

# Of a checkpoint that caches a build's step.
STEP_OF = _OWN + "step_of"
STEP = _OWN + "step"

# Of a secret.
VERSION = _OWN + "version"
CREATED = _OWN + "created"
