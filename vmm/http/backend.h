// A back end whose machines are HttpMachines.
#pragma once

#include "vmm/http/vmm.h"

namespace sandpool::vmm::http {

/// It must last as long as the program does.
struct Vmm {
  Requirement requirement;
  /// Its seccomp filters stay on, as none of these turns them off.
  std::vector<std::string> options;
  /// `limiter` is the JSON that limits the scratch disk's rate, or empty.
  Requests (*boot)(const Blueprint& blueprint, const std::string& limiter);
  HttpMachine::Script script;
  jail::Policy policy;
  /// See `Backend::needs_same_kernel`.
  bool needs_same_kernel = false;
  /// Alters a snapshot as it is loaded. Optional.
  void (*adapt)(Parts& parts) = nullptr;
};

/// What both need, but for /dev/kvm.
jail::Policy common_policy();

std::unique_ptr<Backend> make_backend(const Config& config, const Vmm& vmm);

}  // namespace sandpool::vmm::http
