// The part of the store that removes what nothing needs. Files are changed outside its lock, so that nobody waits.
#include <fcntl.h>

#include <algorithm>

#include "core/error.h"
#include "store/pack.h"
#include "store/store.h"

namespace sandpool::store {
namespace {

void add_frames(std::string& frames, const std::string& more) {
  frames.resize(std::max(frames.size(), more.size()));
  std::transform(more.begin(), more.end(), frames.begin(), frames.begin(), std::bit_or());
}

bool has_frames(std::string frames, const std::string& wanted) {
  const std::string before = frames;
  add_frames(frames, wanted);
  return frames == before;
}

}  // namespace

void Store::doubt(const Uses& lost) {
  for (const auto& [name, frames] : lost) add_frames(doubtful_[name], frames);
  has_doubts_ = !doubtful_.empty();
}

void Store::collect() {
  const std::lock_guard collecting(collection_mutex_);
  std::unique_lock lock(mutex_);
  pins_.remove_if([this](const Pinned& pinned) {
    if (!pinned.manifest.expired()) return false;
    if (!catalogue_.has_manifest(pinned.id)) doubt(pinned.uses);
    return true;
  });
  pin_count_ = pins_.size();
  catalogue_bytes_ = catalogue_.size();
  const Uses doubtful = std::exchange(doubtful_, {});
  has_doubts_ = false;
  lock.unlock();
  for (const auto& [name, frames] : doubtful) tidy(name, &frames);
}

// Thousands of entries may use a blob, but the first few mostly show that nothing of it is lost.
void Store::tidy(const std::string& name, const std::string* lost) {
  Fd removed;  // its blocks are freed when it is closed, which is after the lock
  std::unique_lock lock(mutex_);
  if (protected_.contains(name)) return;
  std::string frames;
  bool used = false;
  bool all_needed = false;
  const auto count = [&](const std::string& use) {
    used = true;
    add_frames(frames, use);
    all_needed = all_needed || use.empty() || (lost != nullptr && has_frames(frames, *lost));
    return !all_needed;
  };
  for (const Pinned& pinned : pins_) {
    if (const auto use = pinned.uses.find(name); use != pinned.uses.end()) count(use->second);
  }
  if (!all_needed) catalogue_.visit_uses(name, count);
  if (all_needed) return;
  if (!used) {
    removed.reset(::open(blobs_.path(name).c_str(), O_PATH | O_CLOEXEC));
    return blobs_.remove(name);
  }
  lock.unlock();  // a frame that nothing needs now is never needed again
  try {
    Pack(blobs_.path(name), Blobs::digest_in(name)).keep_only(frames);
  } catch (const Failure&) {
    // A damaged pack is left as it is, and reported when it is read.
  }
  blobs_.measure(name);
}

void Store::protect(const std::string& blob) {
  const std::lock_guard lock(mutex_);
  protected_.insert(blob);
}

void Store::release(const std::vector<std::string>& blobs, uint64_t charged) {
  charged_ -= charged;
  std::unique_lock lock(mutex_);
  for (const std::string& blob : blobs) protected_.erase(protected_.find(blob));
  lock.unlock();
  for (const std::string& blob : blobs) tidy(blob);
}

}  // namespace sandpool::store
