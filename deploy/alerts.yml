# Prometheus rules for the series of the gateway's /metrics, or of `sandpool stats --prometheus`.
groups:
  - name: sandpool
    rules:
      - alert: SandpoolDown
        expr: sandpool_up == 0
        for: 1m
        annotations: {summary: "The daemon does not answer its gateway. Read its log."}
      - alert: SandpoolTemplateNotReady
        expr: sandpool_template_ready == 0
        for: 20m
        annotations: {summary: "A template is not built. `sandpool stats` has the cause."}
      - alert: SandpoolMachinesFail
        expr: increase(sandpool_failures_total[10m]) > 3
        annotations: {summary: "Machines die before they are leased. Run `sandpool doctor`."}
      - alert: SandpoolReserveTooSmall
        expr: rate(sandpool_misses_total[10m]) > 0.1 * rate(sandpool_hits_total[10m]) + 0.01
        for: 15m
        annotations: {summary: "Callers often find no warm sandbox. Raise warm_max or limits.memory, or add a node."}
      - alert: SandpoolNearlyFull
        expr: sandpool_machines{phase="leased"} > ignoring (phase) 0.9 * sandpool_machines_max
        for: 10m
        annotations: {summary: "A template is near its max. Raise that, or add a node."}
      - alert: SandpoolDiskFull
        expr: sandpool_disk_full == 1
        annotations: {summary: "Sandboxes that write are waiting. Free some space under the state folder."}
      - alert: SandpoolStoreNearlyFull
        expr: sandpool_store_bytes > 0.9 * sandpool_store_quota_bytes
        for: 10m
        annotations: {summary: "Checkpoints will soon fail. Delete some, or raise checkpoints.quota."}
