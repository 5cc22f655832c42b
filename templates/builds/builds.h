// The builds that clients have under way: their limits, their threads, and putting each result into service.
#pragma once

#include "config/quotas.h"
#include "templates/builds/keeper.h"
#include "templates/client_templates.h"

namespace sandpool::templates {

class Builds {
 public:
  /// One owner may have half of them.
  static constexpr size_t kAtOnce = 4;
  /// Of a build's output, with a little for each piece. The rest is not passed on.
  static constexpr size_t kMostOutput = 8 * kMiB;

  struct Order {
    Recipe recipe;
    Fd input;  ///< A socket, or none.
    /// `progress`, `stdout` or `stderr`. It is called on the loop.
    std::function<void(const std::string& event, const std::string& data)> on_event;
  };

  /// Machines get their folders under `folder`.
  Builds(io::Loop& loop, const Config& config, const Registry& registry, ClientTemplates& templates,
         store::AsyncStore& store, machine::Loader& loader, std::string folder);

  /// If it is cancelled, it ends when its name is free again.
  io::Task<protocol::Built> build(Order order);
  /// Why `build` would refuse the owner for now.
  std::optional<Error> why_busy(const Owner& owner, bool fresh) const;
  io::Task<> wait_for_an_end() { return ended_.wait(); }

 private:
  std::shared_ptr<const vmm::Backend> backend_for(const std::string& name) const;
  io::Task<protocol::Built> explain_failure(std::string title, io::Task<protocol::Built> work);
  io::Task<protocol::Built> carry_out(const Order& order, const vmm::Backend& backend);
  bool make_room_from_worker(const std::stop_token& stop);
  void keep_tidy();

  io::Loop& loop_;
  const Config& config_;
  const Registry& registry_;
  ClientTemplates& templates_;
  store::AsyncStore& store_;
  machine::Loader& loader_;
  std::string folder_;
  WorkLimit limit_{kAtOnce, "builds"};
  std::set<Owner> building_fresh_;
  io::Condition<> ended_;
  Keeper keeper_;
  io::Timer ticker_;
  io::Workers workers_;
};

}  // namespace sandpool::templates
