// Templates that clients make, from a checkpoint or by a build. Each is an entry of its own in the store.
#pragma once

#include "machine/loader.h"
#include "protocol/ops/templates.h"
#include "templates/registry.h"

namespace sandpool::templates {

class ClientTemplates {
 public:
  ClientTemplates(const Config& config, Registry& registry, store::AsyncStore& store, machine::Loader& loader);

  /// Adds those in the store to the registry.
  void add_stored();
  io::Task<store::Record> promote(Owner owner, protocol::Promote request);
  io::Task<> remove(Owner owner, std::string name);

  /// Nothing else can make, replace or delete that template while the result lives. Throws if it cannot be had.
  std::shared_ptr<void> reserve(const Owner& owner, const std::string& name);
  /// For a name that is reserved. Gives whether it has replaced an earlier version.
  io::Task<bool> install(store::Entry entry, machine::LoadedSnapshot loaded);

 private:
  std::shared_ptr<void> hold(const Owner& owner, const std::string& name);
  void require_room(const Owner& owner, const std::string& name) const;
  Version version_of(const store::Record& record, std::optional<machine::LoadedSnapshot> loaded = {});
  io::Task<machine::LoadedSnapshot> load(store::Record record, std::shared_ptr<TemplateConfig> settings,
                                         std::optional<machine::LoadedSnapshot> loaded);

  const Config& config_;
  Registry& registry_;
  store::AsyncStore& store_;
  machine::Loader& loader_;
  std::set<std::pair<Owner, std::string>> held_;
};

}  // namespace sandpool::templates
