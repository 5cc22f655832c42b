// Copies of a sandbox share no secrets, and neither do its users.
#include <fcntl.h>

#include <set>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// For each line that comes to the pipe NAME.ask, it writes a line of what its generators give to NAME.answer.
constexpr std::string_view kPythonDrawer = R"py(
import ctypes, ssl, sys
from concurrent.futures import ThreadPoolExecutor
crypto, thread = ctypes.CDLL("libcrypto.so.3"), ThreadPoolExecutor(1)
def secret():
    out = ctypes.create_string_buffer(16)
    assert crypto.RAND_priv_bytes(out, 16) == 1
    return out.raw
while open(sys.argv[1] + ".ask").read():
    drawn = ssl.RAND_bytes(16), secret(), thread.submit(ssl.RAND_bytes, 16).result()
    with open(sys.argv[1] + ".answer", "w") as answer:
        print(*(one.hex() for one in drawn), file=answer)
)py";

constexpr std::string_view kNodeDrawer = R"js(
const crypto = require("crypto"), fs = require("fs"), name = process.argv[2];
(async () => {
  while (fs.readFileSync(name + ".ask").length) {
    const pooled = await require("util").promisify(crypto.randomBytes)(16);
    const drawn = [crypto.randomBytes(16), crypto.createECDH("prime256v1").generateKeys(), pooled];
    fs.writeFileSync(name + ".answer", drawn.map((one) => one.toString("hex")).join(" ") + "\n");
  }
})();
)js";

std::string start_drawer(const std::string& name, const std::string& program) {
  return cat("cd /tmp; mkfifo ", name, ".ask ", name, ".answer; ", program, " ", name, " >/dev/null 2>&1 & ");
}

std::string draw_from(const std::string& name) { return cat("echo >/tmp/", name, ".ask; cat /tmp/", name, ".answer;"); }

/// All that some sandboxes have drawn.
struct Draws {
  void add(const std::string& output) {
    for (const std::string_view line : split(trim(output), '\n')) {
      for (const std::string_view word : split(line, ' ')) different.emplace(word);
    }
  }

  std::set<std::string> different;
};

TEST_CASE("copies share no state of OpenSSL") {
  Rig rig(cat("[templates.default]\nwarm = 0\nwarmup = ['''cat >/drawer.py <<'END'", kPythonDrawer, "END\n''', '''",
              start_drawer("early", "python3 /drawer.py"), draw_from("early"), "''']"));
  Draws draws;
  draws.add(rig.output(draw_from("early")));
  const std::string twin = rig.client().acquire().sandbox;
  draws.add(rig.output_in(twin, draw_from("early")));
  rig.client().release(twin);
  CHECK(draws.different.size() == 2 * 3);

  // With its C library under another name, nothing is known of where a process keeps small blocks.
  rig.output(start_drawer("users", "python3 /drawer.py"), {{"user", "user"}});
  rig.output("cp /lib/x86_64-linux-gnu/libc.so.6 /other.so; " +
             start_drawer("other", "LD_PRELOAD=/other.so python3 /drawer.py"));
  const std::string draw = cat(draw_from("early"), draw_from("other"), "su user -c '", draw_from("users"), "'");
  rig.output(draw);
  draws = {};
  const std::string saved = rig.client().checkpoint(rig.box()).checkpoint;
  draws.add(rig.output(draw));
  rig.client().restore(rig.box(), saved);
  draws.add(rig.output(draw));
  CHECK(draws.different.size() == 2 * 9);

  rig.call("pause");
  for (const std::string& copy : rig.client().fork(rig.box(), 2)) draws.add(rig.output_in(copy, draw));
  rig.call("resume");
  draws.add(rig.output(draw));
  CHECK(draws.different.size() == 5 * 9);
}

TEST_CASE_METHOD(Rig, "copies share no state of the OpenSSL inside Node") {
  protocol::Create file;
  file.path = "/node";
  file.mode = 0755;
  const auto has_node_that_runs = [&](std::string_view folder) {
    const std::string node = cat(folder, "/node");
    if (access(node.c_str(), X_OK) != 0) return false;
    client().upload(box(), file, open_file(node, O_RDONLY).get());
    return sh("/node --version").exit_code == 0;
  };
  const std::string path = environment("PATH");
  if (std::ranges::none_of(split(path, ':'), has_node_that_runs))
    skip("this host has no Node.js with its libraries built in, to copy into a sandbox");
  client().write_file(box(), "/drawer.js", kNodeDrawer);
  output(start_drawer("node", "UV_THREADPOOL_SIZE=1 /node /drawer.js") + draw_from("node"));
  Draws draws;
  const std::string copy = client().fork(box()).at(0);
  for (const std::string& one : {box(), copy}) draws.add(output_in(one, draw_from("node")));
  CHECK(draws.different.size() == 2 * 3);
}

