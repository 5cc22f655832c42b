// One volume on the host's disk. docs/store.md has the format. All of this blocks.
//
// The host never mounts the image. Only jailed programs and guests read what is in it.
#pragma once

#include "images/cache.h"
#include "jail/jail.h"
#include "protocol/fields.h"

namespace sandpool::workspaces {

struct VolumeRecord {
  static constexpr uint64_t kFormat = 1;

  uint64_t format = kFormat;
  uint64_t uid = 0;
  std::string tenant;
  std::string name;
  uint64_t size = 0;
  uint64_t created_ms = 0;
  /// It changes before each machine that may write gets the volume. A mount in saved memory is good only with the same.
  std::string stamp;
  /// A writer has had it since it was last made ready for readers.
  bool was_written = false;

  void fields(auto& v) {
    v.required("format", format);
    v.required("uid", uid);
    v.required("tenant", tenant);
    v.required("name", name);
    v.required("size", size);
    v.required("created_ms", created_ms);
    v.required("stamp", stamp);
    v.required("was_written", was_written);
  }
};

class VolumeFolder {
 public:
  explicit VolumeFolder(std::string path) : path_(std::move(path)) {}

  std::string image() const { return path_ + "/image"; }
  /// Its first files, for guests that have no disks. It goes when the volume is first written to.
  std::string archive() const { return path_ + "/files.tar"; }
  uint64_t used_bytes() const;

  /// Nothing if its making or its removal was cut short. Throws `corrupt` or `unsupported`.
  std::optional<VolumeRecord> read_record() const;
  /// The volume exists once this has returned for the first time.
  void write_record(const VolumeRecord& record) const;

  /// Makes the folder, with all of the input as its archive. Gives the size of that, which may be up to `limit`.
  uint64_t receive(const Fd& input, uint64_t limit) const;
  /// Of that archive. `work` is a folder that it may make and remove.
  void make_image(const jail::Jail& jail, uint64_t size, const std::string& work, const std::stop_token& stop) const;
  void ready_for_writer() const;
  /// A writer is killed with its volume mounted, and a reader could not finish what that left in the journal.
  void ready_for_readers(const jail::Jail& jail, uint64_t size, const std::string& work) const;
  void remove() const;

 private:
  std::string record() const { return path_ + "/record"; }

  std::string path_;
};

}  // namespace sandpool::workspaces
