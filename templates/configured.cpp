#include "templates/configured.h"

#include <unistd.h>

#include "config/dockerignore.h"
#include "images/debian.h"
#include "protocol/codec.h"
#include "templates/builds/builder.h"
#include "templates/other_sizes.h"
#include "templates/snapshots.h"
#include "vmm/clone_files.h"

namespace sandpool::templates {
namespace {

constexpr const char* kSettingsFile = "/settings";

// The registry is asked only once for each image's name, so the daemon can start while that is away.
images::CacheEntry root_from_source(const Config& config, Recipe& recipe, const vmm::Backend& backend,
                                    const images::BuildControl& control) {
  const TemplateSource& source = recipe.settings.source;
  const images::Cache cache{config.cache_dir + "/roots"};
  Fd context;
  if (!source.dockerfile.empty()) {
    make_folders(cache.root, 0700);
    context = io::archive_files(source.context, context_files(source.context, source.dockerfile), cache.root);
    lseek(context.get(), 0, SEEK_SET);
    recipe.dockerfile = {
        {read_text(source.dockerfile)}, size_of(context), source.target, source.arguments, source.network};
  }
  const Service& service = recipe.settings.service;
  std::string inputs;
  protocol::encode(protocol::Array{source.image, protocol::to_map(recipe.dockerfile.value_or(protocol::Dockerfile())),
                                   context ? images::digest_of(context) : "", backend.has_own_kernel(),
                                   protocol::to_value(recipe.settings.env),
                                   source.service ? protocol::Value(*source.service) : protocol::Value(),
                                   service.start.empty(), service.ready.empty() && service.ready_port == 0},
                   inputs);
  return cached(cache, inputs, control, [&](const std::string& folder) {
    const io::OwnedFolder work(folder + "/work");
    Builder builder(config, recipe, backend, work.path(), control, [](auto... /*a failure quotes its end*/) {});
    builder.build(context);
    builder.root().pack(folder);
    std::string settings;
    protocol::encode(protocol::to_map(builder.image_settings()), settings);
    write_text(folder + kSettingsFile, settings);
  });
}

}  // namespace

Recipe configured_recipe(const Config& config, const TemplateConfig& settings) {
  return {.settings = settings,
          .image = settings.source.image,
          .service = settings.source.service,
          .limits = config.builds,
          .network = config.network,
          .owner = {geteuid()},
          .scope = "configured",
          .pulls = {.is_own_user = true, .auth_file = config.builds.auth_file}};
}

machine::LoadedSnapshot prepare_template(const Config& config, Recipe& recipe,
                                         const std::shared_ptr<const vmm::Backend>& backend,
                                         const images::BuildControl& control) {
  TemplateConfig& settings = recipe.settings;
  const auto held = std::make_shared<std::list<images::CacheEntry>>();
  const images::CacheEntry& debian = held->emplace_back(images::ensure_image(config, settings, control));
  if (settings.source.has_files()) {
    const std::string saved =
        read_text(held->emplace_back(root_from_source(config, recipe, *backend, control)).folder + kSettingsFile);
    settings =
        with_image(settings, protocol::from_result<images::ImageSettings>(protocol::decode(saved, saved.size())));
  }
  const std::string root = held->back().folder + "/root.erofs";
  const images::Cache snapshots = recipe.is_other_size
                                      ? images::Cache{config.cache_dir + "/sizes", "", OtherSizes::kMostKept}
                                      : images::Cache{config.cache_dir + "/snapshots"};
  const std::string inputs = snapshot_inputs(debian, held->back().build_id, settings, *backend);
  const images::CacheEntry& saved =
      held->emplace_back(cached(snapshots, inputs, control, [&](const std::string& folder) {
        boot_and_save(debian, root, settings, *backend, folder, control);
      }));
  store::BaseSnapshot base = open_snapshot(debian, root, settings, *backend, saved.folder);
  base.key = saved.build_id;
  vmm::MachineSpec spec = images::spec_for(debian, settings);
  spec.root = root;
  auto snapshot = backend->load(spec, vmm::loadable(*backend, base.parts));
  return {std::move(snapshot), std::make_shared<machine::Origin>(machine::Origin{backend, nullptr, std::move(base)}),
          held};
}

}  // namespace sandpool::templates
