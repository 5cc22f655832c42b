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


def test_sandboxes_are_reclaimed_after_a_crash_also_one_that_came_while_the_event_loop_was_blocked(typescript):
    code = """const box = await Sandbox.create({client: new Client({socket: process.argv[1]})})
        const { readSync, writeSync } = await import("node:fs")
        const told = new Promise((resolve) => process.once("SIGUSR2", resolve) && setTimeout(resolve, 120_000))
        const [copy] = await box.fork()
        await box.run("echo; sleep 999", {onStdout: () => console.log("running")})
            .catch((error) => console.log(error.code, error.mayHaveStarted))
        await told
        console.log((await copy.run("echo on")).stdout.trim())

        const cut = box.run("echo; sleep 999").catch((error) => error.mayHaveStarted)
        writeSync(1, "blocked\\n"); readSync(0, Buffer.alloc(1))
        console.log((await copy.run("cat >>file; cat file", {stdin: ["on", "ce"]})).stdout, await cut)
        console.log((await box.info()).reclaimMs); process.exit()"""
    with Daemon() as daemon:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*typescript.command(code), daemon.socket], cwd=typescript.folder, **pipes) as node:
            assert node.stdout.readline() == "running\n"
            daemon.stop(signal.SIGKILL)
            assert node.stdout.readline() == "unavailable true\n"
            daemon.start()
            eventually(lambda: daemon.cli("--json", "ls").stdout.count('"reclaim_ms":null') == 2)
            node.send_signal(signal.SIGUSR2)
            assert [node.stdout.readline(), node.stdout.readline()] == ["on\n", "blocked\n"]
            daemon.stop(signal.SIGKILL)
            daemon.start()
            assert node.communicate("\n")[0] == "once true\nundefined\n"
