// Permits for a limited capacity. Tasks get them in the order in which they asked.
#pragma once

#include <map>

#include "io/task.h"

namespace sandpool::io {

/// It is given back when its last copy is destroyed, which may be after its semaphore's end.
using Permit = std::shared_ptr<void>;

class Semaphore {
 public:
  Semaphore(Loop& loop, size_t permits);

  Task<Permit> acquire();
  size_t waiting() const;

 private:
  struct State;
  static Permit new_permit(const std::shared_ptr<State>& state);

  std::shared_ptr<State> state_;
};

/// A semaphore of which no one key may hold more than half.
template <class Key>
class FairSemaphore {
 public:
  FairSemaphore(Loop& loop, size_t permits) : loop_(loop), share_(permits / 2), all_(loop, permits) {}

  Task<Permit> acquire(Key key) {
    std::erase_if(shares_, [](const auto& entry) { return entry.second.expired(); });
    const auto held = std::make_shared<Held>();
    held->own = shares_[key].lock();
    if (!held->own) shares_[key] = held->own = std::make_shared<Semaphore>(loop_, share_);
    held->of_own = co_await held->own->acquire();
    held->of_all = co_await all_.acquire();
    co_return held;
  }

 private:
  struct Held {
    std::shared_ptr<Semaphore> own;
    Permit of_own;
    Permit of_all;
  };

  Loop& loop_;
  size_t share_;
  Semaphore all_;
  std::map<Key, std::weak_ptr<Semaphore>> shares_;
};

}  // namespace sandpool::io
