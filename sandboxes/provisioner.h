// The one way for a sandbox to get a machine: from a template's pool, or from saved memory or a saved disk.
#pragma once

#include <variant>

#include "machine/loader.h"
#include "pool/pool.h"
#include "templates/builds/image_templates.h"
#include "workspaces/workspaces.h"

namespace sandpool::sandboxes {

class Provisioner {
 public:
  /// A machine that is slow to start holds others up no longer than this.
  static constexpr Millis kLongestStartPermit{2000};

  using FromTemplate = std::shared_ptr<const templates::Template>;

  struct FromImage {
    std::string name;
  };

  /// A checkpoint, a sandbox on disk, or the state that a fork copies.
  struct FromSaved {
    store::Entry entry;
    std::shared_ptr<const TemplateConfig> settings;
    machine::Memory memory = machine::Memory::copied;
    bool from_disk = false;  ///< Boot from its disk, and leave its memory unused.
    std::string name;        ///< That of a sandbox that has one already.
    pool::SlotRequest slot_request;
  };

  struct Order {
    Owner owner;
    std::variant<FromTemplate, FromSaved, FromImage> source;
    std::optional<Millis> wait;
    std::optional<workspaces::Workspaces::Opened> workspace;
    std::optional<std::string> workspace_user;  ///< Who owns its files, if not the template's user.
    bool read_only = false;
  };

  Provisioner(io::Loop& loop, const templates::Registry& templates, templates::ImageTemplates& images, pool::Pool& pool,
              machine::Loader& loader, workspaces::Workspaces& workspaces, machine::DiskWatch& disk);

  /// Null if it has not been made.
  FromTemplate template_of_image(const Owner& owner, const std::string& image) const {
    return images_.lookup(owner, image);
  }
  /// The short cut for a template that has a warm machine.
  std::optional<pool::Lease> take_warm(const templates::Template& wanted) { return pool_.take_warm(wanted); }
  /// Running machines: all that were ordered, or none. Only a request for slots can order more than one.
  io::Task<std::vector<pool::Lease>> provision(Order order);

  /// Throws `bad_request` if the template could never have that many `copies` beside the `originals`.
  void require_room_for_copies(const Owner& owner, const std::string& template_name, uint64_t copies,
                               uint64_t originals) const;
  /// It is likely to be ordered soon.
  void prefetch(const store::Record& checkpoint) { loader_.prefetch(checkpoint); }

 private:
  io::Task<std::vector<pool::Lease>> start_saved(const Order& order, const FromSaved& saved);
  io::Task<pool::Lease> start_one(io::Gate& batch, pool::Lease lease, FromSaved saved, machine::LoadedSnapshot from);
  io::Task<> attach_workspace(const Order& order, pool::Lease& lease);
  void count_shared_memory();

  io::Loop& loop_;
  const templates::Registry& templates_;
  templates::ImageTemplates& images_;
  pool::Pool& pool_;
  machine::Loader& loader_;
  workspaces::Workspaces& workspaces_;
  machine::DiskWatch& disk_;
  io::Semaphore starts_;  ///< As many as the pool's own starts, and in addition to those.
  io::Timer ticker_;
};

}  // namespace sandpool::sandboxes
