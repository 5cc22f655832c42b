// Sizes, durations and text, as people write and read them.
#include "core/units.h"

#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

TEST_CASE("sizes and durations parse as people write them") {
  for (const char* text : {"512M", "512MiB", "512 mb", "0.5G", "524288K"}) CHECK(parse_size(text) == 512 * kMiB);
  for (const char* text : {"", "512", "-1M", "M", "1e9M", "nanM", "99999999999T", "1,5G"})
    CHECK_FALSE(parse_size(text));
  CHECK(parse_duration("250ms") == Millis(250));
  CHECK(parse_duration("2h") == Millis(7'200'000));
  CHECK_FALSE(parse_duration("366d"));
  CHECK(format_duration(Millis(1500)) == "1.5s");
}

TEST_CASE("untrusted text cannot drive a terminal") {
  CHECK(printable("…\xe2\x80\xae") == "…\\xe2\\x80\\xae");  // NOLINT(misc-misleading-bidirectional)
  CHECK(printable("é\x1b[2J\n\xff\xc2\x9b") == "é\\x1b[2J\\n\\xff\\xc2\\x9b");
  for (const char* text : {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82"}) CHECK_FALSE(is_utf8(text));
  CHECK(is_utf8("a€\xf0\x9f\x98\x80"));
  CHECK(quote(std::string(100'000, 'x')).size() < 300);
}

}  // namespace
}  // namespace sandpool::testing
