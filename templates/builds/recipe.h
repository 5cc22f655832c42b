// A client's request for a template, once it has been checked and its defaults filled in.
#pragma once

#include "config/config.h"
#include "protocol/ops/templates.h"

namespace sandpool::templates {

struct Recipe {
  TemplateConfig settings;
  /// Their sizes. Without any, not even an empty list, it starts from Debian.
  std::optional<std::vector<uint64_t>> layers;
  /// Each `to` is absolute.
  std::vector<protocol::BuildStep> steps;
  bool fresh = false;
  /// The default priming may fail, as an image need have no shell.
  bool must_prime = false;
  BuildLimits limits;
  NetworkCeiling network;
  std::optional<uint64_t> storage;  ///< Its owner's quota.
};

/// Throws `bad_request`.
void require_template_name(const std::string& name);
/// Throws `bad_request`, `too_large` or `permission_denied`.
Recipe make_recipe(protocol::BuildTemplate request, const BuildLimits& limits, const NetworkCeiling& network = {});

}  // namespace sandpool::templates