TEST_CASE_METHOD(Rig, "a copy looks like a fork to BoringSSL and keeps all other memory") {
  // The last page is as OpenSSL leaves a generator that it has freed, with a number of the program's in it.
  client().write_file(box(), "/pages.py", R"py(
import contextlib, mmap, struct
limits = struct.pack("8Q", 256, 1 << 16, 32, 2**31 - 1, 16, 2**31 - 1, 2**31 - 1, 2**31 - 1)
pages, fences = [], []
for wiped, data in (True, b"\1"), (True, b"\1secret"), (False, b"\1"):
    pages.append(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE))
    fences.append(mmap.mmap(-1, 4096))
    with contextlib.suppress(OSError):
        pages[-1].madvise(18 if wiped else mmap.MADV_DONTFORK)
    pages[-1].write(data)
freed = bytearray(struct.pack("100Q", *[31000] * 100) + limits)
while open("/tmp/pages.ask").read():
    with open("/tmp/pages.answer", "w") as answer:
        print(*(page[0] for page in pages), *set(struct.unpack_from("100Q", freed)), file=answer)
)py");
  CHECK(output(start_drawer("pages", "python3 /pages.py") + draw_from("pages")) == "1 1 1 31000\n");
  // gVisor has no such pages, so there BoringSSL reads from the kernel each time.
  CHECK(output_in(client().fork(box()).at(0), draw_from("pages")) ==
        (has_own_kernel() ? "0 1 1 31000\n" : "1 1 1 31000\n"));
}

TEST_CASE_METHOD(Rig, "no process runs in a copy before it is distinct and none notices the wait") {
  // Each counts until its sandbox has another name. One has left its cgroup, and one is the job of a shell.
  client().write_file(box(), "/count", R"sh(
    read first </etc/hostname; : >/tmp/$1.began
    while read now </etc/hostname && [ $now = $first ]; do n=$((n + 1)); done
    echo $n >/tmp/$1.new; mv /tmp/$1.new /tmp/$1)sh");
  output(R"sh(exec >/dev/null 2>&1; cd /tmp
    sh -c 'echo $$ >/sys/fs/cgroup/cgroup.procs; exec sh /count outside' &
    bash -mc 'sh /count job; echo $? >status' &
    until [ -e outside.began -a -e job.began ]; do sleep 0.05; done)sh");
  const Value stopped = call("spawn", {{"argv", Array{"sleep", "500"}}});
  output(cat("kill -STOP ", stopped["pid"].number()));

  // Commands that come while it is being saved must wait, and not be lost.
  const auto saving = submit("checkpoint");
  while (!client().done(saving)) CHECK(output("echo here") == "here\n");
  protocol::Acquire terms;
  terms.checkpoint = client().wait(saving)["checkpoint"].text();
  client().release(box());

  std::set<std::string> counts;
  for (int i = 0; i < 3; ++i) {
    const std::string copy = client().acquire(terms).sandbox;
    counts.insert(output_in(copy, "cd /tmp; until [ -s outside -a -s status ]; do sleep 0.05; done; cat outside job"));
    CHECK(output_in(copy, cat("cat /tmp/status; ps -o state= ", stopped["pid"].number())) == "0\nT\n");
    client().release(copy);
  }
  CHECK(counts.size() == 1);
}

TEST_CASE("an after_copy that hangs is reported with its output") {
  Rig rig(R"(limits.start_timeout = "8s"
    templates.default = {warm = 0, after_copy = '! [ -e /stuck ] || { echo waiting for it; sleep 99; }'})");
  rig.output(": >/stuck");
  CHECK_THAT(refusal([&] { rig.client().fork(rig.box()); }),
             Contains("limits.start_timeout") && Contains("its last output: waiting for it"));
}

