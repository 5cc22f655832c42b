// Unpacks entries of the store into snapshots that can be cloned, and keeps the latest ready.
#pragma once

#include "store/async_store.h"
#include "templates/snapshots.h"
#include "vmm/backends.h"

namespace sandpool::machine {

class Loader {
 public:
  /// One that nobody has used for this long is let go.
  static constexpr Millis kKeptFor = std::chrono::minutes(10);

  /// Its files have no names, or names in `folder` that look like sandboxes' ids.
  Loader(io::Loop& loop, const Config& config, const vmm::Choices& backends, store::AsyncStore& shelf,
         std::string folder);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  /// With `from_disk`, the snapshot is of a guest that has just booted from the entry's disk. Errors name the entry.
  io::Future<templates::LoadedSnapshot> load(store::Entry entry, bool from_disk, bool keep = true);
  /// Gets it ready in the background, if it fits, when nothing else is being loaded. Only the latest is remembered.
  void prefetch(const store::Record& record);
  /// Starts a machine from it, with no network, and throws `conflict` if that does not answer. Any other error means
  /// that it could not be tried. Blocks.
  void try_out(const store::Pin& manifest);
  void forget(const std::string& id);
  /// Interrupts boots, and fetches nothing more.
  void stop();

  /// Lets go of old ones. Returns the memory of all that are loaded or have machines.
  uint64_t tidy();
  uint64_t shared_bytes() const { return shared_bytes_; }

 private:
  struct Cached {
    std::string id;
    std::optional<templates::LoadedSnapshot> loaded;
    std::vector<std::function<void(Result<templates::LoadedSnapshot>)>> waiters;
    uint64_t bytes = 0;
    TimePoint used;
  };
  struct Disposer {
    std::mutex mutex;
    io::Workers* workers;
  };

  void on_loaded(const std::string& key, Result<templates::LoadedSnapshot> result);
  void evict();

  // On a worker.
  std::shared_ptr<const vmm::Backend> backend_named(const std::string& name);
  templates::LoadedSnapshot unpack(const store::Pin& manifest);
  store::Pin boot(const store::Pin& manifest);
  Fd unpack_part(const store::Manifest& manifest, const store::Part& part, bool in_memory);

  io::Loop& loop_;
  const Config& config_;
  store::AsyncStore& store_;
  std::string folder_;
  std::mutex backends_mutex_;
  std::map<std::string, std::shared_ptr<const vmm::Backend>, std::less<>> backends_;
  std::map<std::string, Cached> cache_;
  std::vector<std::weak_ptr<const templates::Origin>> origins_;
  uint64_t shared_bytes_ = 0;
  size_t loading_ = 0;
  std::optional<store::Record> next_prefetch_;
  std::atomic<bool> stopping_ = false;
  std::shared_ptr<Disposer> disposer_;
  io::Workers workers_;
};

}  // namespace sandpool::machine
