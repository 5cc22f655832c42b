// Lets a callback that may outlive its object do nothing once the object is gone.
#pragma once

#include <memory>
#include <utility>

namespace sandpool {

/// Keep one as a member. Guarded callbacks must run on the thread that destroys it.
class Lifetime {
 public:
  Lifetime() = default;
  Lifetime(const Lifetime&) = delete;
  Lifetime& operator=(const Lifetime&) = delete;

  template <class Callback>
  auto guard(Callback callback) const {
    return [alive = watch(), callback = std::move(callback)](auto&&... args) mutable {
      if (!alive.expired()) callback(std::forward<decltype(args)>(args)...);
    };
  }

  std::weak_ptr<void> watch() const { return token_; }

 private:
  std::shared_ptr<void> token_ = std::make_shared<char>();
};

}  // namespace sandpool
