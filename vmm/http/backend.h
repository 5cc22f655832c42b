// A back end whose machines are HttpVmms.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "vmm/http/vmm.h"

namespace sandpool::vmm::http {

/// It must last as long as the program does.
struct Flavour {
  Requirement requirement;
  /// Its seccomp filters stay on, as none of these turns them off.
  std::vector<std::string> options;
  /// `limiter` limits the scratch disk's rate, unless it is null.
  Requests (*boot)(const MachineSpec& spec, const nlohmann::json& limiter);
  HttpVmm::Script script;
  jail::Policy policy;
  /// See `Backend::needs_same_kernel`.
  bool needs_same_kernel = false;
  /// Alters a snapshot as it is loaded. Optional.
  void (*adapt)(store::Parts& parts) = nullptr;
};

/// What both need, but for /dev/kvm.
jail::Policy common_policy();

std::unique_ptr<Backend> make_backend(const Config& config, const Flavour& flavour);

}  // namespace sandpool::vmm::http
