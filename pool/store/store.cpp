#include "pool/store/store.h"

#include <sys/stat.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "core/paths.h"
#include "core/text.h"
#include "pool/store/draft.h"
#include "pool/store/pack.h"
#include "vmm/storage.h"

namespace sandpool::pool::store {
namespace {

Uses uses_in(const Manifest& manifest) {
  Uses uses;
  for (const Blob& file : manifest.files) uses[file.name];
  for (const Part& part : manifest.parts) {
    for (const Run& run : part.runs) {
      std::string& frames = uses[manifest.packs.at(run.pack).name];
      const uint64_t last = (run.slot + run.count - 1) / kFramePages;
      frames.resize(std::max(frames.size(), last / 8 + 1));
      for (uint64_t frame = run.slot / kFramePages; frame <= last; ++frame)
        frames[frame / 8] |= static_cast<char>(1 << frame % 8);
    }
  }
  return uses;
}

/// With a new catalogue in place of a lost one, every blob would be taken for garbage.
const std::string& with_catalogue(const std::string& folder, const Blobs& blobs) {
  struct stat status {};
  if (blobs.names().empty() || (stat((folder + "/catalogue.db").c_str(), &status) == 0 && status.st_size > 0))
    return folder;
  throw Failure(Code::corrupt, cat(folder,
                                   " holds checkpoints but has lost catalogue.db; put back a copy of the folder, "
                                   "or move it away to start without checkpoints"));
}

}  // namespace

Store::Store(const std::string& folder, uint64_t quota)
    : quota_(quota), blobs_(folder + "/blobs"), catalogue_(with_catalogue(folder, blobs_)) {
  for (const std::string& place : {folder, parent_path(folder)}) flush_to_disk(place);
  for (const std::string& id : catalogue_.idle_bases()) catalogue_.erase(id);
  for (std::string& name : blobs_.names()) doubtful_.insert(std::move(name));
  collect_locked();
}

std::vector<Record> Store::records() {
  const std::lock_guard lock(mutex_);
  return catalogue_.records();
}

Pin Store::pin(Manifest manifest) {
  for (const Pinned& pinned : pins_) {
    if (Pin same = pinned.id == manifest.id ? pinned.manifest.lock() : nullptr) return same;
  }
  Pin pinned(new Manifest(std::move(manifest)));
  pins_.push_back({pinned, pinned->id, uses_in(*pinned)});
  ++pin_count_;
  return pinned;
}

Entry Store::open(const std::string& id) {
  const std::lock_guard lock(mutex_);
  auto [record, manifest] = catalogue_.get(id);
  std::string stamp = blobs_.stamp(manifest);
  const Pin pinned = pin(std::move(manifest));
  claim_locked(record.owner, pinned);
  return {std::move(record), pinned, std::move(stamp)};
}

void Store::claim(const Owner& owner, const Pin& manifest) {
  const std::lock_guard lock(mutex_);
  claim_locked(owner, manifest);
}

void Store::claim_locked(const Owner& owner, const Pin& manifest) {
  for (Pinned& pinned : pins_) {
    if (pinned.id == manifest->id) pinned.owners.insert(owner);
  }
}

void Store::put(const Record& record, const Pin& manifest) {
  blobs_.check_pages(*manifest);
  blobs_.require_undamaged(*manifest);
  const std::lock_guard lock(mutex_);
  for (std::string& blob : catalogue_.blobs_of(record.id)) doubtful_.insert(std::move(blob));
  catalogue_.reserve_space();
  catalogue_.put(record, *manifest, uses_in(*manifest));
  claim_locked(record.owner, manifest);
  catalogue_bytes_ = catalogue_.size();
}

std::pair<uint64_t, uint64_t> Store::usage_of(const Owner& owner, const Manifest& more) {
  std::set<std::string> counted;
  uint64_t bytes = 0;
  const auto count = [&](const std::string& blob) {
    if (Blobs::source_of(blob) == Blobs::Source::checkpoint && counted.insert(blob).second)
      bytes += blobs_.measure(blob);
  };
  const std::lock_guard lock(mutex_);
  for (const std::string& blob : catalogue_.blobs_of(owner)) count(blob);
  for (const Pinned& pinned : pins_) {
    if (pinned.manifest.expired() || !pinned.owners.contains(owner)) continue;
    for (const auto& use : pinned.uses) count(use.first);
  }
  const uint64_t before = bytes;
  for (const auto& use : uses_in(more)) count(use.first);
  return {before, bytes};
}

void Store::update(const Record& record) {
  const std::lock_guard lock(mutex_);
  catalogue_.update(record);
}

void Store::erase(const std::string& id) {
  const std::lock_guard lock(mutex_);
  for (std::string& blob : catalogue_.blobs_of(id)) doubtful_.insert(std::move(blob));
  catalogue_.erase(id);
  try {
    collect_locked();
  } catch (const Failure& failure) {  // the entry has gone all the same, and the next start finds what is left
    log::warning("cannot tidy the checkpoint store", {{"error", failure.what()}});
  }
  catalogue_.reserve_space();
}

void Store::collect() {
  const std::lock_guard lock(mutex_);
  collect_locked();
}

void Store::collect_locked() {
  pins_.remove_if([this](const Pinned& pinned) {
    if (!pinned.manifest.expired()) return false;
    if (catalogue_.has_manifest(pinned.id)) return true;
    for (const auto& use : pinned.uses) doubtful_.insert(use.first);
    return true;
  });
  pin_count_ = pins_.size();
  for (const std::string& name : std::exchange(doubtful_, {})) {
    if (protected_.contains(name)) continue;
    std::vector<std::string> uses = catalogue_.uses_of(name);
    for (const Pinned& pinned : pins_) {
      if (const auto use = pinned.uses.find(name); use != pinned.uses.end()) uses.push_back(use->second);
    }
    std::string frames;
    for (const std::string& use : uses) {
      frames.resize(std::max(frames.size(), use.size()));
      std::transform(use.begin(), use.end(), frames.begin(), frames.begin(), std::bit_or());
    }
    if (uses.empty()) blobs_.remove(name);
    if (frames.empty()) continue;
    try {
      Pack(blobs_.path(name), Blobs::digest_in(name)).keep_only(frames);
    } catch (const Failure&) {
      // A damaged pack is left as it is, and reported when it is read.
    }
    blobs_.measure(name);
  }
  catalogue_bytes_ = catalogue_.size();
}

Pin Store::base(const Seed& seed) {
  const std::lock_guard lock(bases_mutex_);
  const std::string id = cat(kBase, "-", seed.key);
  Pin& known = bases_[id];
  try {
    const Pin found = known ? known : open(id).manifest;
    for (const Blob& file : found->files) blobs_.check_file(file);
    blobs_.check_pages(*found);
    blobs_.require_undamaged(*found);
    return known = found;
  } catch (const Failure& failure) {
    if (failure.error().code != Code::not_found && failure.error().code != Code::corrupt) throw;
  }
  return known = copy_in(seed, id);
}

Pin Store::copy_in(const Seed& seed, const std::string& id) {
  Draft draft(*this, Draft::Purpose::base);
  for (const auto& [role, file] : seed.files) draft.copy_file(role, vmm::fd_path(file.get()));
  for (const auto& [name, file] : seed.parts) vmm::read_file(draft, name, file);
  Pin manifest = draft.finish(seed.hardware);
  put({.id = id, .kind = std::string(kBase)}, manifest);
  return manifest;
}

void Store::charge(uint64_t bytes, uint64_t so_far, bool limited) {
  if ((charged_ += bytes) + usage().bytes <= quota_ || !limited) return;
  charged_ -= bytes;
  throw Failure(Code::no_space, cat("the store holds ", format_size(usage().bytes), " of its quota of ",
                                    format_size(quota_), ", and this needs more than ", format_size(so_far),
                                    " before compression; delete checkpoints, or raise checkpoints.quota"));
}

void Store::protect(const std::string& blob) {
  const std::lock_guard lock(mutex_);
  protected_.insert(blob);
}

void Store::release(const std::vector<std::string>& blobs, uint64_t charged) {
  charged_ -= charged;
  const std::lock_guard lock(mutex_);
  for (const std::string& blob : blobs) {
    protected_.erase(protected_.find(blob));
    doubtful_.insert(blob);
  }
  collect_locked();
}

}  // namespace sandpool::pool::store
