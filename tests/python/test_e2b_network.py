"""E2B's secrets, its transform rules, and the names that `get_host` gives."""

import json

import e2b
import httpx
import pytest
from e2b import Sandbox, Secret

import sandpool
from guarded_site import KEY, guarded_site
from harness import Daemon, e2b_gateway, eventually
from sandpool import Client

STARS = "*" * len(KEY)
ECHO = """
import http.server, json, ssl, sys
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers()
        self.wfile.write(json.dumps([self.path, dict(self.headers)]).encode())
server = http.server.HTTPServer((sys.argv[1], int(sys.argv[2])), Echo)
if sys.argv[2] == "8443":
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("both.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with guarded_site(tmp_path_factory.mktemp("site")) as served:
        yield served


@pytest.fixture(scope="module", autouse=True)
def gateway(site):
    with Daemon(wrapper=site.trusting) as daemon, e2b_gateway(daemon, "--internet", site.rule) as running:
        yield running


def rules(site, headers):
    return {"rules": {site.rule: [{"transform": {"headers": headers}}]}}


def received(box, site, options=""):
    """The headers that the site saw, or None if it did not get its key."""
    text = box.commands.run(f"curl -ksS {options} {site.url}/headers").stdout
    return json.loads(text) if text else None


def test_a_transform_rule_puts_a_secret_in_a_header(gateway, site):
    made = Secret.create("My-Key", "a wrong key", {"team": "é"})
    assert (made.name, made.version, made.metadata, Secret.fill(made)) == (
        "my-key",
        1,
        {"team": "é"},
        Secret.fill("my-key"),
    )
    with pytest.raises(e2b.SecretException, match="already"):
        Secret.create("my-key", "another value")
    network = rules(site, {"Authorization": f"Bearer {Secret.fill('my-key')}", "X-Plain": "set"})
    with Sandbox.create(network=network) as box:
        assert box.get_info().network["rules"] == network["rules"]
        assert received(box, site) is None
        changed = Secret.update(made.secret_id, KEY)
        assert (changed.version, changed.metadata, changed.created_at) == (2, made.metadata, made.created_at)
        assert box.commands.run(f"curl -fso /dev/null {site.url}/headers && echo trusted").stdout == "trusted\n"
        for version in ("--http1.1", "--http2"):
            seen = received(box, site, version + " -H 'x-plain: its own' -H 'X-Other: ${secret:e2b_my_2dkey}'")
            assert [seen[name] for name in ("authorization", "x-plain")] == [f"Bearer {STARS}", "set"]
            assert seen["x-other"] == "${secret:e2b_my_2dkey}"

        box.pause()
        gateway.daemon.stop()
        gateway.daemon.start()
        with box.connect().fork()[0] as copy:
            assert received(copy, site)["x-plain"] == "set"
            copy.update_network({})
            assert received(copy, site) is None
        with gateway.http("bob") as bob:
            assert bob.get("/secrets").json() == []
        assert [one.secret_id for one in Secret.list().next_items()] == [made.secret_id]
        assert (Secret.destroy("my-key"), Secret.destroy("my-key"), received(box, site)) == (True, False, None)


def test_a_random_placeholder_works_only_where_the_sandbox_sends_it(site):
    placeholder = Secret.fill(Secret.create("hidden", KEY, randomized_placeholder=True))
    assert Secret.get_info("hidden").placeholder == placeholder != Secret.fill("hidden")
    with Sandbox.create(envs={"KEY": placeholder}) as box:
        box.update_network(rules(site, {"Authorization": f"Bearer {placeholder}"}))
        assert received(box, site) is None
        assert received(box, site, '-H "Authorization: Bearer $KEY"')["authorization"] == f"Bearer {STARS}"
        box.update_network(rules(site, {"Authorization": f"Bearer {Secret.fill('hidden')}"}))
        assert received(box, site) is None
        for headers, words in (
            ({"Host": "a"}, "cannot be set"),
            ({"A": "b\r\nC: d"}, "one line"),
            ({"A B": ""}, "bad name"),
        ):
            with pytest.raises(e2b.SandboxException, match=words):
                box.update_network(rules(site, headers))


def test_a_header_cannot_send_a_secret_beyond_its_hosts(gateway, site):
    headers = [{"host": site.rule, "set": {"Authorization": "Bearer ${secret:KEY}"}}]
    with Client(gateway.daemon.socket) as client:
        client.add_secret("KEY", KEY, ["elsewhere.test"])
        with sandpool.Sandbox(client=client, network=[site.rule], headers=headers) as box:
            ask = f"curl -so /dev/null -w '%{{http_code}}' {site.url}/headers"
            assert box.run(ask).stdout == "401"
            client.add_secret("KEY", KEY, [site.rule])
            box.set_network([site.rule])
            assert box.run(ask).stdout == "200"


def test_get_host_leads_to_a_port(gateway, site):
    def get(box, port=8000, path="/a?b=%20", **headers):
        return httpx.get(gateway.url + path, headers={"Host": box.get_host(port), **headers}, timeout=60)

    def serve(box, where="127.0.0.1 8000"):
        box.files.write("echo.py", ECHO)
        box.commands.run(f"python3 echo.py {where}", background=True).disconnect()

    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        assert box.get_host(8000) == f"8000-{box.sandbox_id}.localhost:{gateway.port}"
        assert get(box).status_code == 502
        serve(box)
        eventually(lambda: get(box).is_success)
        box.pause()
        assert get(box).json()[0] == "/a?b=%20" and box.is_running()
        assert get(box, path="/v2/sandboxes", **{"X-API-Key": gateway.keys["ann"]}).json()[0] == "/v2/sandboxes"
        assert get(box, 49983, "/health").status_code == 401
    assert "not found" in get(box).text

    with Sandbox.create(network={"allow_public_traffic": False, "mask_request_host": "app:${PORT}"}) as box:
        token = {"E2B-Traffic-Access-Token": box.traffic_access_token}
        serve(box)
        eventually(lambda: get(box, **token).is_success)
        seen = {name.lower(): value for name, value in get(box, **token).json()[1].items()}
        assert seen["host"] == "app:8000" and box.traffic_access_token not in str(seen)
        assert get(box).status_code == get(box, **{"E2B-Traffic-Access-Token": "ann.0"}).status_code == 403
        box.pause()
        assert "paused" in get(box, **token).text and not box.is_running()

    with Sandbox.create(network={"expose_localhost_ports": False, "https_ports": [8443, 8001]}) as box:
        box.files.write("both.pem", (site.folder / "key.pem").read_text() + (site.folder / "cert.pem").read_text())
        for where in ("127.0.0.1 8000", "0.0.0.0 8001", "0.0.0.0 8443"):
            serve(box, where)
        box.commands.run("until curl -s localhost:8000 && curl -s localhost:8001; do sleep 0.1; done")
        eventually(lambda: get(box, 8443).is_success)
        assert get(box, 8443, "/" + "x" * 40_000).json()[0] == "/" + "x" * 40_000
        assert "all the sandbox" in get(box).text and "did not answer in HTTPS" in get(box, 8001).text

    with Client(gateway.daemon.socket, tenant="ann") as ann:
        other = ann.call("acquire", detached=True)["sandbox"]
        assert get(Sandbox.connect(other)).status_code == 403
        ann.call("release", sandbox=other)
