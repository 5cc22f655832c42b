// Git's patterns, and the remotes that a sandbox may see.
#include "client/workspace/git_config.h"
#include "core/ignores.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

bool covers_path(Ignores ignores, std::string_view path, bool is_folder = false) {
  const auto names = split(path, '/');
  for (size_t at = 0; at + 1 < names.size(); ++at) {
    ignores = ignores.inside(std::string(names[at]));
    if (names[at] == "sub") ignores.add("!again.log\n/only");
  }
  return ignores.covers(std::string(names.back()), is_folder);
}

TEST_CASE("ignore files mean what they do to git") {
  Ignores ignores;
  ignores.add("\xef\xbb\xbf*.log\r\n# note\n!keep.log\nbuild/\n/top\ndoc/*.txt\na/**/z\nall/**\n\\#odd  \n/\nend\\ \n");
  for (const char* path :
       {"x.log", "deep/er/x.log", "top", "doc/a.txt", "a/z", "a/b/c/z", "all/x", "#odd", "sub/only", "end "})
    CHECK(covers_path(ignores, path));
  for (const char* path : {"keep.log", "sub/again.log", "build", "sub/top", "doc/more/a.txt", "sub/doc/a.txt", "all",
                           "# note", "only", "sub/x/only", "end"})
    CHECK_FALSE(covers_path(ignores, path));
  CHECK(covers_path(ignores, "sub/build", true));
  CHECK(ignores.inside("doc").text() == "*.log\n!keep.log\nbuild/\n/*.txt\n\\#odd\nend\\ \n");
}

TEST_CASE("a pattern with many double stars stays small in deep folders") {
  Ignores ignores;
  ignores.add("**/a/**/a/**/a/**/b");
  for (int depth = 0; depth < 20; ++depth) ignores = ignores.inside("a");
  CHECK(std::ranges::count(ignores.text(), '\n') == 4);
  CHECK(ignores.covers("b", false));
}

TEST_CASE("a remote's address loses its credentials") {
  for (const char* url : {"https://h.test/a.git", "git@h.test:a.git", "ssh://git@[::1]:22/a", "../my folder", "."})
    CHECK(git::without_credentials(url) == url);
  for (const char* url : {"https://token@h.test/a", "https://me:p@ss@h.test/a", "https://h.test/a?token=x#y"})
    CHECK(git::without_credentials(url) == "https://h.test/a");
  for (const char* url : {"https://me:p/ss@h.test/a", "https://me:p#s/s@h.test/a", "ext::ssh -i key h.test"})
    CHECK_FALSE(git::without_credentials(url).has_value());
}

}  // namespace
}  // namespace sandpool::testing
