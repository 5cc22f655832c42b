// Work that must be done however a scope is left.
#pragma once

#include <utility>

namespace sandpool {

/// Calls `action`, which must not throw, at the end of the scope.
template <class Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace sandpool
