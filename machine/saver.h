// Copies a machine's state into the store, with as little of the work as possible done while its guest waits.
#pragma once

#include "machine/disk_watch.h"
#include "machine/loader.h"
#include "machine/machine.h"
#include "store/manifest_writer.h"

namespace sandpool::machine {

class Saver {
 public:
  /// Each has a thread, so a paused guest never waits for one. One owner may have half of them.
  static constexpr size_t kAtOnce = 8;

  using Purpose = store::ManifestWriter::Purpose;

  struct Options {
    Owner owner;
    std::string parent;  ///< A checkpoint whose pages it may share.
    bool paused = false;
    Purpose purpose = Purpose::checkpoint;
  };

  struct Saved {
    store::Pin manifest;
    std::chrono::microseconds pause{0};
    bool failed_trial = false;  ///< Only in a rescue. For any other purpose, that is an error.
  };

  Saver(io::Loop& loop, store::AsyncStore& store, Loader& loader, DiskWatch& disk)
      : store_(store), loader_(loader), disk_(disk), permits_(loop, kAtOnce), workers_(loop, kAtOnce) {}

  /// Throws `no_space` if the host's disk is full. A rescue is tried regardless.
  void require_room(Purpose purpose);
  /// Nothing else may pause or resume the machine meanwhile. Its guest is left running or paused as it was, whether or
  /// not this succeeds. The manifest is in the store, but has no entry there yet.
  io::Task<Saved> save(std::shared_ptr<Machine> machine, Options options);

 private:
  std::unique_ptr<store::ManifestWriter> begin_manifest(const store::Pin& base, const std::string& parent,
                                                        Purpose purpose);
  io::Task<std::chrono::microseconds> read_guest(Machine& machine, bool paused, store::ManifestWriter& writer);
  io::Task<> read_while_frozen(Machine& machine, bool paused, store::ManifestWriter& writer);
  bool passes_trial(const store::Pin& manifest, Purpose purpose);

  store::AsyncStore& store_;
  Loader& loader_;
  DiskWatch& disk_;
  io::FairSemaphore<Owner> permits_;
  io::Workers workers_;
};

}  // namespace sandpool::machine
