// A manifest in the making. It keeps only the pages that its ancestors lack. Blocks; for one thread at a time.
//
// A guest may be paused while its pages come in. So they are only hashed and set aside then, and compressed and made
// safe by `finish`.
#pragma once

#include <stop_token>
#include <unordered_map>

#include "store/hash.h"
#include "store/pack.h"
#include "store/parts.h"
#include "store/store.h"

namespace sandpool::store {

class ManifestWriter final : public PartSink {
 public:
  enum class Purpose {
    checkpoint,
    rescue,  ///< It may pass the quota, as a sandbox would be lost otherwise.
    base,
  };

  /// Each checkpoint of a chain leaves a few pages that the later ones still need, and every pack that a manifest names
  /// costs time and room. So once it has more than this many small ones, their pages are copied into the new pack.
  static constexpr size_t kMostSmallPacks = 32;
  /// A pack counts as small if fewer pages than this are needed of it.
  static constexpr uint64_t kSmallPackPages = 256;

  /// It starts as a copy of `origin`, and may use the pages of `parent` too.
  ManifestWriter(Store& store, Purpose purpose, const Pin& origin = nullptr, const Pin& parent = nullptr);
  ManifestWriter(const ManifestWriter&) = delete;
  ManifestWriter& operator=(const ManifestWriter&) = delete;
  /// Removes all that it wrote, unless it was finished.
  ~ManifestWriter() override;

  void begin(std::string_view name, uint64_t size, Rest rest) override;
  void add(uint64_t offset, std::string_view pages) override;
  void drop(std::string_view name);
  /// But the root.
  void drop_all();
  /// From now on it may use any page of that one too, its root's included. The two may come from different hands, and a
  /// hash can be forged, so each such page is compared first.
  void borrow_from(const Pin& other);
  /// As a part, so that it can share its pages with other roots.
  void add_root(const Fd& file, const std::stop_token& stop);

  void copy_file(std::string_view role, const std::string& path);
  /// The same blob, if `holder` has one in that role.
  void share_file(std::string_view role, const Pin& holder);
  void add_file(std::string_view role, const Fd& file, const std::stop_token& stop);
  /// `next` gives an empty piece at the end.
  void receive_file(std::string_view role, const std::function<std::string_view()>& next);

  /// All that it names is on the disk when this returns.
  Pin finish(const Hardware& hardware);

 private:
  struct Location {
    uint32_t pack;
    uint64_t slot;

    auto operator<=>(const Location&) const = default;
  };
  using Moves = std::map<Location, Location>;
  struct HashOfHash {
    size_t operator()(const Hash& hash) const { return hash.low; }
  };

  /// Returns its parts in terms of the packs here, with each page at the location where it was first known.
  std::vector<Part> learn(const Manifest& manifest);
  static void move_pages(std::vector<Part>& parts, const Moves& moves);
  uint32_t index_of(const Blob& pack);
  std::optional<Location> borrowed(const Hash& hash, std::string_view page);
  Location location_of(std::string_view page);
  Location add_new(std::string_view page, const Hash& hash);
  void absorb_small_packs();
  void end_part();
  void write_pack();
  void charge(uint64_t bytes);
  Blobs::Source source() const { return purpose_ == Purpose::base ? Blobs::Source::base : Blobs::Source::checkpoint; }
  std::string new_blob(std::string_view ending, const std::string& digest = "");
  std::string name_blob(const std::string& written, std::string_view ending, const std::string& digest);

  Store& store_;
  Purpose purpose_;
  std::vector<Pin> ancestors_;
  Manifest manifest_;  // its first pack is the new one
  std::map<std::string, uint32_t> pack_indices_;
  std::unordered_map<Hash, Location, HashOfHash> known_;
  std::unordered_map<Hash, Location, HashOfHash> on_loan_;
  std::map<uint32_t, Pack> lenders_;
  std::optional<Part> changes_;
  Rest rest_ = Rest::zeros;
  uint64_t next_page_ = 0;
  /// The new pages: the first in `spool_`, and the latest in `fresh_`.
  std::vector<Hash> hashes_;
  Fd spool_;
  uint64_t spooled_ = 0;
  std::string fresh_;
  std::vector<std::string> protected_;
  uint64_t charged_ = 0;
};

}  // namespace sandpool::store
