// A client in a run of crashes. It keeps a few sandboxes for as long as it can, and knows what each must hold.
#pragma once

#include <set>

#include "bench/load/chaos/jobs.h"

namespace sandpool::load::chaos {

class Resident {
 public:
  static constexpr size_t kMostSandboxes = 3;

  Resident(RunState& state, uint64_t number);

  /// Until the run is calm. It then checks all that it has, and gives it back.
  void live();

 private:
  /// A write that got no answer may have happened or not, so several values can be right.
  using Values = std::set<std::string>;
  struct Box {
    std::string id;
    Values on_disk{""};
    Values in_memory{""};
    Values label{""};
    bool is_going = false;
  };

  void connect();
  void step();
  protocol::Value call(std::string_view op, protocol::Map arguments);
  protocol::Value call_in(const Box& box, std::string_view op, protocol::Map arguments = {});
  uint64_t roll(uint64_t sides) { return mix(++dice_) % sides; }
  std::string new_value() { return token(mix(++dice_)); }

  Box& add(const std::string& id, Box like);
  void check(const Box& box);
  void write(Box& box);
  void go_back(Box& box);
  void release(const std::string& id);
  void clear_strays();

  RunState& state_;
  protocol::Map labels_;
  uint64_t dice_;
  std::optional<Client> client_;
  std::string last_op_;
  std::map<std::string, Box> boxes_;
  std::optional<std::pair<std::string, Box>> checkpoint_;
};

}  // namespace sandpool::load::chaos
