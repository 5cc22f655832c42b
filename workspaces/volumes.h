// Named folders that outlive sandboxes. Each has any number of readers, or else one writer.
#pragma once

#include "config/quotas.h"
#include "machine/machine.h"
#include "protocol/ops/volumes.h"
#include "store/async_store.h"
#include "templates/registry.h"
#include "workspaces/volume_folder.h"

namespace sandpool::workspaces {

/// A sandbox is a reader or the writer of a volume for as long as it keeps this.
using VolumeUse = std::shared_ptr<void>;

class Volumes {
  struct Volume;

 public:
  /// One owner may have half of them.
  static constexpr size_t kMadeAtOnce = 4;
  static constexpr uint64_t kUsualSize = 8 * kGiB;

  /// One volume, ready for one sandbox.
  struct Taken {
    /// It has no disk yet. Saved memory can keep only a mount with this stamp, which is empty if it can keep none.
    MountedVolume mount;
    std::string next_stamp;  ///< The volume's, once the sandbox has it.
    VolumeFolder folder;
    uint64_t size = 0;
    VolumeUse use;
    std::shared_ptr<Volume> volume;
  };

  /// Blocks while it reads `folder`. Its work is done under `work_folder`, with names that look like sandboxes' ids.
  Volumes(io::Loop& loop, const Config& config, store::AsyncStore& store, const templates::Registry& templates,
          std::string folder, std::string work_folder);

  /// `input` is a socket.
  io::Task<protocol::VolumeInfo> create(Owner owner, std::string name, std::optional<uint64_t> size, Fd input);
  io::Task<protocol::VolumeList> list(Owner owner);
  /// Throws `conflict` if a sandbox has it.
  io::Task<> remove(Owner owner, std::string name);

  /// Throws `not_found` or `conflict`. `own` are the uses that the same sandbox has already. A writer that `goes_on`
  /// from where it was paused finds the volume as it left it.
  io::Task<Taken> take(Owner owner, MountedVolume wanted, std::vector<VolumeUse> own, bool goes_on);
  /// Before a machine can write to it. From then on, no saved memory knows the volume as it is.
  io::Task<> begin_writing(const Taken& taken);
  /// For a sandbox of an earlier daemon. It gives nothing for a volume that has gone.
  VolumeUse take_again(const Owner& owner, const MountedVolume& mount, const std::string& sandbox,
                       const std::shared_ptr<machine::Machine>& machine);
  /// Nobody whom that machine could disturb gets the volume before it has stopped.
  static void note_machine(const Taken& taken, machine::Machine& machine);
  io::Workers& workers() { return workers_; }

 private:
  struct Volume {
    VolumeFolder folder;
    VolumeRecord record;
    io::Semaphore turns;
    io::Condition<> let_go;
    std::weak_ptr<void> readers;  ///< They share one use.
    std::weak_ptr<void> writer;
    std::string writers_name;
    // Machines have these until they have stopped, which can be well after their sandboxes have ended.
    std::weak_ptr<void> read_by_machines;
    std::weak_ptr<void> written_by_machines;
    bool exists = true;  ///< Otherwise it is being made or deleted.
  };
  using Key = std::pair<Owner, std::string>;

  std::shared_ptr<Volume> find(const Owner& owner, const std::string& name) const;
  uint64_t size_of_all(const Owner& owner) const;
  io::Task<> fill(Owner owner, std::shared_ptr<Volume> volume, std::optional<uint64_t> size, const Fd& input);
  static VolumeUse use_of(Volume& volume, bool read_only);
  static void attach(const std::shared_ptr<Volume>& volume, bool read_only, machine::Machine& machine);
  static void require_free(const Volume& volume, bool to_read, const std::vector<VolumeUse>& own);
  static protocol::VolumeInfo describe(const Volume& volume);
  io::Task<> change(std::shared_ptr<Volume> volume, bool for_writer, std::string stamp);

  io::Loop& loop_;
  const Config& config_;
  store::AsyncStore& store_;
  const templates::Registry& templates_;
  std::string folder_;
  std::string work_folder_;
  std::map<Key, std::shared_ptr<Volume>> all_;
  WorkLimit making_{kMadeAtOnce, "new volumes"};
  io::Workers makers_;
  io::Workers workers_;
};

}  // namespace sandpool::workspaces
