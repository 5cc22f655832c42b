"""The TypeScript SDK. Its tests of clusters, desktops and repositories are beside the Python SDK's."""

import re
import signal
import subprocess

from harness import SOURCE, Daemon, eventually


def test_the_sdk(typescript, gateway, daemon):
    typescript.run_tests("sdk", SANDPOOL_SOCKET=daemon.socket)


def test_the_manual_is_strictly_typed_and_its_first_examples_run(typescript, daemon):
    pages = [SOURCE / "README.md", SOURCE / "docs/typescript.md"]
    examples = [re.findall(r"```ts\n(.*?)```", page.read_text(), re.DOTALL) for page in pages]
    files = [typescript.compile(f"page{n}", "".join(all), "--strict") for n, all in enumerate(examples)]
    assert all("42" in typescript.check_output("node", file, SANDPOOL_SOCKET=daemon.socket) for file in files)


def test_an_idle_client_lets_its_process_end_and_its_sandboxes_go(typescript, daemon):
    code = "const box = await Sandbox.create(); box.stream('sleep 999'); console.log((await box.run('true')).ok)"
    assert typescript.evaluate(code, SANDPOOL_SOCKET=daemon.socket) == "true\n"
    eventually(lambda: daemon.count("leased") == 0)


def test_sandboxes_are_reclaimed_after_a_crash(typescript):
    code = """const box = await Sandbox.create({client: new Client({socket: process.argv[1]})})
        const [copy] = await box.fork()
        await box.run("echo; sleep 999", {onStdout: () => console.log("running")})
            .catch((error) => console.log(error.code, error.mayHaveStarted))
        for await (const line of process.stdin) console.log((await copy.run("echo on")).stdout.trim())"""
    with Daemon() as daemon:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*typescript.command(code), daemon.socket], cwd=typescript.folder, **pipes) as node:
            assert node.stdout.readline() == "running\n"
            daemon.stop(signal.SIGKILL)
            assert node.stdout.readline() == "unavailable true\n"
            daemon.start()
            eventually(lambda: daemon.cli("--json", "ls").stdout.count('"reclaim_ms":null') == 2)
            assert node.communicate("\n")[0] == "on\n"
