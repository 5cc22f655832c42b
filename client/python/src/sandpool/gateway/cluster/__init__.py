"""What `--cluster` adds: the daemon's own protocol for remote clients, a probe, and shared checkpoints."""
