// The one way for a sandbox to get a machine: from a template's pool, or from saved memory or a saved disk.
#pragma once

#include <variant>

#include "machine/loader.h"
#include "pool/pool.h"
#include "templates/builds/image_templates.h"
#include "templates/other_sizes.h"
#include "workspaces/volume_mounts.h"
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
    // For a sandbox that has a machine already, or has had one.
    uint64_t replaced_memory = 0;
    std::vector<workspaces::VolumeUse> own_volumes;
    /// The new machine is about to get a volume. That is as late as its VMM allows.
    std::function<io::Task<>()> make_way;
  };

  struct Order {
    Owner owner;
    std::variant<FromTemplate, FromSaved, FromImage> source;
    std::optional<Millis> wait;
    std::optional<workspaces::Workspaces::Opened> workspace;
    std::optional<std::string> user;  ///< Who owns the files of its workspace and volumes, if not the template's user.
    bool read_only = false;
    protocol::WantedSize size;
    std::optional<std::vector<MountedVolume>> volumes;  ///< Otherwise those of its source.
  };

  Provisioner(io::Loop& loop, const Config& config, const templates::Registry& templates,
              templates::ImageTemplates& images, templates::OtherSizes& other_sizes, pool::Pool& pool,
              machine::Loader& loader, workspaces::Workspaces& workspaces, workspaces::Volumes& volumes,
              machine::DiskWatch& disk);

  /// Null if it has not been made.
  FromTemplate template_of_image(const Owner& owner, const std::string& image) const {
    return images_.lookup(owner, image);
  }
  /// The short cut for a template that has a warm machine.
  std::optional<pool::Lease> take_warm(const templates::Template& wanted, const Owner& owner);
  /// Its memory counts towards the owner's quota, even beyond that.
  void count_memory(const Owner& owner, pool::Lease& lease);
  workspaces::Volumes& volumes() { return volumes_; }
  /// Running machines: all that were ordered, or none. Only a request for slots can order more than one.
  io::Task<std::vector<pool::Lease>> provision(Order order);

  /// Throws `bad_request` if the template could never have that many `copies` beside the `originals`.
  void require_room_for_copies(const Owner& owner, const std::string& template_name, uint64_t copies,
                               uint64_t originals) const;
  /// It is likely to be ordered soon.
  void prefetch(const store::Record& checkpoint) { loader_.prefetch(checkpoint); }

 private:
  /// What has been settled for an order's machines.
  struct Start {
    Size size;
    FromTemplate home;
    std::shared_ptr<const TemplateConfig> settings;
    FromSaved saved;  ///< It has no entry if they start from a template.
    std::vector<workspaces::Volumes::Taken> volumes;
    std::optional<machine::LoadedSnapshot> from;
  };

  io::Task<std::vector<pool::Lease>> start_template(const Order& order, FromTemplate wanted);
  io::Task<std::vector<pool::Lease>> start_saved(const Order& order, const FromSaved& saved);
  io::Task<> take_volumes(const Order& order, std::vector<MountedVolume> wanted, Start& start);
  io::Task<std::vector<pool::Lease>> start_in_slots(const Order& order, Start& start);
  io::Task<pool::Lease> start_one(io::Gate& batch, pool::Lease lease,
                                  std::shared_ptr<const std::pair<Order, Start>> shared);
  [[noreturn]] void explain_failed_start(const FromSaved& saved, const Error& error);
  io::Task<> fit_out(const Order& order, const Start& start, const workspaces::VolumeMounts& mounts,
                     pool::Lease& lease);
  io::Task<> mount_volumes(const Order& order, const Start& start, const workspaces::VolumeMounts& mounts,
                           pool::Lease& lease);
  io::Task<> attach_workspace(const Order& order, pool::Lease& lease);
  void count_shared_memory();

  io::Loop& loop_;
  const Config& config_;
  const templates::Registry& templates_;
  templates::ImageTemplates& images_;
  templates::OtherSizes& other_sizes_;
  pool::Pool& pool_;
  machine::Loader& loader_;
  workspaces::Workspaces& workspaces_;
  workspaces::Volumes& volumes_;
  machine::DiskWatch& disk_;
  MemoryQuota memory_quota_;
  io::Semaphore starts_;  ///< As many as the pool's own starts, and in addition to those.
  io::Timer ticker_;
};

}  // namespace sandpool::sandboxes
