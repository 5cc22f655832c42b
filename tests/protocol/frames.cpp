// Values, frames and typed messages.
#include "protocol/frames.h"
#include "protocol/ops/commands.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using namespace protocol;
using namespace std::string_literals;

Value random_value(Dice& dice, int depth);

Map random_map(Dice& dice, int depth) {
  Map map;
  for (size_t left = dice.below(5); left > 0; --left) map.emplace_back(cat("key", left), random_value(dice, depth + 1));
  return map;
}

Value random_value(Dice& dice, int depth) {
  switch (dice.below(depth < 4 ? 8 : 6)) {
    case 0:
      return {};
    case 1:
      return dice.below(2) == 0;
    case 2:
      return dice.below(UINT64_MAX) >> dice.below(64);
    case 3:
      return -static_cast<int64_t>(dice.below(INT64_MAX) >> dice.below(63));
    case 4:
      return hex(dice.bytes(dice.below(200)));
    case 5:
      return Bytes{dice.bytes(dice.below(400))};
    case 6:
      return Array(dice.below(20), random_value(dice, depth + 2));
    default:
      return random_map(dice, depth);
  }
}

TEST_CASE("frames survive any division into reads") {
  Dice dice(GENERATE(range(0, 20)));
  std::vector<Map> sent;
  std::string wire;
  for (int i = 0; i < 30; ++i) append_frame(wire, sent.emplace_back(random_map(dice, 0)));
  FrameReader reader;
  std::vector<Map> received;
  for (size_t at = 0, size = 0; at < wire.size(); at += size) {
    size = 1 + dice.below(300);
    reader.feed(std::string_view(wire).substr(at, size));
    while (auto frame = reader.next()) received.push_back(frame->value());
  }
  CHECK((received == sent));
}

TEST_CASE("damaged bytes decode or are refused as a bad request") {
  Dice dice(1);
  int refused = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string bytes;
    encode(random_map(dice, 0), bytes);
    bytes[dice.below(std::min<size_t>(bytes.size(), 24))] = dice.bytes(1)[0];
    try {
      decode(bytes);
    } catch (const Failure& failure) {
      refused += failure.error().code == Code::bad_request ? 1 : -100'000;
    }
  }
  CHECK(refused > 1000);
}

TEST_CASE("what a frame merely claims is refused without being allocated") {
  const auto [bytes, expected] = GENERATE(table<std::string, const char*>({
      {"\x81\xa1k\xdd\xff\xff\xff\xff", "ends in the middle"},
      {"\xdf\xff\xff\xff\xff", "ends in the middle"},
      {"\x81\xa1k\xc6\xff\xff\xff\xff", "ends in the middle"},
      {"\x81\xa1k" + std::string(100'000, '\x91'), "nested more than 16"},
      {"\x81\xa1k\xdd\x00\x10\x00\x00"s + std::string(kMiB, '\0'), "more than 131072 elements"},
      {"\x81\x01\x01", "a map key is an integer"},
      {"\x81\xa1k\xd4\x01\x01", "extension"},
      {"\x80\x80", "1 bytes follow"},
      {"\x90", "it holds an array"},
      {"\xc1", "not valid MessagePack"},
      {"", "empty"},
  }));
  CHECK_THAT(refusal([&bytes = bytes] { decode(bytes); }), Contains("bad_request") && Contains(expected));
}

TEST_CASE("an oversized frame is skipped without being stored") {
  FrameReader reader(100);
  reader.feed("\0\0\x10\0"s);
  CHECK_FALSE(reader.next().value().ok());
  reader.feed(std::string(4000, 'x'));
  CHECK(reader.buffered() == 0);
  std::string rest(96, 'x');
  append_frame(rest, {{"a", 1}});
  reader.feed(rest);
  CHECK((reader.next().value().value() == Map{{"a", 1}}));
}

TEST_CASE("a bad field is refused by name") {
  const auto parse = [](const Map& map) { return refusal([&] { from_map<Exec>(map); }); };
  const std::pair<std::string, Value> argv{"argv", Array{"ls"}};
  CHECK_THAT(refusal([] { from_map<OfProcess>({}); }), Contains("'process' is required"));
  CHECK_THAT(parse({{"arvg", Array{}}}), Contains("unknown field 'arvg'; did you mean 'argv'?"));
  CHECK_THAT(parse({{"argv", "ls"}}), Contains("'argv' must be an array, not a string"));
  CHECK_THAT(parse({{"argv", Array{"a\0b"s}}}), Contains("NUL"));
  CHECK_THAT(parse({argv, argv}), Contains("twice"));
  CHECK_THAT(parse({argv, {"env", Map{{"A", 1}}}}), Contains("'env.A' must be a string"));
  CHECK_THAT(parse({argv, {"timeout_ms", -1}}), Contains("'timeout_ms' must be an unsigned integer"));
  CHECK_THAT(parse({argv, {"timeout_ms", UINT64_MAX}}), Contains("365 days"));
  CHECK(from_map<Exec>({argv, {"stdin", "text"}, {"cwd", Value()}}).stdin_data.value().data == "text");
}

TEST_CASE("text that is not UTF-8 is sent as bin") {
  std::string bytes;
  encode(Value("\xff"), bytes);
  CHECK(bytes == "\xc4\x01\xff");
}

}  // namespace
}  // namespace sandpool::testing
