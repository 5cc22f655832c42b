// The store as the loop sees it: its records in memory, and its changes made in order on a thread of their own.
#pragma once

#include "config/config.h"
#include "io/gate.h"
#include "io/semaphore.h"
#include "io/workers.h"
#include "store/store.h"

namespace sandpool::store {

class AsyncStore {
 public:
  /// Blocks while it opens the store. Throws Failure if that is unusable.
  AsyncStore(io::Loop& loop, const Config& config, const std::string& folder, const Store::InUse& in_use = {});

  /// It is asked to free some of an owner's storage when that is used up, and gives whether it has.
  void set_room_maker(std::function<io::Task<bool>(const Owner&)> make_room) { make_room_ = std::move(make_room); }

  /// It tells what else counts towards an owner's quota of storage.
  void set_other_storage(std::function<uint64_t(const Owner&)> size_of) { other_storage_ = std::move(size_of); }
  /// For that kind, which counts these `bytes` already. Throws `quota_exceeded`.
  io::Task<> require_room_for_other(Owner owner, uint64_t bytes);
  /// What that kind leaves of the quota.
  uint64_t storage_left(const Owner& owner) const;

  /// For workers.
  Store& blocking() { return store_; }

  // Only a sandbox's record has its `context`, and only until it is next written. `open` gives the whole of any.
  /// By its id or its name. Throws `not_found`, also for another owner's.
  const Record& find(const Owner& owner, std::string_view kind, const std::string& name) const;
  /// Oldest first. No two have the same `created_ms`, except sandboxes.
  std::vector<const Record*> list(std::string_view kind, const Owner* owner = nullptr) const;
  size_t count(std::string_view kind) const;
  /// Whether its entry has been neither deleted nor replaced.
  bool is_current(const Record& record) const;
  /// Throws if the name is taken or there are too many, in all or of the owner's.
  void require_room(const Owner& owner, std::string_view kind, const std::string& name) const;
  /// The id, if it is still a checkpoint's.
  std::string if_kept(const std::string& id) const { return records_.contains(id) ? id : ""; }

  io::Task<Entry> open(Record record);
  // The rest cannot be cancelled, so the records in memory always follow the disk.
  /// It is listed once it is on the disk. Gives the record as it is listed.
  io::Task<Record> put(Record record, Pin manifest);
  /// Takes the place of the entry with its id, which stays as it was if this fails.
  io::Task<Record> replace(Record record, Pin manifest);
  /// For what is kept with no entry, as a fork's state is. Throws `quota_exceeded`.
  io::Task<> claim(Owner owner, Pin manifest);
  io::Task<> update(Record record);
  io::Task<> set_labels(std::string id, protocol::StringMap labels);
  io::Task<> erase(std::string id);
  /// For a caller who does not wait. A failure is logged.
  void erase_later(const std::string& id) { std::ignore = erase(id); }

  /// Waits for what nobody else waits for: opening, erasing and freeing space.
  io::Task<> close() { return tasks_.close({Code::shutting_down, "the store is closing"}); }

 private:
  struct Kept {
    Record record;
    bool listed = true;
  };

  struct Allowance {
    std::optional<uint64_t> most;
    uint64_t other = 0;
  };

  const Kept* lookup(const Owner& owner, std::string_view kind, const std::string& name) const;
  /// Blocks.
  void require_storage(const Owner& owner, const Manifest& manifest, const Allowance& allowance, uint64_t more = 0);
  Allowance allowance_of(const Owner& owner) const;
  /// Runs `change` on the writer, and again each time that room is made after it has passed the owner's quota.
  io::Task<> within_quota(Owner owner, std::function<void()> change);
  uint64_t next_created_ms();
  void collect_later();
  io::Task<> collect();
  io::Task<> sweep();

  const Config& config_;
  std::function<io::Task<bool>(const Owner&)> make_room_;
  std::function<uint64_t(const Owner&)> other_storage_;
  Store store_;
  std::map<std::string, Kept> records_;
  uint64_t last_created_ms_ = 0;
  io::Timer collector_;
  /// One at a time for each owner, so that nobody's request waits behind a queue of them.
  io::FairSemaphore<Owner> deletions_;
  io::Gate tasks_;
  io::Workers writer_;
  io::Workers sweeper_;  ///< Frees the space of what has gone.
};

/// Throws `error` again, as a reason why the entry cannot be used.
[[noreturn]] void refuse(const Record& record, const Error& error);

}  // namespace sandpool::store
