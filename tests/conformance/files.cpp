// Files.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

TEST_CASE_METHOD(Rig, "a file of any size arrives whole both ways") {
  for (const size_t size : {0, 30'000, 200'000'000}) {
    CAPTURE(size);
    const std::string data = Dice(size).bytes(size);
    write_text(daemon().folder() / "data", data);
    client().write_file(box(), "/work/new folder/data", data);
    CHECK(output("md5sum data", {{"cwd", "/work/new folder"}}) ==
          io::run_tool({.argv = {"/usr/bin/md5sum", "data"}, .folder = daemon().folder().path()}));
    CHECK((client().read_file(box(), "/work/new folder/data") == data));
  }
  CHECK_THAT(refusal([&] {
               call("read_file", {{"path", "/work/new folder/data"}});
             }),
             Contains("too_large") && Contains("stream"));
}

TEST_CASE_METHOD(Rig, "a file fits in one frame up to the limit") {
  const std::string data = Dice(3).bytes(protocol::kLargestInlineFile);
  CHECK(call("write_file", {{"path", "big"}, {"data", Bytes{data}}})["size"].number() == data.size());
  CHECK((call("read_file", {{"path", "/root/big"}})["data"].text() == data));
  CHECK(call("read_file", {{"path", "big"}, {"offset", 5}, {"length", 3}})["data"].text() == data.substr(5, 3));
  CHECK(call("read_file", {{"path", "big"}, {"offset", UINT64_MAX}})["size"].number() == 0);
  CHECK_THAT(call("read_file", {{"path", "/proc/version"}})["data"].text(), Contains("Linux version"));
}

TEST_CASE("a write to a full disk says so and keeps the old file") {
  Rig rig("templates.default = {warm = 1, disk = '32M'}");
  rig.client().write_file(rig.box(), "keep", "old");
  const Error error = error_of([&] { rig.client().write_file(rig.box(), "keep", std::string(40 * kMiB, 'x')); });
  CHECK(error.code == Code::no_space);
  CHECK_THAT(error.message, Contains("'/root/keep': No space left on device"));
  CHECK(rig.output("cat keep; ls -A | grep -c sandpool || true") == "old0\n");
  CHECK(rig.sh("cat /dev/zero > fill").exit_code == 1);
  CHECK(error_of([&] { rig.client().write_file(rig.box(), "keep", std::string(kMiB, 'x')); }).code == Code::no_space);
  rig.call("remove", {{"path", "fill"}});
  rig.client().write_file(rig.box(), "keep", "new");
  CHECK(rig.output("cat keep") == "new");
}

TEST_CASE("files do not count as memory") {
  Rig rig("templates.default = {warm = 0, memory = '128M', warmup = []}");
  CHECK(rig.output("head -c 160M /dev/zero > big; sleep 0.5; stat -c %s big") == cat(160 * kMiB, "\n"));
}

TEST_CASE_METHOD(Rig, "an upload that is cut off leaves the old file") {
  client().write_file(box(), "/tmp/keep", "old");
  const bool half_close = GENERATE(false, true);
  {
    RawClient uploader(daemon());
    uploader.send({{"id", 1}, {"op", "write_file"}, {"sandbox", box()}, {"path", "/tmp/keep"}, {"stream", true}});
    uploader.send({{"id", 2}, {"op", "send"}, {"request", 1}, {"data", "part"}});
    uploader.reply_to(2);
    if (half_close) {
      uploader.half_close();
      CHECK(uploader.reply_to(1)["error"]["code"].text() == "bad_request");
    }
  }
  CHECK(eventually([&] { return output("ls -A /tmp; cat /tmp/keep") == "keep\nold"; }));
}

TEST_CASE_METHOD(Rig, "a rewritten file keeps its mode and owner and links") {
  output("echo old > real; chown user real; chmod 750 real; ln -s real link");
  client().write_file(box(), "link", "#!/bin/sh\necho new");
  CHECK(output("./real; stat -c '%a %U' real; readlink link") == "new\n750 user\nreal\n");
  call("write_file", {{"path", "mine"}, {"data", ""}, {"mode", 0600}, {"user", "user"}});
  CHECK(output("stat -c '%a %U' /home/user/mine") == "600 user\n");
}

TEST_CASE_METHOD(Rig, "folders are made and listed and moved and removed") {
  call("mkdir", {{"path", "a/b"}, {"mode", 0700}});
  call("mkdir", {{"path", "a/b"}});
  client().write_file(box(), "a/odd \n\xff name", "abc");
  call("symlink", {{"path", "a/link"}, {"target", "/etc"}});
  call("move", {{"path", "a"}, {"to", "moved"}});

  std::string seen;
  for (const auto& entry : protocol::from_result<protocol::Listing>(call("list_dir", {{"path", "moved"}})).entries) {
    seen += cat(entry.name, ":", entry.type, ":", entry.target.value_or(""), ";");
  }
  CHECK(seen == "b:dir:;link:symlink:/etc;odd \n\xff name:file:;");
  CHECK(call("stat", {{"path", "moved/b"}})["mode"].number() == 0700);
  CHECK(call("stat", {{"path", "moved/link"}})["type"].text() == "dir");
  CHECK(call("stat", {{"path", "moved/link"}, {"follow", false}})["type"].text() == "symlink");
  call("move", {{"path", "/usr/share/doc"}, {"to", "moved/from the image"}});

  CHECK_THAT(refusal([&] { call("remove", {{"path", "moved"}}); }), Contains("conflict") && Contains("recursive"));
  call("remove", {{"path", "moved/link/"}, {"recursive", true}});
  call("remove", {{"path", "moved"}, {"recursive", true}});
  CHECK(output("ls; ls /etc/passwd") == "/etc/passwd\n");
}

TEST_CASE_METHOD(Rig, "a long listing comes in pages") {
  output("mkdir many; cd many; seq 10000 12499 | xargs touch");
  const auto first = protocol::from_result<protocol::Listing>(call("list_dir", {{"path", "many"}}));
  REQUIRE(first.more);
  const auto rest = protocol::from_result<protocol::Listing>(
      call("list_dir", {{"path", "many"}, {"start_after", first.entries.back().name}}));
  CHECK_FALSE(rest.more);
  CHECK(first.entries.size() + rest.entries.size() == 2500);
  CHECK(rest.entries.back().name == "12499");
}

TEST_CASE_METHOD(Rig, "a file error names its cause and cannot hang the agent") {
  output("mkfifo pipe; ln -s loop loop");
  const auto read = [&](const char* path) { return refusal([&] { call("read_file", {{"path", path}}); }); };
  const auto write = [&](const char* path, Map more = {}) {
    more.insert(more.end(), {{"path", path}, {"data", "x"}});
    return refusal([&] { call("write_file", more); });
  };
  CHECK(read("nope") == "not_found: cannot read '/root/nope': No such file or directory");
  CHECK_THAT(read("/etc"), Contains("is a folder"));
  CHECK_THAT(read(""), Contains("empty"));
  for (const char* path : {"pipe", "/dev/zero"}) {
    CHECK_THAT(read(path), Contains("not a regular file"));
    CHECK_THAT(write(path), Contains("not a regular file"));
  }
  CHECK_THAT(write("/proc/sys/vm/swappiness"), Contains(has_own_kernel() ? "use a command" : "permission_denied"));
  CHECK_THAT(write("loop"), Contains("Too many levels"));
  CHECK_THAT(write("no/folder", {{"parents", false}}), Contains("not_found"));
  CHECK_THAT(write("/etc/passwd", {{"user", "user"}}), Contains("permission_denied"));
  CHECK(error_of([&] { call("read_file", {{"path", "/etc/shadow"}, {"user", "user"}}); }).errno_name == "EACCES");
  CHECK_THAT(refusal([&] { call("remove", {{"path", "//"}, {"recursive", true}}); }), Contains("refusing"));
}

TEST_CASE_METHOD(Rig, "a thousand pipelined file ops all succeed") {
  std::vector<Client::RequestId> reads;
  for (int i = 0; i < 500; ++i) {
    const auto write = submit("write_file", {{"path", cat("f", i)}, {"data", cat(i)}});
    reads.push_back(submit("read_file", {{"path", cat("f", i)}, {"after", write}}));
  }
  size_t right = 0;
  for (size_t i = 0; i < reads.size(); ++i) right += client().wait(reads[i])["data"].text() == cat(i) ? 1 : 0;
  CHECK(right == reads.size());
}

TEST_CASE_METHOD(Rig, "a tree of any depth is removed without following links or mounts") {
  output(R"(mkdir -p tree/a/b tree/c kept; touch tree/a/b/f tree/c/f kept/f; ln -s /root/kept tree/a/link; cd tree
            python3 -c 'import os
for _ in range(2500): os.mkdir("d"); os.chdir("d")')");
  call("remove", {{"path", "tree"}, {"recursive", true}});
  CHECK(output("ls; ls kept") == "kept\nf\n");
  if (!has_own_kernel()) return;  // nothing can be mounted
  output("mkdir -p outer/mounted; mount --bind kept outer/mounted");
  CHECK(error_of([&] { call("remove", {{"path", "outer"}, {"recursive", true}}); }).errno_name == "EBUSY");
  CHECK(output("ls; ls kept") == "kept\nouter\nf\n");
}

TEST_CASE_METHOD(Rig, "an overlong name is refused and the sandbox lives") {
  const std::string name(3 * kMiB, '\x01');
  CHECK(error_of([&] { call("mkdir", {{"path", name}}); }).code == Code::too_large);
  CHECK(error_of([&] { call("stat", {{"path", "."}, {"user", name}}); }).code == Code::too_large);
  CHECK(error_of([&] { sh("true", {{"cwd", name}}); }).may_have_started == false);
  CHECK(output("echo here") == "here\n");
}

}  // namespace
}  // namespace sandpool::testing
