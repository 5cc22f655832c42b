"""Commands as agents send them: strings, sessions, and what each has cost."""

import pytest

from sandpool import BadRequest, NotFound, Sandbox, TooLarge


def test_a_string_of_any_length_runs_in_bash_alike(box):
    script = "echo {a,b} $0 $# $LINENO; source /dev/null; cat; ls /proc/self/fd; missing; exit 3"
    short, long = (box.run(f"{script} #{'x' * size}", stdin="in\n") for size in (0, 2_000_000))
    assert short.stdout.startswith("a b /bin/bash 0 1\nin\n") and short.exit_code == 3
    assert (long.stdout, long.stderr, long.exit_code) == (short.stdout, short.stderr, 3)
    source = "print('é $x `y` \\\\')\n" * 20_000
    for runner in (box, box.session()):
        runner.run(f"cat >/tmp/long.py <<'END'\n{source}END\n").check()
        assert box.files.read_text("/tmp/long.py") == source
    with pytest.raises(TooLarge, match="3 MiB"):
        box.run("x" * 4_000_000)


def test_a_session_keeps_its_state_through_every_failure(box):
    with box.session(env={"GIVEN": "given"}) as shell:
        shell.run("cd /usr; plain=1; export shared=2; twice() { echo $1$1; }").check()
        for command, options, code in [
            ("if then", {}, 2),
            ("echo 'unclosed", {}, 2),
            ("cat <<END", {}, 0),
            ("sleep 500; plain=late", {"timeout": 0.3}, 137),
            ("while :; do :; done", {"timeout": 0.3}, 137),
            ("set -e; false; plain=late", {}, 1),
            ("exit 7", {}, 7),
            ("exec true", {}, 0),
            ("kill -9 $$", {}, 137),
            ("read line", {}, 1),
            ("test $PWD$plain = /etc9", {"cwd": "/etc", "env": {"plain": "9"}}, 0),
            ("exit", {"cwd": "/etc", "env": {"plain": "9"}}, 0),
        ]:
            ran = shell.run(command, **options)
            assert (ran.exit_code, ran.timed_out) == (code, "timeout" in options), command
            after = shell.run("echo $PWD $plain $GIVEN $(printenv shared) $(twice a)")
            assert (after.stdout, after.stderr) == ("/usr 1 given 2 aa\n", ""), command
        assert box.session().run("echo $PWD$plain").stdout == "/root\n"
        shell.restart()
        assert shell.run("echo $plain$GIVEN").stdout == "given\n"
    with pytest.raises(NotFound, match="no interpreter or session"):
        shell.run("true")


def test_each_command_of_a_session_has_its_own_streams(box):
    with box.session("named") as shell:
        ran = shell.run(
            "printf out; printf '\\377' >&2; cat; (sleep 0.3; echo late; exec sleep 500) & false", stdin="in"
        )
        assert (ran.stdout, ran.stderr_bytes, ran.exit_code) == ("outin", b"\xff", 1)
        assert shell.run("echo $?; sleep 0.6").stdout == "1\n"
        assert shell.run("sleep 500", timeout=0.2).timed_out
        assert box.session("named").run("kill $! && echo alive").stdout == "alive\n"
        with shell.stream("echo begun; sleep 500") as output:
            assert next(output).text == "begun\n"
        assert shell.run(["echo", "$HOME;"]).stdout == "$HOME;\n"
        with pytest.raises(BadRequest, match="cannot set the variable"):
            shell.run("true", env={"a;b": ""})


def test_checkpoints_and_forks_carry_a_session(client):
    with Sandbox(client=client) as box:
        shell = box.session(user="user")
        shell.run("cd /tmp; word=saved")
        saved = box.checkpoint()
        shell.run("word=later")
        drawn = set()
        for copy in box.fork(2):
            with copy:
                state, numbers = copy.session(shell.name, user="user").run("echo $word $RANDOM$RANDOM").stdout.split()
                drawn.add(numbers)
                assert state == "later"
        box.restore(saved)
        assert (shell.run("echo $PWD $word $USER").stdout, len(drawn)) == ("/tmp saved user\n", 2)
        client.delete_checkpoint(saved)


def test_each_result_says_what_it_cost(box):
    code = (
        "import time; data = b'x' * (80 << 20); start = time.process_time()\nwhile time.process_time() < start + 0.4: 0"
    )
    shell, command = box.session(), ["python3", "-c", code]
    for ran in (box.run(command), shell.run(command), box.spawn(command).wait(), box.run_code(code, reset=True)):
        assert ran.duration_ms >= 390 and ran.cpu_ms >= 390 and ran.peak_memory_bytes >= 80 << 20
    for ran in (box.run("sleep 1"), shell.run("sleep 1"), box.run_code("time.sleep(1)")):
        assert ran.duration_ms >= 1000 and ran.cpu_ms < ran.duration_ms / 2
    assert shell.run("sleep 0").peak_memory_bytes < 80 << 20
