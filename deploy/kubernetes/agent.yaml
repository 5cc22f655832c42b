# A pod that uses its node's daemon. It needs no privilege but the mount.
apiVersion: v1
kind: Pod
metadata:
  name: agent
  namespace: sandpool
spec:
  nodeSelector: {sandpool: "true"}
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001  # the owner of its sandboxes; pods with one uid share them, and root is the daemon's operator
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: agent
      image: sandpool:0.1.0
      command: [sandpool, run, --no-stdin, --, python3, -c, "print(6*7)"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The folder and not the socket, which a restart of the daemon replaces.
        - {name: sandpool, mountPath: /run/sandpool, readOnly: true}
  volumes:
    - {name: sandpool, hostPath: {path: /run/sandpool, type: Directory}}
