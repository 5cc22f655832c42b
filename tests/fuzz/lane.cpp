// A guest that names any slots and sizes, frees slots at will and rewrites the lane, with transfers open both ways.
#include <algorithm>

#include "tests/fuzz/rig.h"

namespace sandpool::fuzz {
namespace {

namespace wire = protocol::guest;

constexpr size_t kMostNamed = 4 * wire::kLaneSlot;
constexpr std::string_view kMark = "the guest's own";

/// Until it first lies, what either side receives must be what the other sent, and it must not be lost.
class LaneGuest {
 public:
  LaneGuest() {
    rig_.on_heard = [this](const protocol::Value& frame) { hear(frame); };
    rig_.on_output = [this](const Rig::Caller& /*caller*/, const std::string& data) {
      INSIST(lied_ || data.size() <= wire::kMaxChunk || (data.starts_with(kMark) && data.ends_with(kMark)));
    };
    rig_.open("exec");
    rig_.open("read_file", false);
    rig_.open("write_file");
    rig_.settle();
  }

  void play(Input& in) {
    for (int steps = 0; !in.empty() && steps < 48; ++steps) {
      const size_t choice = in.below(10);
      if (choice < 2) rig_.act_as_caller(in);
      if (choice == 2) rig_.offer(rig_.callers().at(in.below(3)), in.amount());
      if (choice == 3) rig_.settle();
      if (choice == 4) free_slot();
      if (choice == 5) name_slot(in);
      if (choice == 6) scribble(in);
      if (choice == 7) answer(1 + in.below(3), in.flag());
      if (choice == 8) rig_.hang_up();
      if (choice == 9) rig_.wait(Millis(3));
    }
    rig_.settle();
    INSIST(lied_ || rig_.why_lost().empty());
  }

 private:
  void hear(const protocol::Value& frame) {
    const std::string& op = frame["op"].text();
    const uint64_t id = frame["id"].number();
    if (op == "lane_free") INSIST(named_.erase(frame["slot"].number()) == 1 || lied_);
    if (op == "data") take_input(id, frame["data"].text());
    if (op == "eof") INSIST(taken_[id] == rig_.callers().at(id - 1).offered);
    if (op != "lane") return;
    const auto piece = protocol::from_result<wire::LanePiece>(frame);
    INSIST(piece.slot < wire::kSlotsEachWay && piece.bytes > 0 && piece.bytes <= wire::kLaneSlot);
    INSIST(lied_ || std::ranges::count(given_, piece.slot) == 0);
    given_.push_back(piece.slot);
    std::string bytes(piece.bytes, '\0');
    take_input(id, read_at(rig_.lane(), piece.slot * wire::kLaneSlot, bytes, "the lane"));
  }

  void take_input(uint64_t id, std::string_view data) {
    INSIST(lied_ || data == input_at(taken_[id], data.size()));
    taken_[id] += data.size();
    INSIST(taken_[id] <= rig_.callers().at(id - 1).written);
  }

  void free_slot() {
    given_.empty() ? void(lied_ = true) : given_.pop_front();
    rig_.say({{"event", "lane_free"}});
  }

  void name_slot(Input& in) {
    const uint64_t id = 1 + in.below(3);
    const uint64_t slot = in.amount();
    const uint64_t size = in.amount();
    const bool fits = slot >= wire::kSlotsEachWay && slot < 2 * wire::kSlotsEachWay && size > wire::kMaxChunk &&
                      size <= wire::kLaneSlot;
    if (fits && (named_bytes_ += size) > kMostNamed) return;
    lied_ = lied_ || !fits || id == 3 || answered_.contains(id) || !named_.insert(slot).second;
    if (fits) {
      write_at(rig_.lane(), slot * wire::kLaneSlot, kMark, "the lane");
      write_at(rig_.lane(), slot * wire::kLaneSlot + size - kMark.size(), kMark, "the lane");
    }
    rig_.say({{"id", id}, {"event", id == 1 ? "stdout" : "data"}, {"slot", slot}, {"bytes", size}});
  }

  void scribble(Input& in) {
    const uint64_t slot = in.below(2 * wire::kSlotsEachWay);
    const uint64_t offset = in.amount(wire::kLaneSlot - 256);
    write_at(rig_.lane(), slot * wire::kLaneSlot + offset, in.text(), "the lane");
    lied_ = true;
  }

  void answer(uint64_t id, bool last) {
    lied_ = lied_ || answered_.contains(id);
    if (!last) return rig_.say({{"id", id}, {"event", "credit"}, {"bytes", wire::kMaxInputWindow}});
    answered_.insert(id);
    rig_.say(protocol::result_frame(id, protocol::Map{}));
  }

  bool lied_ = false;
  std::deque<uint64_t> given_;
  std::set<uint64_t> named_;
  size_t named_bytes_ = 0;
  std::set<uint64_t> answered_;
  std::map<uint64_t, uint64_t> taken_;
  Rig rig_{true, true};
};

}  // namespace

void run(Input in) { LaneGuest().play(in); }

std::vector<std::string> seeds() {
  using namespace std::string_literals;
  return {"\2\0\x92\11\4\3\0\2\0\3"s, "\2\2\x97\11\4\11\0\2\2\4"s, "\5\0\2\x91\5\1\3\x92\11\0\3\1\3\7\1\1"s,
          "\2\0\x92\2\2\x92\7\2\0\10\11\5\1\2\xd0\6\2\0\1x\0\4\1\2\3"s};
}

}  // namespace sandpool::fuzz
