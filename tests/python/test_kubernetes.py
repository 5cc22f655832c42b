"""The manifests against a real API server. No kubelet runs, so no pod does."""

import json
import subprocess

import pytest

from harness import BUILD, SOURCE, eventually
from services import certify, require, require_no_network, running

pytestmark = pytest.mark.scheduler

MANIFESTS = SOURCE / "deploy/kubernetes"


@pytest.fixture
def kubectl(tmp_path):
    require("etcd", "kube-apiserver", "kubectl")
    require_no_network()
    certify(tmp_path)
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    server = ["kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--allow-privileged"]
    server += ["--tls-cert-file=cert.pem", "--tls-private-key-file=key.pem", "--token-auth-file=tokens"]
    server += ["--service-account-key-file=ca.pem", "--service-account-signing-key-file=ca.key"]
    server += ["--service-account-issuer=https://127.0.0.1", "--authorization-mode=RBAC"]

    def run(*words, **options):
        login = ["--kubeconfig=/dev/null", "-s", "https://127.0.0.1:6443", "--token=secret", "--cache-dir=cache"]
        command = ["kubectl", *login, "--certificate-authority=ca.pem", "--warnings-as-errors", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    with running(["etcd"], tmp_path / "etcd.log", cwd=tmp_path), running(server, tmp_path / "log", cwd=tmp_path):
        eventually(lambda: run("get", "--raw=/readyz").returncode == 0)
        yield run


def test_the_manifests_are_accepted(kubectl, tmp_path):
    def succeeds(*words, **options):
        done = kubectl(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    succeeds("apply", "--validate=strict", "-f", MANIFESTS / "daemonset.yaml")
    succeeds("-n", "sandpool", "create", "serviceaccount", "default")  # as the controller manager would
    succeeds("apply", "--validate=strict", "-f", MANIFESTS / "agent.yaml")
    spec = json.loads(succeeds("-n", "sandpool", "get", "daemonset/sandpool", "-ojson"))["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "daemon"}, "spec": spec}
    succeeds("-n", "sandpool", "create", "-f", "-", input=json.dumps(pod))
    misspelt = (MANIFESTS / "daemonset.yaml").read_text().replace("readinessProbe", "readyProbe")
    assert "readyProbe" in kubectl("apply", "--validate=strict", "-f", "-", input=misspelt).stderr

    config = json.loads(succeeds("-n", "sandpool", "get", "configmap/sandpool", "-ojson"))["data"]["sandpool.toml"]
    (tmp_path / "sandpool.toml").write_text(config.replace('["kvm"]', '["kvm", "emulated"]'))
    assert b"max 24" in subprocess.check_output(
        [BUILD / "bin/sandpoold", "--check", "--config", tmp_path / "sandpool.toml"]
    )
