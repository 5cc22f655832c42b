// Saved machines on the disk: a catalogue of entries, the blobs that they share, and the removal of what none needs.
// Any thread may use it. All of it blocks, except `usage` and `may_have_garbage`.
//
// A blob is on the disk before an entry names it, and is removed only after the last such entry has gone. So a crash
// leaves at most blobs that nothing names, and the next start removes them.
#pragma once

#include <list>
#include <set>

#include "store/blobs.h"
#include "store/catalogue.h"
#include "store/parts.h"

namespace sandpool::store {

struct Entry {
  Record record;
  Pin manifest;
  std::string stamp;  ///< From `open`. It changes if any of its files does.
};

/// A configured template, as its first checkpoint copies it in. Its files are open, as the cache may be rebuilt.
struct BaseSnapshot {
  std::string key;
  Hardware hardware;
  Parts parts;
  Parts files;  ///< By role.
};

class Store {
 public:
  struct Usage {
    uint64_t bytes;  ///< What counts against the quota.
    uint64_t base_bytes;
  };

  using Pinner = std::function<Pin(Manifest)>;
  /// Pins what is in use although no entry may name it, as a machine that has outlived a daemon can have.
  using InUse = std::function<void(const Pinner&)>;

  Store(const std::string& folder, uint64_t quota, const InUse& in_use = {});

  std::vector<Record> records();
  /// Throws `not_found` or `corrupt`.
  Entry open(const std::string& id);
  void put(const Record& record, const Pin& manifest);
  void update(const Record& record);
  /// Its blobs stay until the next `collect`.
  void erase(const std::string& id);
  /// Removes what neither an entry nor a pin needs.
  void collect();
  /// Sets aside the space that the next `erase` may need, if there is any.
  void reserve_space() const;

  /// It stays pinned as long as the store is open.
  Pin base(const BaseSnapshot& base);

  Blobs& blobs() { return blobs_; }
  Usage usage() const {
    return {blobs_.bytes(Blobs::Source::checkpoint) + catalogue_bytes_, blobs_.bytes(Blobs::Source::base)};
  }
  /// What an owner's entries and pins take of that, and what they would with `more`. A shared blob counts once.
  std::pair<uint64_t, uint64_t> usage_of(const Owner& owner, const Manifest& more);
  /// The pin counts as the owner's for as long as anything holds it. `open` and `put` do this for an entry's owner.
  void claim(const Owner& owner, const Pin& manifest);
  bool may_have_garbage() const { return pin_count_ > 0 || has_doubts_; }

 private:
  friend class ManifestWriter;

  struct Pinned {
    std::weak_ptr<const Manifest> manifest;
    std::string id;
    Uses uses;
    std::set<Owner> owners;
  };

  Pin pin(Manifest manifest);
  void claim_locked(const Owner& owner, const Pin& manifest);
  void let_go(const OwnedUses& holding);
  Pin copy_in(const BaseSnapshot& base, const std::string& id);

  // In collection.cpp, as are `collect`, `protect` and `release`.
  void doubt(const Uses& lost);
  /// Removes what nothing needs of that blob. If `lost` is given, no other frames can have become unneeded.
  void tidy(const std::string& name, const std::string* lost = nullptr);

  // For writers.
  /// Throws `no_space` if `limited` and the quota is used up.
  void charge(uint64_t bytes, uint64_t so_far, bool limited);
  void protect(const std::string& blob);
  void release(const std::vector<std::string>& blobs, uint64_t charged);

  uint64_t quota_;
  Blobs blobs_;
  std::mutex mutex_;
  Catalogue catalogue_;
  std::list<Pinned> pins_;
  std::multiset<std::string> protected_;
  Uses doubtful_;  ///< What has lost a use.
  std::atomic<bool> has_doubts_ = false;
  std::mutex collection_mutex_;
  std::map<Owner, UseCounts> use_counts_;  ///< Only for owners whose usage has been asked for.
  std::atomic<uint64_t> charged_ = 0;
  std::atomic<uint64_t> catalogue_bytes_ = 0;
  std::atomic<size_t> pin_count_ = 0;
  std::mutex bases_mutex_;
  std::map<std::string, Pin> bases_;
};

}  // namespace sandpool::store
