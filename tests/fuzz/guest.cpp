// A lying guest's bytes, packets and frames: into a Link alone, into an Agent, and into the parsing of results.
#include <array>

#include "protocol/link.h"
#include "tests/fuzz/rig.h"

namespace sandpool::fuzz {
namespace {

using namespace protocol;

constexpr std::array kResults{kType<ExitStatus>,  kType<ProcessInfo>, kType<ProcessList>,
                              kType<Transferred>, kType<FileInfo>,    kType<Listing>};
constexpr std::array kEvents{"stdout", "stderr", "data", "credit", "lane_free", "other"};
constexpr uint64_t kEpoch = 7;
constexpr uint64_t kNonce = 0x0123'4567'89ab'cdef;
constexpr size_t kMostSaid = 2 * kMiB;

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string packet(std::string_view magic, uint64_t offset, uint64_t ack, std::string_view payload) {
  return cat(magic, raw<uint32_t>(payload.size()), raw(offset), raw(ack), payload, "SPLE");
}

std::string any_packet(Input& in) {
  const size_t kind = in.below(4);
  if (kind == 0) return std::string(in.text());
  const uint64_t offset = in.amount();
  const uint64_t ack = in.amount();
  if (kind == 1) return packet("SPLW", offset, ack, cat(raw(kNonce), raw(kEpoch), in.text()));
  return packet("SPLD", offset, ack, in.text());
}

/// What a host makes of the wire in pieces of `step` bytes, or nothing if it refuses it.
std::optional<std::string> received_from(Input wire, size_t step) {
  Link link(Link::Role::host, kEpoch);
  link.connect(kNonce);
  std::string bytes;
  link.send(input_at(0, 1000));
  link.take_wire(bytes);
  bytes.clear();
  const auto error = failure_of([&] {
    while (!wire.empty()) bytes += link.receive(wire.take(step)).bytes;
  });
  INSIST(error ? error->code == Code::sandbox_lost : link.established() || bytes.empty());
  INSIST(link.unsent() == 0 && link.held() <= 1000);
  return error ? std::nullopt : std::optional(cat(link.held(), " ", bytes));
}

void check_link(Input& in) {
  const size_t step = 1 + in.below(256);
  std::string wire;
  while (!in.empty()) wire += any_packet(in);
  INSIST(received_from(Input(wire), step) == received_from(Input(wire), SIZE_MAX));
}

Map any_map(std::string_view bytes) {
  Map map;
  failure_of([&] { map = decode(bytes); });
  return map;
}

void check_result(const Value& result) {
  for (const MessageType& type : kResults) {
    if (const Map* map = result.get_if<Map>()) type.check(*map, Unknown::ignore);
  }
}

Map any_frame(Input& in) {
  Map frame{{"id", in.amount()}};
  const size_t kind = in.below(8);
  if (kind == 0) frame.emplace_back("result", any_map(in.text()));
  if (kind == 1) {
    const auto code = static_cast<Code>(in.below(static_cast<size_t>(Code::internal) + 1));
    frame.emplace_back("error", Map{{"code", code_name(code)}, {"message", in.text()}, {"errno", in.text()}});
  }
  if (kind >= 2) frame.emplace_back("event", kEvents.at(kind - 2));
  const size_t extra = in.below(4);
  if (extra == 1) frame.emplace_back("data", Bytes{std::string(input_at(0, in.amount(2 * guest::kMaxChunk)))});
  if (extra == 2) frame.emplace_back("bytes", in.amount());
  for (auto& field : any_map(extra == 3 ? in.text() : "\x80")) frame.push_back(std::move(field));
  return frame;
}

void check_agent(Input& in) {
  const size_t setting = in.below(4);
  Rig rig(setting != 1, setting == 2);
  rig.on_result = check_result;
  for (const char* op : {"exec", "read_file", "write_file"}) rig.open(op);
  if (setting != 3) rig.settle();
  for (size_t said = 0, steps = 0; !in.empty() && said < kMostSaid && steps < 64; ++steps) {
    const size_t choice = in.below(10);
    if (choice < 2) rig.act_as_caller(in);
    if (choice == 2) rig.settle();
    if (choice == 3) rig.say_bytes(in.text());
    if (choice == 4) rig.put_on_wire(any_packet(in));
    if (choice == 5) rig.hang_up();
    if (choice == 6) rig.deaf = !rig.deaf;
    if (choice < 7) continue;
    std::string frame;
    append_frame(frame, any_frame(in));
    for (size_t times = choice == 7 ? in.amount(2048) : 1; times > 0 && said < kMostSaid; --times) {
      rig.say_bytes(frame);
      said += frame.size() + 512;
    }
  }
  rig.settle();
}

/// However it is dressed, an event that costs no credit cannot be sent for ever.
void check_flood(Input& in) {
  Rig rig(true, true);
  rig.open(in.flag() ? "exec" : "read_file", false);
  rig.settle();
  Map frame = any_frame(in);
  frame.front().second = 1;
  std::string bytes;
  append_frame(bytes, frame);
  for (size_t sent = 0; sent <= guest::kOutputWindow / guest::kEventCost && !rig.over(); ++sent) {
    rig.say_bytes(bytes);
    if (sent % 256 == 0 || bytes.size() > kKiB) rig.settle();
  }
  rig.settle();
  for (int i = 0; i < 3 && !rig.over(); ++i) rig.wait(Millis(200));
  INSIST(rig.over());
}

}  // namespace

void run(Input in) {
  const size_t choice = in.below(256);
  if (choice == 255) return check_flood(in);
  if (choice % 4 == 0) return check_link(in);
  if (choice % 4 == 1) return check_result(any_map(in.rest()));
  check_agent(in);
}

std::vector<std::string> seeds() {
  using namespace std::string_literals;
  std::vector<std::string> all{"\0\5\1\0\0\10version1\2\0\5\5hello\2\3\6\4lo, "s, "\xff\1\5\2\1"s,
                               "\2\0\10\1\2\1\x8a\10\2\4\1\x90\2\10\3\5\2\x90\10\1\0\1\x80\0\10\2\1\4\1x\1y\0"s,
                               "\2\2\0\1\0\x92\2\5\0\10\0\7\1\2\1\x90\5"s};
  all.push_back("\2\0\0\11\0\2\10\2\0\1\x80\0\2\0\4\1\2\2"s);  // a transfer gets its turn
  for (const MessageType& type : kResults) all.push_back('\1' + encoded(type.blank()));
  all.push_back('\1' + encoded(to_map(Listing{{FileInfo{}}})));
  all.push_back('\1' + encoded(to_map(ProcessList{{ListedProcess{{.argv = {"sh"}}, {{"A", "b"}}}}})));
  return all;
}

}  // namespace sandpool::fuzz
