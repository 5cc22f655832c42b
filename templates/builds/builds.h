// The builds that clients have under way: their limits, their threads, and putting each result into service.
#pragma once

#include "templates/builds/recipe.h"
#include "templates/client_templates.h"

namespace sandpool::templates {

class Builds {
 public:
  /// One owner may have half of them.
  static constexpr size_t kAtOnce = 4;
  /// Of a build's output, with a little for each piece. The rest is not passed on.
  static constexpr size_t kMostOutput = 8 * kMiB;

  struct Order {
    Owner owner;
    Recipe recipe;
    std::shared_ptr<Fd> input;
    std::shared_ptr<std::atomic<bool>> cancelled;
    /// `progress`, `stdout` or `stderr`. It is called on the loop.
    std::function<void(const std::string& event, const std::string& data)> on_event;
  };

  /// Machines get their folders under `folder`.
  Builds(const sandboxes::Means& means, ClientTemplates& promotions, std::string folder)
      : means_(means), promotions_(promotions), folder_(std::move(folder)), workers_(means.loop, kAtOnce) {}

  io::Future<protocol::Built> build(Order order);

 private:
  std::shared_ptr<const vmm::Backend> backend_for(const std::string& name) const;
  std::shared_ptr<void> take_place(const Owner& owner, bool fresh);
  io::Future<protocol::Built> carry_out(Order order, std::shared_ptr<const vmm::Backend> backend);

  const sandboxes::Means& means_;
  ClientTemplates& promotions_;
  std::string folder_;
  std::multimap<Owner, bool> under_way_;  ///< Whether each is fresh.
  io::Workers workers_;
};

}  // namespace sandpool::templates