TEST_CASE("after_copy runs in each copy before it is handed out") {
  Rig rig(R"([templates.default]
    warm = 0
    env = {WHOSE = "template's"}
    after_copy = 'sleep 0.2; ! [ -e /tmp/bad ] || { echo no more; exit 3; }; echo $WHOSE $USER $(hostname) >>/ran')");
  Client& client = rig.client();
  protocol::Acquire terms;
  terms.user = "user";
  terms.env = {{"WHOSE", "lease's"}};
  terms.detached = true;
  const std::string first = client.acquire(terms).sandbox;
  const auto lines = [](std::initializer_list<std::string> sandboxes) {
    std::string text;
    for (const std::string& one : sandboxes) text += cat("template's root ", one, "\n");
    return text;
  };
  const auto ran_in = [&](const std::string& sandbox) { return client.read_file(sandbox, "/ran"); };
  CHECK(ran_in(first) == lines({first}));
  const std::string saved = client.checkpoint(first).checkpoint;
  const std::string forked = client.fork(first).at(0);
  CHECK(ran_in(forked) == lines({first, forked}));
  client.release(forked);
  client.restore(first, saved);
  CHECK(ran_in(first) == lines({first, first}));
  client.call("promote", {{"checkpoint", saved}, {"template", "promoted"}, {"warm", uint64_t{0}}});

  rig.output_in(first, ": >/tmp/bad");
  CHECK_THAT(error_of([&] { client.fork(first); }).message,
             Contains("the after_copy command") && Contains("exited with code 3: no more") && !Contains("from_disk"));

  rig.restart(SIGTERM);
  CHECK(rig.client().read_file(first, "/ran") == lines({first, first}));  // one that wakes is no copy
  rig.client().release(first);
  protocol::Acquire from_checkpoint;
  from_checkpoint.checkpoint = saved;
  protocol::Acquire from_promoted;
  from_promoted.template_name = "promoted";
  for (const protocol::Acquire& from : {from_checkpoint, from_promoted}) {
    const std::string copy = rig.client().acquire(from).sandbox;
    CHECK(rig.client().read_file(copy, "/ran") == lines({first, copy}));
  }
}

TEST_CASE_METHOD(Rig, "one user cannot read the variables of another's commands") {
  std::set<uint64_t> pids;
  for (const std::string user : {"root", "4242", "user"}) {
    const Map actor{{"user", user}, {"env", Map{{"SECRET", "of-" + user}}}};
    const uint64_t pid = call("spawn", shell("echo $$ >/tmp/" + user + "; sleep 500; :", actor))["pid"].number();
    CHECK(output(cat("until [ -s /tmp/", user, " ]; do sleep 0.05; done; cat /tmp/", user)) == cat(pid, "\n"));
    pids.insert(pid);
  }
  CHECK(pids.size() == 3);
  const std::string look = R"(cat /proc/*/environ /proc/*/task/*/environ /proc/*/root/proc/*/environ /proc/*/cmdline \
    /proc/*/cwd/../../proc/*/environ 2>/dev/null | grep -ao 'SECRET=of-[a-z0-9]\+' | sort -u)";
  CHECK(output(look) == "SECRET=of-4242\nSECRET=of-root\nSECRET=of-user\n");
  CHECK(output(look, {{"user", "user"}}) == "SECRET=of-user\n");
  CHECK(output(look, {{"user", "4243"}}).empty());

  const std::string roots(trim(output("ln -s /proc/$(cat /tmp/root)/environ /tmp/link; cat /tmp/root")));
  for (const std::string& path : {cat("/proc/", roots, "/environ"), cat("/proc/", roots, "/task/", roots, "/environ"),
                                  cat("/proc/", roots, "/mem"), cat("/proc/self/mem"), cat("/tmp/link")}) {
    CAPTURE(path);
    CHECK(error_of([&] { call("read_file", {{"path", path}, {"user", "user"}}); }).code == Code::permission_denied);
  }

  // In all else the users are in one machine.
  const std::string identity = "cat /proc/sys/kernel/random/boot_id /etc/hostname";
  CHECK(output(identity, {{"user", "user"}}) == output(identity));
  for (int uid = 5000; uid < 5040; ++uid) CHECK(output("id -u", {{"user", cat(uid)}}) == cat(uid, "\n"));
  CHECK(output("pgrep -u user -c sleep", {{"user", "user"}}) == "1\n");
  output("kill -9 -1");
  CHECK(eventually([&] { return !runs("sleep"); }));
  CHECK(output("id -un", {{"user", "user"}}) == "user\n");
}

TEST_CASE("a user sees a workspace that comes after its first command") {
  Terminal terminal("templates.default = {warm = 1, user = 'user', warmup = ['true']}");
  CHECK_THAT(terminal.bash("echo found >file; sandpool run --workspace . -- cat file"), Contains("found\n"));
}

}  // namespace
}  // namespace sandpool::testing
