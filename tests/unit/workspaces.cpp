// What `diff` leaves out.
#include "guest/workspace/ignores.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

TEST_CASE("ignore files mean what they do to git") {
  sandpool::guest::workspace::Ignores ignores;
  ignores.add("", "\xef\xbb\xbf*.log\r\n# note\n!keep.log\nbuild/\n/top\ndoc/*.txt\na/**/z\nall/**\n\\#odd  \n/\n");
  ignores.add("sub/", "!again.log\n/only");
  for (const char* path : {"x.log", "deep/er/x.log", "top", "doc/a.txt", "a/z", "a/b/c/z", "all/x", "#odd", "sub/only"})
    CHECK(ignores.covers(path, false));
  for (const char* path : {"keep.log", "sub/again.log", "build", "sub/top", "doc/more/a.txt", "sub/doc/a.txt", "all",
                           "# note", "only", "sub/x/only"})
    CHECK_FALSE(ignores.covers(path, false));
  CHECK(ignores.covers("sub/build", true));
}

}  // namespace
}  // namespace sandpool::testing
