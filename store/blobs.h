// The store's packs and whole files: their names, their space, and reading them back. Blocks; for any thread.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "store/manifest.h"

namespace sandpool::store {

class Blobs {
 public:
  /// What comes from a configured template is the operator's, and does not count against the quota.
  enum class Source { checkpoint, base };

  explicit Blobs(std::string folder);

  const std::string& folder() const { return folder_; }
  std::string path(const std::string& name) const { return folder_ + "/" + name; }
  /// A name holds the blob's digest, which is empty until it has been written.
  static std::string new_name(Source source, std::string_view ending, const std::string& digest = "");
  static Source source_of(std::string_view name);
  static std::string digest_in(const std::string& name);
  std::vector<std::string> names() const;
  /// The whole files that claim this digest.
  std::vector<std::string> names_for(Source source, const std::string& digest) const;

  /// Counts the space that it takes now, which is none if it has gone. Returns that.
  uint64_t measure(const std::string& name);
  /// As it was last measured.
  uint64_t size(const std::string& name) const;
  void remove(const std::string& name);
  /// Does not block.
  uint64_t bytes(Source source) const { return source == Source::base ? base_bytes_ : checkpoint_bytes_; }

  // These throw `corrupt`, and remember the blob as damaged.
  /// Gives the pieces that are not zeros, in order.
  void read(const Manifest& manifest, const Part& part,
            const std::function<void(uint64_t offset, std::string_view)>& take);
  /// Returns its path. It is read again only if it has changed.
  std::string check_file(const Blob& file);
  std::string check_file(const Manifest& manifest, std::string_view role);

  /// Reads what the manifest needs of each pack that is new to this daemon or has changed, and marks any damage.
  void check_pages(const Manifest& manifest);
  /// Throws `corrupt` if it names a blob that is marked.
  void require_undamaged(const Manifest& manifest) const;
  /// The mark lasts until the file changes.
  bool damaged(const std::string& name) const;
  void mark_damaged(const std::string& name);
  /// A file that has just been written from bytes with its digest need not be read back.
  void mark_checked(const std::string& name);
  /// Changes if any blob of the manifest does.
  std::string stamp(const Manifest& manifest) const;

 private:
  std::string stamp(const std::string& name) const;

  std::string folder_;
  mutable std::mutex mutex_;
  std::map<std::string, uint64_t> sizes_;
  std::map<std::string, std::string> checked_;
  std::map<std::string, std::string> damaged_;
  std::atomic<uint64_t> checkpoint_bytes_ = 0;
  std::atomic<uint64_t> base_bytes_ = 0;
};

/// Gives all of a file in pieces.
void read_whole(const std::string& path, const std::function<void(std::string_view)>& take);
std::string digest_of_file(const std::string& path);

}  // namespace sandpool::store
