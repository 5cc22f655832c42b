# Runs the daemon on each node that has the label sandpool=true, with its socket in the node's /run/sandpool.
apiVersion: v1
kind: Namespace
metadata:
  name: sandpool
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandpool
  namespace: sandpool
data:
  sandpool.toml: |
    version = 1
    socket = "/run/sandpool/sandpool.sock"
    socket_mode = "0666"    # for any pod that may mount it; each uid sees only its own sandboxes
    state_dir = "/var/lib/sandpool"
    cache_dir = "/var/cache/sandpool"
    require_isolation = ["kvm"]

    [log]
    format = "json"

    [templates.default]
    warm = 4
    warm_max = 16
    max = 24
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sandpool
  namespace: sandpool
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sandpool}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandpool}
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
        sandpool: "true"
      automountServiceAccountToken: false
      shareProcessNamespace: true  # so that the pod has an init to collect orphans
      terminationGracePeriodSeconds: 600  # detached sandboxes move to disk
      containers:
        - name: sandpoold
          image: sandpool:0.1.0  # yours, from the Containerfile
          securityContext:
            privileged: true  # for KVM, and for the namespaces and cgroups of each VMM's jail
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          startupProbe:
            exec: {command: [sandpool, stats]}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 150
          livenessProbe:
            exec: {command: [sandpool, stats]}
            periodSeconds: 20
            timeoutSeconds: 15
          readinessProbe:
            exec: {command: [sandpool, health]}
            periodSeconds: 5
            timeoutSeconds: 15
          volumeMounts:
            - {name: kvm, mountPath: /dev/kvm}
            - {name: socket, mountPath: /run/sandpool}
            - {name: state, mountPath: /var/lib/sandpool}
            - {name: cache, mountPath: /var/cache/sandpool}
            - {name: config, mountPath: /etc/sandpool, readOnly: true}
      volumes:
        - {name: kvm, hostPath: {path: /dev/kvm, type: CharDevice}}
        - {name: socket, hostPath: {path: /run/sandpool, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/sandpool, type: DirectoryOrCreate}}
        - {name: cache, hostPath: {path: /var/cache/sandpool, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: sandpool}}
