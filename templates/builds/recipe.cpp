#include "templates/builds/recipe.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "config/mirrors.h"
#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/codec.h"
#include "protocol/guest.h"

namespace sandpool::templates {
namespace {

constexpr size_t kLargestRecipe = 512 * kKiB;
constexpr size_t kMostPackages = 256;

void require_of(std::string_view field, bool holds, std::string_view problem) {
  if (!holds) throw Failure(Code::bad_request, cat("'", field, "' ", problem));
}

int bases_in(const protocol::BuildTemplate& request) {
  return (request.layers ? 1 : 0) + (request.image ? 1 : 0) + (request.dockerfile ? 1 : 0);
}

/// The default gives way to the operator's limit, which has the field's name in [builds].
template <class T>
void take_limited(std::string_view field, std::optional<uint64_t> given, T least, T most, T& out) {
  const auto show = [](uint64_t number) { return sizeof(T) == sizeof(uint64_t) ? format_size(number) : cat(number); };
  const uint64_t wanted = given.value_or(std::min(out, most));
  require_of(field, wanted >= least, "must be at least " + show(least));
  require_of(field, wanted <= most,
             cat("is ", show(wanted), ", and this daemon allows ", show(most),
                 "; lower it, or have the operator raise builds.", field));
  out = static_cast<T>(wanted);
}

void take_sizes(const protocol::BuildTemplate& request, const BuildLimits& limits, TemplateConfig& out) {
  take_limited("vcpus", request.vcpus, 1U, limits.vcpus, out.vcpus);
  out.memory = limits.usual_memory;
  take_limited("memory", request.memory, kLeastMemory, limits.memory, out.memory);
  take_limited("disk", request.disk, kLeastDisk, limits.disk, out.disk);
  require_of("memory", out.memory % kMiB == 0, "must be a whole number of MiB");
  require_of("disk", out.disk % kMiB == 0, "must be a whole number of MiB");
  const uint64_t reserve = std::max(request.warm, request.warm_max).value_or(0);
  out.max = std::clamp<uint64_t>(reserve, out.max, kMostSandboxes);
  take_limited("max", request.max, 1U, limits.max, out.max);
  require_of(request.warm == reserve ? "warm" : "warm_max", reserve <= out.max,
             cat("is more than the max of ", out.max, "; lower it"));
  out.warm_max = request.warm_max.value_or(request.warm.value_or(std::min(out.warm_max, out.max)));
  out.warm = request.warm.value_or(std::min(out.warm, out.warm_max));
  require_of("warm", out.warm <= out.warm_max, "is more than warm_max; lower it");
  require_of("spare", request.spare <= kMostSpares, cat("must be at most ", kMostSpares));
  out.spare = request.spare.value_or(out.spare);
}

void take_service(const protocol::BuildTemplate& request, Service& out) {
  require_of("ready_port", request.ready_port.value_or(1) - 1 < 65535, "must be from 1 to 65535");
  const bool image_may_start = (request.image || request.dockerfile) && request.service.value_or(true);
  require_of("service", !request.service.value_or(false) || (image_may_start && request.start.empty()),
             "starts the command of an 'image' or a 'dockerfile', in place of 'start'; leave it out");
  require_of("start", !request.start.empty() || image_may_start || (request.ready.empty() && !request.ready_port),
             "is missing, so there is nothing to be ready; give it");
  out = {request.start, request.ready, static_cast<uint32_t>(request.ready_port.value_or(0)),
         request.ready_timeout.value_or(out.ready_timeout)};
}

void take_context(const protocol::BuildTemplate& request, TemplateConfig& out) {
  out.env = request.env;
  add_mirrors(request.mirrors, out.env);
  out.cwd = request.actor.cwd.value_or("");
  require_of("cwd", out.cwd.empty() || out.cwd.starts_with('/'), "must be an absolute path in the sandbox");
  out.user = request.actor.user.value_or(out.user);
  out.user_was_given = request.actor.user.has_value();
  require_of("user", !out.user.empty(), "is empty; give a name or a uid");
  out.warmup = request.warmup.value_or(bases_in(request) > 0 ? protocol::Strings() : out.warmup);
  out.prime = request.prime.value_or(out.prime);
  out.python = request.python;
  require_of("python_prime", request.python || !request.python_prime,
             R"(needs an interpreter; set python, if only to "")");
  out.python_prime = request.python_prime.value_or(out.python_prime);
  if (!request.after_copy) return;
  require_of("after_copy", !request.after_copy->empty() && !request.after_copy->front().empty(),
             "names no program; give one, or leave it out");
  out.after_copy = {*request.after_copy, out.env, out.cwd, out.user};
}

void check_inputs(Recipe& recipe) {
  std::vector<uint64_t> sizes = recipe.layers.value_or(std::vector<uint64_t>());
  require_of("layers", sizes.size() <= protocol::kMostLayers,
             cat("has more than ", protocol::kMostLayers, "; merge some"));
  require_of("steps", recipe.steps.size() <= protocol::kMostSteps,
             cat("has more than ", protocol::kMostSteps, "; merge some"));
  for (protocol::BuildStep& step : recipe.steps) {
    require_of("steps", step.run.empty() == step.copy.has_value(), "has one with both or neither of 'run' and 'copy'");
    require_of("steps", !step.user.empty() && !step.to.empty(), "has one whose 'user' or 'to' is empty");
    if (step.network) step.network = recipe.network.accept(*step.network);
    if (recipe.image.empty() && !recipe.dockerfile) destination_of(step, recipe.settings.cwd);
    sizes.push_back(step.copy.value_or(0));
  }
  if (auto& file = recipe.dockerfile) {
    if (file->network) file->network = recipe.network.accept(*file->network);
    sizes.push_back(file->context);
  }
  uint64_t left = recipe.limits.size;
  for (const uint64_t size : sizes) {
    if (size > std::exchange(left, left - size)) {
      throw Failure(Code::too_large,
                    cat("the image and the copied files come to more than ", format_size(recipe.limits.size),
                        "; use fewer, or have the operator raise builds.size"));
    }
  }
}

}  // namespace

void require_template_name(const std::string& name) {
  if (!is_template_name(name))
    throw Failure(Code::bad_request, cat("the name ", quote(name), " will not do; ", kTemplateNameRule));
}

Recipe make_recipe(protocol::BuildTemplate request, const Owner& owner, const Config& config) {
  request.data = {};
  std::string encoded;
  protocol::encode(protocol::to_map(request), encoded);
  if (encoded.size() > kLargestRecipe) {
    throw Failure(Code::too_large, cat("the template's commands and settings come to more than ",
                                       format_size(kLargestRecipe), "; put long ones in files, and copy those"));
  }
  require_template_name(request.template_name);
  Recipe recipe{.settings = {.name = request.template_name,
                             .backend = request.backend.value_or(""),
                             .packages = request.packages},
                .layers = request.layers,
                .image = request.image ? ImageName(*request.image).whole : "",
                .dockerfile = request.dockerfile,
                .service = request.service,
                .steps = request.steps,
                .fresh = request.fresh,
                .must_prime = request.prime || request.python_prime,
                .sleeps = request.warm.value_or(0) == 0,
                .limits = config.builds,
                .network = config.network,
                .owner = owner,
                .scope = cat(owner.uid, "/", owner.tenant),
                .pulls = {owner == Owner{geteuid()}, config.builds.registries, config.builds.auth_file},
                .storage = config.quota_of(owner).storage};
  recipe.settings.network = config.network.accept(request.network);
  require_of("dockerfile", bases_in(request) <= 1, "excludes 'image' and 'layers', as they do each other; give one");
  if (request.image) images::require_may_pull(recipe.pulls, ImageName(recipe.image));
  require_of("packages", request.packages.empty() || bases_in(request) == 0,
             "are for a template on Debian; leave them out");
  require_of("packages", request.packages.size() <= kMostPackages,
             cat("has more than ", kMostPackages, "; name fewer"));
  for (const std::string& package : request.packages)
    require_of("packages", is_package_name(package),
               cat("has ", quote(package), ", which is not a Debian package's name"));
  take_sizes(request, config.builds, recipe.settings);
  take_context(request, recipe.settings);
  take_service(request, recipe.settings.service);
  check_inputs(recipe);
  return recipe;
}

TemplateConfig with_image(TemplateConfig settings, const images::ImageSettings& image) {
  settings.env.insert(image.env.begin(), image.env.end());
  if (settings.cwd.empty()) settings.cwd = image.cwd;
  if (!settings.user_was_given && !image.user.empty()) settings.user = image.user;
  if (auto& command = settings.after_copy) command = {command->argv, settings.env, settings.cwd, settings.user};
  Service& service = settings.service;
  for (const protocol::Strings* words : {&image.entrypoint, &image.command})
    service.start.insert(service.start.end(), words->begin(), words->end());
  if (service.ready.empty() && service.ready_port == 0) service.ready = image.health_check;
  return settings;
}

std::string destination_of(const protocol::BuildStep& step, const std::string& cwd) {
  std::string to = (std::filesystem::path("/") / cwd / step.to).lexically_normal();
  for (const std::string_view folder : protocol::guest::kMadeAtBoot) {
    require_of("to", !step.copy || !is_within(to, folder),
               cat("is ", quote(to), ", and each sandbox makes its own ", folder, "; copy to another place"));
  }
  return to;
}

}  // namespace sandpool::templates
