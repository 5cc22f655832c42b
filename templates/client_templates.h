// Templates that clients make, from a checkpoint or by a build. Each is an entry of its own in the store.
#pragma once

#include "sandboxes/means.h"

namespace sandpool::templates {

class ClientTemplates {
 public:
  /// Gives those in the store their pools.
  explicit ClientTemplates(const sandboxes::Means& means);

  io::Future<store::Record> promote(Owner owner, protocol::Promote request);
  io::Future<> remove(Owner owner, std::string name);

  /// Nothing else can make, replace or delete that template while the result lives. Throws if it cannot be had.
  std::shared_ptr<void> reserve(const Owner& owner, const std::string& name);
  /// For a name that is reserved. Gives whether it has replaced an earlier version.
  io::Future<bool> install(store::Entry entry, LoadedSnapshot loaded);

 private:
  std::shared_ptr<void> hold(const Owner& owner, const std::string& name);
  void require_room(const Owner& owner, const std::string& name) const;
  Version version_of(const store::Record& record, std::optional<LoadedSnapshot> loaded = {});
  io::Future<LoadedSnapshot> load(store::Record record, std::shared_ptr<TemplateConfig> settings,
                                  std::optional<LoadedSnapshot> loaded);

  const sandboxes::Means& means_;
  std::set<std::pair<Owner, std::string>> held_;
};

}  // namespace sandpool::templates
