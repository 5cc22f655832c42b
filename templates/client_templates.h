// Templates that clients make, from a checkpoint or by a build. Each is an entry of its own in the store.
#pragma once

#include "machine/loader.h"
#include "protocol/ops/templates.h"
#include "templates/registry.h"

namespace sandpool::templates {

class ClientTemplates {
 public:
  ClientTemplates(io::Loop& loop, const Config& config, Registry& registry, store::AsyncStore& store,
                  machine::Loader& loader);

  /// Adds those in the store to the registry.
  void add_stored();
  io::Task<store::Record> promote(Owner owner, protocol::Promote request);
  io::Task<> remove(Owner owner, std::string name);

  /// Nothing else can make, replace or delete that template while the result lives. Throws if it cannot be had.
  std::shared_ptr<void> reserve(const Owner& owner, const std::string& name);
  /// For a name that is reserved. Gives whether it has replaced an earlier version.
  io::Task<bool> install(store::Entry entry, machine::LoadedSnapshot loaded);

  /// Deletes templates of images to make room in the store, and then tells whether it did.
  void drop_images_then(std::function<void(bool)> done);
  io::Task<> close() { return tasks_.close({Code::shutting_down, "the daemon is shutting down"}); }

 private:
  /// Those that nobody uses, the least recently used first. With no owner, everybody's.
  std::vector<std::shared_ptr<Template>> idle_images(const Owner* owner) const;
  /// Deletes the first of those, or else gives false.
  io::Task<bool> drop_image(std::optional<Owner> owner);
  io::Task<> drop_images(std::function<void(bool)> done);
  io::Task<> make_room_for_template(Owner owner);
  io::Task<> keep_room_in_store();
  std::shared_ptr<void> hold(const Owner& owner, const std::string& name);
  void require_room(const Owner& owner) const;
  Version version_of(const store::Record& record, std::optional<machine::LoadedSnapshot> loaded = {});
  io::Task<machine::LoadedSnapshot> load(store::Record record, std::shared_ptr<TemplateConfig> settings,
                                         std::optional<machine::LoadedSnapshot> loaded);

  io::Loop& loop_;
  const Config& config_;
  Registry& registry_;
  store::AsyncStore& store_;
  machine::Loader& loader_;
  std::set<std::pair<Owner, std::string>> held_;
  io::Gate tasks_;
};

}  // namespace sandpool::templates
