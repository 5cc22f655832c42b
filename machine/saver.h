// Copies a sandbox's state into the store, with as little of the work as possible done while its guest waits.
#pragma once

#include "machine/loader.h"
#include "sandboxes/sandboxes.h"
#include "store/manifest_writer.h"

namespace sandpool::machine {

class Saver {
 public:
  /// Each has a thread, so a paused guest never waits for one. One owner may have half of them.
  static constexpr size_t kAtOnce = 8;

  struct Captured {
    store::Pin manifest;
    std::chrono::microseconds pause{0};
    bool failed_trial = false;  ///< Only in a rescue. For any other purpose, that is an error.
  };

  Saver(io::Loop& loop, pool::Pool& pool, store::AsyncStore& shelf, Loader& loader)
      : pool_(pool), store_(shelf), loader_(loader), gate_(loop, kAtOnce), workers_(loop, kAtOnce) {}

  /// The caller has the lease's turn. The guest is left running or paused as it was, whether or not this succeeds.
  io::Future<Captured> capture(const sandboxes::Lease& lease,
                               store::ManifestWriter::Purpose purpose = store::ManifestWriter::Purpose::checkpoint);

 private:
  io::Future<std::chrono::microseconds> read_into(store::ManifestWriter& writer, pool::SlotId slot, bool paused);
  Machine& sandbox(pool::SlotId slot) const { return *pool_.leased(slot).sandbox; }

  pool::Pool& pool_;
  store::AsyncStore& store_;
  Loader& loader_;
  io::SharedGate<Owner> gate_;
  io::Workers workers_;
};

store::Context context_of(const TemplateConfig& settings, protocol::Acquire terms = {});
/// What any entry that is made from a lease starts as.
store::Record record_of(const sandboxes::Lease& lease, std::string_view kind, std::string id);
/// The settings of the template that an entry came from, and with `and_terms` those of its lease on top.
std::shared_ptr<TemplateConfig> settings_of(const store::Record& record, bool and_terms);

}  // namespace sandpool::machine
