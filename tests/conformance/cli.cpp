// The sandpool command, as a shell script would use it.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

TEST_CASE_METHOD(Terminal, "the CLI passes on streams and arguments and the exit code") {
  CHECK(bash("echo in | sandpool run -e A=1,2 -- sh -c 'cat; echo $A; echo err >&2; exit 7' 2>err; echo $?; cat err") ==
        "in\n1,2\n7\nerr\n");
  CHECK(bash("sandpool run -- printf '%s|' '[a,b]' '' --json --help --") == "[a,b]||--json|--help|--|");
  CHECK(bash("sandpool run ls -d -- /tmp") == "/tmp\n");
  CHECK(bash("sandpool run nope; echo $?") == "nope: command not found\n127\n");
  CHECK_THAT(bash("sandpool run --timeout 0.2 -- sleep 500; echo $?"), Contains("timeout") && Contains("137"));
  CHECK(bash("sandpool run yes | head -1; yes | sandpool run head -1") == "y\ny\n");
  CHECK(bash(R"(sandpool --json run -- printf 'a\377' | grep -o '"stdout[^,]*')") ==
        "\"stdout\":\"a\\ufffd\"\n\"stdout_hex\":\"61ff\"\n");
}

TEST_CASE_METHOD(Terminal, "the CLI saves and forks and shows checkpoints as a tree") {
  CHECK(bash(R"(
    box=$(sandpool acquire)
    step() { sandpool exec -n $box -- sh -c "echo $1 >>/steps" && sandpool checkpoint $box --name $1 >/dev/null; }
    step a; step b; step c
    sandpool restore $box b
    step d
    sandpool checkpoints | sed -E '1d; s/cp-[0-9a-f]+ +([a-z]).*/\1/'
    sandpool pause $box
    sandpool ls | grep -c paused
    sandpool resume $box
    for copy in $(sandpool fork $box -n 2); do sandpool exec -n $copy -- tail -1 /steps; sandpool release $copy; done
    sandpool promote c mine --warm 0
    sandpool rm a b c
    sandpool run -n -t mine -- tail -1 /steps
    sandpool template rm mine
    sandpool run -n -c d -- wc -l /steps
    echo old >file
    sandpool export c file 2>&1 | grep -c not_found
    sandpool import file 2>&1 | grep -c "'file'.*corrupt"
    cat file; ls -A
    sandpool release $box)") == "a\n↳ b\n  ├─ c\n  └─ d\n1\nd\nd\nc\n3 /steps\n1\n1\nold\nfile\n");
}

TEST_CASE_METHOD(Terminal, "the CLI manages a sandbox across commands") {
  const std::string seen = bash(R"(
    box=$(sandpool acquire -e MODE=fast -l job=$'7\e[2J' --ttl 10m)
    sandpool exec $box -- sh -c 'echo $MODE'
    sandpool ls | grep $box
    sandpool stats
    sandpool release $box
    sandpool ls --json
    sandpool exec $box --json -- true; echo $?)");
  CHECK_THAT(seen, Contains("fast\n") && Contains("job=7\\x1b[2J") && Contains("HITS") &&
                       Contains(R"({"sandboxes":[]})") && Contains(R"({"error":{"code":"not_found")") &&
                       Contains("125\n"));
}

TEST_CASE_METHOD(Terminal, "a name or a unique start of an id stands for a sandbox also after a crash") {
  const std::string id = client().call("acquire", {{"name", "web"}, {"detached", true}})["sandbox"].text();
  CHECK_THAT(refusal([&] { client().call("acquire", {{"name", "web"}}); }), Contains("conflict") && Contains("web"));
  for (const char* bad : {"", "a b", "sb-1", "-f", "a:b"})
    CHECK(error_of([&] { client().call("acquire", {{"name", bad}}); }).code == Code::bad_request);
  output_in("web", "echo mine >/mark");
  const std::string copy = client().fork("web").at(0);
  CHECK(listing(copy)["name"].is_nil());
  CHECK_THAT(refusal([&] { client().release("sb-"); }), Contains("conflict") || Contains("not_found"));
  client().release(copy);
  for (const int signal : {SIGKILL, SIGTERM}) {
    restart(signal);
    for (const std::string& word : {std::string("web"), id.substr(0, 4)})
      CHECK(output_in(word, "cat /mark") == "mine\n");
  }
  // A name such as "db" must not come to mean a sandbox whose id starts so.
  CHECK_THAT(refusal([&] { client().release(id.substr(3, 2)); }), Contains("not_found"));
  client().release("web");
  CHECK_THAT(refusal([&] { client().release("web"); }), Contains("not_found"));
  CHECK(client().call("acquire", {{"name", "web"}})["sandbox"].text() != id);
}

TEST_CASE_METHOD(Terminal, "the CLI has the habits of Docker") {
  CHECK(bash(R"sh(
    sandpool acquire --name web -l job=a >/dev/null; other=$(sandpool acquire)
    sandpool ps | grep -c web; sandpool inspect web | grep -c '"name": *"web"'
    server=$(sandpool exec -d web -- sh -c 'trap "echo bye; exit" TERM; echo hello; echo oops >&2; sleep 500 & wait')
    until sandpool logs web 2>&1 | grep -q oops; do :; done
    sandpool ps web | grep -c "^$server .*running.*hello"; sandpool logs web $server 2>/dev/null
    sandpool logs -f web >followed 2>/dev/null & sandpool kill web $server -s TERM; wait; cat followed
    other_process=$(sandpool exec -d web -- sleep 500); sandpool kill web 99999 2>&1 | grep -c 'has the PID 99999'
    sandpool kill web $(sandpool ps web | awk "/^$other_process / { print \$2 }"); sandpool logs -f web $other_process
    echo text | sandpool cp - web:/file; sandpool cp web:/file -
    sandpool release --all -l job=a; test "$(sandpool ls -q)" = $other && echo one left
    sandpool kill ${other:0:9}; sandpool ls -q; sandpool release --all; echo $?
    sandpool acquire --name slow >/dev/null
    script -qec 'sandpool run -n -- sleep 0; sleep 5 | sandpool cp /dev/stdin slow:/file' /dev/null | grep -ac copying
    sandpool release --all)sh") == "1\n1\n1\nhello\nhello\nbye\n1\ntext\none left\n0\n1\n");
}

TEST_CASE_METHOD(Terminal, "each shell completes commands and options and sandboxes") {
  if (!find_program("zsh") || !find_program("fish")) skip("it needs zsh and fish");
  client().call("acquire", {{"name", "webserver"}});
  write_text(work / "type.py", R"(import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[2], sys.argv[2:])
os.write(terminal, sys.argv[1].encode() + b"\nsandpool ins\twebs\t--js\t>found\nexit\n")
try:
    while os.read(terminal, 4096): pass
except OSError: pass
)");
  CHECK(bash(R"sh(export HOME=$PWD TERM=xterm
    try() { rm -f found; timeout 120 python3 type.py "$@"; grep -c webserver found; }
    try 'source <(sandpool completion bash)' bash --norc
    try 'autoload compinit; compinit -u; source <(sandpool completion zsh)' zsh -f
    fish -Nc 'sandpool completion fish | source
      for line in ins "inspect webs" "inspect a --js"; complete -C "sandpool $line" | cut -f1; end')sh") ==
        "1\n1\ninspect\nwebserver\n--json\n");
}

TEST_CASE_METHOD(Terminal, "cp copies folders both ways and follows no link out") {
  CHECK(bash(cat("box=", box(), R"(
    mkdir -p 'src/a b/empty' outside; head -c 1000000 /dev/urandom > 'src/a b/data'; echo 'echo hi' > src/run; chmod 755 src/run
    ln -s ../outside src/link
    sandpool cp src $box:/work && sandpool exec $box -- /work/run
    sandpool cp $box:/work back && diff -r --no-dereference src back && stat -c %a back/run
    echo piped | sandpool cp - $box:note && sandpool cp $box:note - && sandpool cp $box:note back && cat back/note
    sandpool exec $box -- sh -c 'rm /work/link; mkdir /work/link; touch /work/link/planted'
    sandpool cp $box:/work/. back 2>said; echo $?; grep -c "onto the file or link 'link'" said; ls outside
    sandpool cp $box:/nope back/note 2>/dev/null; cat back/note)")) == "hi\n755\npiped\npiped\n125\n1\npiped\n");
}

TEST_CASE_METHOD(Terminal, "the CLI explains itself and its own failures") {
  for (const char* command :
       {"run", "acquire", "exec", "cp", "ls", "release", "stats", "doctor", "shell", "code", "forward", "watch"}) {
    CHECK_THAT(bash(cat("sandpool ", command, " --help")), Contains("Example:") && Contains("--json"));
  }
  CHECK_THAT(bash("sandpool rnu; echo $?"), Contains("did you mean 'run'?") && Contains("125"));
  CHECK_THAT(bash("sandpool run --tiemout 1 -- true"), Contains("unknown option '--tiemout'"));
  CHECK_THAT(bash("sandpool run --timeout soon -- true"), Contains("not a duration"));
  CHECK_THAT(bash("sandpool run"), Contains("no command"));
  CHECK_THAT(bash("sandpool --json rnu"), Contains(R"({"error":)"));
  CHECK_THAT(bash("sandpool release --json sb-0"),
             Contains(R"("failed":[{"sandbox":"sb-0","error":{"code":"not_found")"));
  CHECK_THAT(bash("sandpool acquire >/dev/full; sandpool ls --json"),
             Contains("No space left") && Contains(R"({"sandboxes":[]})"));
  CHECK_THAT(bash("sandpoold --config /dev/null --check --backend kvm; echo $?"),
             Contains("firecracker") && Contains("\n2\n"));
  CHECK_THAT(bash("sandpool ls --socket nowhere"), Contains("start sandpoold"));
  CHECK_THAT(bash("sandpool doctor"), Contains("answers at " + daemon().socket()));
  CHECK_THAT(bash("sandpool doctor --json | grep -o '.check.:.daemon.*'"), Contains("answers at "));
  CHECK_THAT(bash("printf '%s\\n' 'backend = \"qemu\"' 'qemu.binary = \"/nowhere\"' > c.toml; sandpool doctor --config "
                  "c.toml; echo $?"),
             Contains("install the Debian package") && Contains("\n1\n"));
  CHECK_THAT(bash("echo 'sockte = 1' > c.toml; sandpoold --config c.toml; echo $?"),
             Contains("c.toml:1: sockte: unknown key") && Contains("\n1\n"));
}

TEST_CASE_METHOD(Terminal, "stats are shown as tables and live and for Prometheus") {
  output("true");
  CHECK_THAT(bash("sandpool stats"),
             Contains("100.0%") && Contains("FRAMES/WRITE") && Contains("default   exec     1 "));
  CHECK_THAT(bash("sandpool ls"), Contains("CPU TIME") && Contains(" MiB"));
  CHECK_THAT(bash("sandpool stats --watch --interval 50ms --count 3 | grep leased | tail -1"), Contains("██\n"));
  CHECK(bash("sandpool stats --watch --json --interval 50ms --count 2 | wc -l") == "2\n");
  CHECK(bash("sandpool stats --prometheus | grep -E '^sandpool_(hits|exec_seconds_count|machines.*leased)'") ==
        "sandpool_machines{template=\"default\",phase=\"leased\"} 1\nsandpool_hits_total{template=\"default\"} 1\n"
        "sandpool_exec_seconds_count{template=\"default\"} 1\n");
  CHECK(error_of([&] { call("stat", {{"path", "/absent"}}); }).code == Code::not_found);
  call("stat", {{"path", "/"}});
  CHECK(bash("sandpool stats --prometheus | grep '^sandpool_requests.*\"stat\"'") ==
        "sandpool_requests_total{op=\"stat\"} 2\nsandpool_requests_failed_total{op=\"stat\"} 1\n");
  CHECK_THAT(bash("sandpool stats --watch --interval 0"), Contains("at least 50ms"));
}

}  // namespace
}  // namespace sandpool::testing
