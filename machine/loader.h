// Unpacks entries of the store into snapshots that can be cloned, and keeps the latest ready.
#pragma once

#include "machine/origin.h"
#include "store/async_store.h"
#include "vmm/backends.h"

namespace sandpool::machine {

class Loader {
 public:
  /// One that nobody has used for this long is let go.
  static constexpr Millis kKeptFor = std::chrono::minutes(10);

  /// Its files have no names, or names in `folder` that look like sandboxes' ids.
  Loader(io::Loop& loop, const Config& config, const vmm::Choices& backends, store::AsyncStore& store,
         std::string folder);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  /// With `from_disk`, the snapshot is of a guest that has just booted from the entry's disk. Errors name the entry.
  io::Task<LoadedSnapshot> load(store::Entry entry, bool from_disk, bool keep = true);
  /// Gets it ready in the background, if it fits, when nothing else is being loaded. Only the latest is remembered.
  void prefetch(const store::Record& record);
  /// Starts a machine from it, with no network, and throws `conflict` if that does not answer. Any other error means
  /// that it could not be tried. Blocks.
  void try_out(const store::Pin& manifest);
  /// For machines that have outlived a daemon. It finds their back end, and throws if that may not run here. Blocks.
  std::shared_ptr<const Origin> take_over(Origin origin);
  /// With the entry's own kernel and agent, and a new disk. `root` gets what must be kept while the spec is used.
  /// Blocks.
  vmm::MachineSpec spec_to_boot(const store::Manifest& manifest, std::shared_ptr<const Fd>& root);
  /// Throws if that may not run here. Blocks.
  std::shared_ptr<const vmm::Backend> backend_named(const std::string& name);
  void forget(const std::string& id);
  /// Interrupts boots, and fetches nothing more.
  void stop();
  /// Waits for what is being loaded.
  io::Task<> close() { return tasks_.close({Code::shutting_down, "the daemon is shutting down"}); }

  /// Lets go of old ones. Returns the memory of all that are loaded or have machines.
  uint64_t tidy();
  uint64_t shared_bytes() const { return shared_bytes_; }

 private:
  struct Cached {
    io::Condition<LoadedSnapshot> ready;
    std::string id;
    std::optional<LoadedSnapshot> loaded;
    uint64_t bytes = 0;
    TimePoint used;
  };
  struct Root {
    std::mutex unpacking;
    std::shared_ptr<const Fd> file;
  };
  struct Disposer {
    std::mutex mutex;
    io::Workers* workers;
  };

  io::Task<> load_into_cache(std::string key, store::Pin manifest, bool from_disk);
  io::Task<> open_and_load(store::Record record);
  void evict();

  /// Its end is left to a worker, as closing large files would hold the loop up.
  template <class T>
  std::shared_ptr<const T> ending_on_worker(std::shared_ptr<const T> object) const;

  // On a worker.
  std::shared_ptr<const Fd> unpack_root(const store::Manifest& manifest);
  vmm::MachineSpec spec_of(const store::Manifest& manifest, std::shared_ptr<const Fd>& root);
  LoadedSnapshot unpack(const store::Pin& manifest);
  store::Pin boot(const store::Pin& manifest);
  Fd unpack_part(const store::Manifest& manifest, const store::Part& part, bool in_memory);

  io::Loop& loop_;
  const Config& config_;
  store::AsyncStore& store_;
  std::string folder_;
  std::mutex backends_mutex_;
  std::map<std::string, std::shared_ptr<const vmm::Backend>, std::less<>> backends_;
  std::mutex roots_mutex_;
  std::map<std::string, std::weak_ptr<Root>> roots_;
  std::map<std::string, Cached> cache_;
  std::vector<std::weak_ptr<const Origin>> origins_;
  uint64_t shared_bytes_ = 0;
  size_t loading_ = 0;
  std::optional<store::Record> next_prefetch_;
  std::stop_source stopping_ = io::new_stop_source();
  io::Gate tasks_;
  std::shared_ptr<Disposer> disposer_;
  io::Workers workers_;
};

}  // namespace sandpool::machine
