// A back end whose machines are HttpMachines.
#pragma once

#include "vmm/http/machine.h"

namespace sandpool::vmm::http {

/// It must last as long as the program does.
struct Vmm {
  Requirement requirement;
  /// Its seccomp filters stay on, as none of these turns them off.
  std::vector<std::string> options;
  Requests (*boot)(const Blueprint& blueprint);
  HttpMachine::Script script;
};

std::unique_ptr<Backend> make_backend(const Config& config, const Vmm& vmm);

}  // namespace sandpool::vmm::http
