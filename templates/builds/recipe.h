// A client's request for a template, once it has been checked and its defaults filled in.
#pragma once

#include "config/config.h"
#include "images/pulls.h"
#include "protocol/ops/templates.h"

namespace sandpool::templates {

struct Recipe {
  TemplateConfig settings;
  /// Their sizes. With no such list, no image and no Dockerfile, it starts from Debian.
  std::optional<std::vector<uint64_t>> layers;
  std::string image;
  std::optional<protocol::Dockerfile> dockerfile;
  std::optional<bool> service;  ///< Whether the image's own command is started.
  std::vector<protocol::BuildStep> steps;
  bool fresh = false;
  /// The default priming may fail, as an image need have no shell.
  bool must_prime = false;
  bool sleeps = false;         ///< Its reserve was left to the daemon.
  bool is_on_demand = false;   ///< An acquire has asked for its image.
  bool is_other_size = false;  ///< Of a configured template, whose own snapshot must not make way for it.
  BuildLimits limits;
  NetworkCeiling network;
  Owner owner;
  std::string scope;  ///< What is cached is shared only within this.
  images::PullRights pulls;
  std::optional<uint64_t> storage;  ///< Its owner's quota.
};

/// Throws `bad_request`.
void require_template_name(const std::string& name);
/// Throws `bad_request`, `too_large` or `permission_denied`.
Recipe make_recipe(protocol::BuildTemplate request, const Owner& owner, const Config& config);

/// The image fills in what the settings leave open.
TemplateConfig with_image(TemplateConfig settings, const images::ImageSettings& image);
/// As an absolute path. Throws `bad_request` for one that no sandbox would have.
std::string destination_of(const protocol::BuildStep& step, const std::string& cwd);

}  // namespace sandpool::templates
