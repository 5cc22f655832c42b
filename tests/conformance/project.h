// A daemon, and a small git repository at `repo` to send it.
#pragma once

#include "client/workspace.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {

struct Project : Terminal {
  explicit Project(const std::string& config = "") : Terminal(config + "\ntemplates.default.warm = 1") {
    if (!find_program("git")) skip("it needs git");
    CHECK(bash(R"(echo secret >secret; mkdir 'my, projéct'; ln -s 'my, projéct' repo; cd repo
      git init -q; mkdir -p src/deep old/inner swap gone
      seq 40 >src/list; echo a >src/deep/a; echo b >old/inner/b; echo c >swap/c; echo d >gone/d; echo e >plain
      printf 'no end' >cut; printf 'one\r\ntwo\r\n' >crlf; printf '\0\1\2' >binary; echo x >tool; : >empty
      ln -s "$PWD/../secret" outside; ln -s src/list link; printf '*.pyc\nbuild/\n' >.gitignore
      git add .; git -c user.name=a -c user.email=a@test commit -qm 'The first')")
              .empty());
  }

  std::string acquire_with(const std::string& workspace, Map more = {}) {
    more.emplace_back("workspace", workspace);
    return client().call("acquire", std::move(more))["sandbox"].text();
  }
  void put(const std::string& name, const std::string& archive) {
    client().call("put_workspace", {{"workspace", name}, {"data", Bytes{archive}}});
  }
  std::string sent() { return send_workspace(client(), work / "repo"); }
  size_t times_packed() {
    client().call("ping");
    const std::string log = daemon().log();
    return std::ranges::count_if(split(log, '\n'),
                                 [](auto line) { return line.find("workspace packed") != line.npos; });
  }
};

}  // namespace sandpool::testing
