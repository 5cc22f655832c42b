// A folder of the host's in a sandbox, and the patch that comes back.
#include <fcntl.h>

#include <thread>

#include "tests/conformance/project.h"
#include "tests/support/tar.h"

namespace sandpool::testing {
namespace {

TEST_CASE_METHOD(Project, "a workspace lasts through a crash although it has been deleted") {
  const std::string name = sent();
  const std::string id = acquire_with(name);
  output_in(id, "echo f >>plain");
  client().call("delete_workspace", {{"workspace", name}});
  restart(SIGKILL);
  client().call("reclaim", {{"sandbox", id}});
  const std::string copy = client().fork(id).at(0);
  if (has_own_kernel()) output_in(copy, "sync; echo 3 >/proc/sys/vm/drop_caches");  // so that it needs its disk
  CHECK(output_in(copy, "pwd; cat plain src/deep/a") == "/workspace\ne\nf\na\n");
  CHECK_THAT(client().call("diff", {{"sandbox", id}})["data"].text(), Contains("+f\n"));
}

TEST_CASE_METHOD(Project, "a workspace is the folder and nothing else and is packed once") {
  CHECK(bash("for i in 1 2 3; do sandpool run -n --workspace repo -- cat plain & done; wait") == "e\ne\ne\n");
  bash("git -C repo log");
  REQUIRE(daemon().settle());
  const Value warm = client().call("acquire", {{"workspace", sent()}, {"user", "user"}});
  CHECK(warm["warm"].flag());
  const std::string id = warm["sandbox"].text();
  CHECK(
      output_in(id, "pwd; git log --format=%s; git status -s; ! cat outside; stat -c %U . src/list; echo f >>plain") ==
      "/workspace\nThe first\nuser\nuser\n");
  CHECK(client().read_file(id, "plain") == "e\nf\n");
  CHECK(client().call("run_code", {{"sandbox", id}, {"code", "print(open('cut').read())"}})["stdout"].text() ==
        "no end\n");

  const std::string reader = acquire_with(sent(), {{"read_only", true}, {"cwd", "src"}});
  CHECK_THAT(output_in(reader, "cat ../plain; stat -c %U list; ! touch new list 2>&1"),
             StartsWith("e\nroot\n") && Contains("Read-only"));
  CHECK(client().call("diff", {{"sandbox", reader}})["data"].text().empty());
  CHECK(read_text(work / "repo/plain") == "e\n");
  CHECK(output_in(reader, "stat -c %Y list") == bash("stat -c %Y repo/src/list"));
  CHECK(times_packed() == 1);

  CHECK(bash("touch -r repo/plain then; echo E >repo/plain; touch -r then repo/plain; "
             "sandpool run -n --workspace repo -- cat plain") == "E\n");
  CHECK_THAT(refusal([&] { call("diff"); }), Contains("not_found") && Contains("no workspace"));
  CHECK_THAT(bash("sandpool run --workspace secret true; sandpool run --read-only true"),
             Contains("Not a directory") && Contains("--workspace"));
}

TEST_CASE_METHOD(Project, "git applies the patch of every kind of change in a workspace") {
  CHECK(bash(R"sh(
    box=$(sandpool acquire --workspace repo)
    sandpool exec -n $box -- bash -ec '
      sed -i "1d; s/^9$/nine/; s/^16$/sixteen/; 30a more" src/list; printf " now\n" >>cut; printf "3\r\nend" >>crlf
      head -c 70000 /dev/urandom >binary; chmod +x tool; rm empty plain link; : >new-empty; touch src/deep/a
      mkdir plain; echo in >plain/in; ln -s plain link; rm -r gone; echo file >gone; rm outside; echo file >outside
      rm -r swap; mv old swap; echo odd >"$(printf "a \"b\"\té\n\377")"; echo "-- x" >"with space"
      head -c 5000000 /dev/zero | tr "\0" x >large; mkdir build; echo no | tee build/out x.pyc >.git/extra
      mkfifo pipe; mkdir hollow'
    sandpool diff $box >patch
    sandpool diff $box --ignored | grep -c '^+no$'
    grep -c '^@@' patch; grep -c src/deep patch
    git -C repo apply --whitespace=nowarn ../patch
    describe='find . -name .git -prune -o -name build -prune -o ! -name "*.pyc" ! -type d ! -type p -printf "%p %y %l " \
      \( -type f -executable -printf x -o -true \) \( -type f -exec md5sum {} \; -o -printf "\n" \) | LC_ALL=C sort'
    diff -a <(cd repo; bash -c "$describe") <(sandpool exec -n $box -- bash -c "$describe")
    sandpool release $box)sh") == "2\n17\n0\n");
}

TEST_CASE_METHOD(Project, "the patch of a workspace is right for seeded edits") {
  Dice dice(7);
  const auto lines = [&](size_t count) {
    std::string text;
    while (count-- > 0) text += cat(dice.below(5), "\n");
    return text;
  };
  TarEntries after;
  for (int i = 0; i < 60; ++i) {
    std::string text = lines(dice.below(60)) + (dice.below(4) == 0 ? "end" : "");
    write_text(work / cat("repo/file", i), text);
    for (size_t edits = dice.below(5); edits > 0; --edits)
      text.replace(dice.below(text.size() + 1), dice.below(8), lines(dice.below(4)));
    after.push_back({cat("file", i), text});
  }
  for (const size_t count : {5'000, 30'000}) {  // too far apart to match in one go, and to match at all
    write_text(work / cat("repo/long", count), lines(count));
    after.push_back({cat("long", count), lines(count)});
  }
  const std::string id = acquire_with(sent());
  client().call("exec", {{"sandbox", id}, {"argv", Array{"tar", "-xm"}}, {"stdin", Bytes{tar_of(after)}}});
  write_text(work / "patch", client().call("diff", {{"sandbox", id}})["data"].text());
  CHECK(bash("git -C repo apply --whitespace=nowarn ../patch").empty());
  for (const TarEntry& file : after) CHECK(read_text(work / ("repo/" + file.path)) == file.data);
}

TEST_CASE_METHOD(Project, "checkpoints carry a workspace that the daemon has dropped") {
  const std::string name = sent();
  const std::string id = acquire_with(name, {{"user", "user"}});
  output_in(id, "echo f >>plain");
  const std::string saved = client().checkpoint(id).checkpoint;
  client().call("delete_workspace", {{"workspace", name}});
  CHECK_THAT(refusal([&] { acquire_with(name); }), Contains("not_found") && Contains("put_workspace"));
  const auto check_whole = [&](const std::string& one) {
    CHECK(output_in(one, "cat plain old/inner/b; stat -c %U cut") == "e\nf\nb\nuser\n");
    CHECK_THAT(client().call("diff", {{"sandbox", one}})["data"].text(), EndsWith(" e\n+f\n"));
    client().release(one);
  };
  check_whole(client().fork(id).at(0));
  restart(SIGKILL);
  client().restore(box(), saved);
  check_whole(box());
  client().call("promote", {{"checkpoint", saved}, {"template", "project"}, {"warm", 0}});
  check_whole(client().call("acquire", {{"template", "project"}})["sandbox"].text());
  client().call("delete_template", {{"template", "project"}});
  if (has_own_kernel())
    check_whole(client().call("acquire", {{"checkpoint", saved}, {"from_disk", true}})["sandbox"].text());
  CHECK_THAT(refusal([&] {
               acquire_with(sent(), {{"checkpoint", saved}});
             }),
             Contains("conflict") && Contains("already"));
}

TEST_CASE("a workspace is bounded and whole and its owner's alone") {
  Project rig(cat("workspaces = {size = '1MiB', max = 2}\nproxy_uids = [", getuid(), "]"));
  const std::string archive =
      tar_of({{"a/b/file", "text", S_IFREG | S_ISUID | 0711}, hard_link_entry("twin", "a/b/file")});
  for (const std::string& bad :
       {std::string(), std::string(4096, 'x'), archive.substr(0, 1024), tar_of({{"a", "b"}}, true)})
    CHECK_THAT(refusal([&] { rig.put("bad", bad); }), Contains("bad_request") && Contains("tar archive"));
  write_text(rig.work / "repo/large", std::string(3 * kMiB, 'x'));
  CHECK_THAT(refusal([&] { rig.sent(); }), Contains("too_large") && Contains("workspaces.size"));

  for (const char* name : {"one", "two", "two", "three"}) rig.put(name, archive);
  CHECK(error_of([&] { rig.client().call("find_workspace", {{"workspace", "one"}}); }).code == Code::not_found);
  CHECK(error_of([&] { rig.acquire_with("two", {{"tenant", "other"}}); }).code == Code::not_found);
  CHECK_THAT(refusal([&] { rig.acquire_with("two", {{"user", "nobody-here"}}); }), Contains("nobody-here"));
  CHECK(rig.output_in(rig.acquire_with("two"), "cat twin; stat -c %a a/b/file") == "text711\n");
}

TEST_CASE_METHOD(Project, "a file that was there only while a workspace was packed is not in later sandboxes") {
  send_workspace(client(), work / "repo", [&] { write_text(work / "repo/passing", ""); });
  unlink((work / "repo/passing").c_str());
  CHECK(output_in(acquire_with(sent()), "ls -d p*") == "plain\n");
}

TEST_CASE_METHOD(Project, "requests on a workspace are bounded and can be cancelled at any step") {
  std::vector<Client::RequestId> puts(17);
  for (size_t i = 0; i < puts.size(); ++i)
    puts[i] = client().submit("put_workspace", {{"workspace", cat(i)}, {"stream", true}});
  CHECK(error_of([&] { client().wait(puts.back()); }).code == Code::overloaded);
  puts.pop_back();
  for (const auto put : puts) client().call("cancel", {{"request", put}});
  for (const auto put : puts) CHECK(error_of([&] { client().wait(put); }).code == Code::cancelled);

  const std::string name = sent();
  for (int pings = 0; pings < 200; pings = 4 * pings + 1) {
    REQUIRE(daemon().settle());
    Client leaving = daemon().connect();
    leaving.submit("acquire", {{"workspace", name}});
    for (int i = 0; i <= pings; ++i) leaving.call("ping");
  }
  CHECK(daemon().settle());
}

TEST_CASE_METHOD(Project, "no link is followed out of a workspace that changes while it is read") {
  bash(
      "mkdir private repo/real; echo secret >private/a; echo own | tee repo/real/a >repo/file; "
      "ln -s ../private repo/other; ln -s ../secret repo/file-link");
  const Fd folder = open_file(work / "repo", O_RDONLY);
  const std::jthread swapper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      renameat2(folder.get(), "real", folder.get(), "other", RENAME_EXCHANGE);
      renameat2(folder.get(), "file", folder.get(), "file-link", RENAME_EXCHANGE);
    }
  });
  bash("rm -rf repo/.git repo/outside");
  std::string last;
  for (int round = 0; round < 12; ++round) last = sent();
  CHECK(output_in(acquire_with(last), "! grep -r secret . && cat plain") == "e\n");
  CHECK(bash(cat("cd '", daemon().folder().path(), "'; grep -rlaP '(?<!/)secret\\b' state/checkpoints")).empty());
}

TEST_CASE_METHOD(Project, "the example reviews a repository in a workspace that it can only read") {
  CHECK_THAT(
      bash(
          R"(echo '# TODO: more' >repo/notes; git -C repo add notes; "$SOURCE/examples/review/run" repo; echo exit $?)"),
      Contains("The first") && Contains("notes:1:# TODO") && Contains("Read-only") && Contains("exit 0"));
}

}  // namespace
}  // namespace sandpool::testing
