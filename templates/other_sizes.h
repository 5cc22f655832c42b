// Snapshots of templates on other hardware, for sandboxes that do not fit in their template's.
#pragma once

#include "machine/loader.h"
#include "templates/registry.h"

namespace sandpool::templates {

class OtherSizes {
 public:
  /// Beyond this many, the one that was used longest ago must be booted again.
  static constexpr size_t kMostKept = 32;
  /// Of those, only so many stay in memory, and only for `limits.sleep_after`.
  static constexpr size_t kMostLoaded = 8;
  /// One owner may have half of them. The others wait.
  static constexpr size_t kBootedAtOnce = 4;
  /// For each owner.
  static constexpr size_t kMostAwaited = 32;

  struct Wanted {
    Size size;
    VolumeDisks volume_disks;

    auto operator<=>(const Wanted&) const = default;  // NOLINT(modernize-use-nullptr): as for Owner
  };

  /// Machines get their folders under `folder`.
  OtherSizes(io::Loop& loop, const Config& config, const Registry& registry, store::AsyncStore& store,
             machine::Loader& loader, std::string folder);

  /// Callers who ask at once share one boot, which goes on once it has begun. `usual` is the template's own snapshot.
  io::Task<machine::LoadedSnapshot> obtain(Owner owner, std::shared_ptr<const Template> of,
                                           std::shared_ptr<const machine::Origin> usual, Wanted wanted,
                                           std::optional<Millis> wait);
  io::Task<> close() { return tasks_.close({Code::shutting_down, "the daemon is shutting down"}); }

 private:
  /// The first stands for one version of a template.
  using Key = std::pair<std::string, Wanted>;
  struct Kept {
    io::Condition<machine::LoadedSnapshot> ready;
    std::optional<machine::LoadedSnapshot> loaded;
    /// For a client's template. A configured one is in the cache instead.
    std::optional<store::Entry> entry;
    std::optional<Owner> loader;                               ///< Who asked first, while it is being loaded.
    std::shared_ptr<void> callers = std::make_shared<bool>();  ///< Each has a copy.
    TimePoint used;
  };

  io::Task<> load(Owner owner, std::shared_ptr<const Template> of, Key key);
  io::Task<machine::LoadedSnapshot> load_configured(const Template& of, Wanted wanted);
  io::Task<machine::LoadedSnapshot> load_built(const Template& of, Wanted wanted, Kept& kept);
  void tidy();

  const Config& config_;
  const Registry& registry_;
  store::AsyncStore& store_;
  machine::Loader& loader_;
  std::string folder_;
  std::map<Key, Kept> kept_;
  io::Loop& loop_;
  io::FairSemaphore<Owner> boots_;
  io::Timer ticker_;
  io::Workers workers_;
  io::Gate tasks_;
};

}  // namespace sandpool::templates
