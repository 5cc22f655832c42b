// Which back end runs each template, and what this host could run.
#pragma once

#include "vmm/vmm.h"

namespace sandpool::vmm {

struct Choice {
  std::shared_ptr<const Backend> backend;
  /// For `auto`: what kept it from each one that it prefers.
  std::string why;
};

/// `name` may be `auto`. Throws a Failure that says what the host lacks, which may be one of `require_layers`.
Choice choose_backend(const Config& config, const std::string& name);

/// By `require_isolation`.
bool is_allowed(const Config& config, const Backend& backend);
/// The least for that which isolates least.
size_t strength_of(std::string_view isolation);

/// One for each template, in their order. Also throws if an isolation is not among those required.
using Choices = std::vector<Choice>;
Choices choose_backends(const Config& config);
/// The first of those that isolate least.
const Backend& weakest(const Choices& choices);

struct Finding {
  std::string check;
  std::string_view status;  ///< `ok`, `warning`, `problem`, or `unused` for what is lacking but not needed.
  std::string detail;
};

/// KVM, every back end, each layer of the jail, and the choice that the configuration leads to.
std::vector<Finding> survey(const Config& config);

}  // namespace sandpool::vmm
