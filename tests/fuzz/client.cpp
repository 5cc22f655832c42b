// A client's bytes: the framing, the codec, and the parsing of each type of request.
#include <array>

#include "protocol/frames.h"
#include "protocol/ops.h"
#include "tests/fuzz/fuzz.h"

namespace sandpool::fuzz {
namespace {

using namespace protocol;

const auto kRequests = [] {
  std::vector<std::remove_const_t<decltype(kType<Empty>)>> types;
  auto add = [&]<class Row>(Row /*only its type*/) { types.push_back(kType<typename Row::Arguments>); };
  AllOps::for_each(add);
  return types;
}();

/// An element of one byte takes this much memory at most, with the room that its container keeps spare.
constexpr size_t kMostGrowth = 8 * sizeof(Map::value_type);

void check_message(std::string_view bytes, const MessageType& type) {
  const HeapGrowth growth;
  Map map;
  if (const auto error = failure_of([&] { map = decode(bytes); }))
    return INSIST(error->code == Code::bad_request && is_tame(error->message));
  INSIST(growth.bytes() <= 64 * kKiB + kMostGrowth * bytes.size());
  // Bytes are compared, as a NaN differs from itself and a string that is not UTF-8 comes back as `bin`.
  const std::string again = encoded(map);
  INSIST(encoded(decode(again)) == again);
  type.check(map, Unknown::refuse);
}

/// What a reader makes of the stream, if it comes in pieces of up to `step` bytes.
std::vector<std::string> frames_in(Input stream, size_t step, size_t max_frame, size_t max_elements) {
  FrameReader reader(max_frame, max_elements);
  std::vector<std::string> frames;
  while (!stream.empty()) {
    reader.feed(stream.take(step));
    while (auto frame = reader.next()) {
      INSIST(frame->ok() || frame->error().code == Code::bad_request);
      frames.push_back(frame->ok() ? encoded(frame->value()) : frame->error().message);
    }
    INSIST(reader.buffered() < sizeof(uint32_t) + max_frame);
  }
  frames.push_back(cat(reader.buffered()));
  return frames;
}

void check_stream(Input& in) {
  const size_t step = 1 + in.below(256);
  const size_t max_frame = in.amount(kMaxFrame);
  const size_t max_elements = in.amount(kMaxElements);
  INSIST(frames_in(in, step, max_frame, max_elements) == frames_in(in, SIZE_MAX, max_frame, max_elements));
}

}  // namespace

void run(Input in) {
  const size_t choice = in.below(kRequests.size() + 8);
  choice < kRequests.size() ? check_message(in.rest(), kRequests.at(choice)) : check_stream(in);
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  all.reserve(kRequests.size() + 2);
  std::string stream{static_cast<char>(kRequests.size()), 7, '\x8a', '\x8a'};
  for (const MessageType& type : kRequests) all.push_back(static_cast<char>(all.size()) + encoded(type.blank()));
  const Map run{{"argv", Array{"sh", "-c"}}, {"env", Map{{"A", "b"}}}, {"ttl_ms", 5}, {"stdin", Bytes{"in"}}};
  all.push_back('\2' + encoded(run));
  append_frame(stream, run);
  append_frame(stream, {{"id", -1}, {"op", 0.5}});
  all.push_back(stream);
  return all;
}

}  // namespace sandpool::fuzz
