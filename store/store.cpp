#include "store/store.h"

#include <sys/stat.h>

#include <algorithm>

#include "core/error.h"
#include "core/logs/log.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/files.h"
#include "store/manifest_writer.h"
#include "store/pack.h"

namespace sandpool::store {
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

Store::Store(const std::string& folder, uint64_t quota, const InUse& in_use)
    : quota_(quota), blobs_(folder + "/blobs"), catalogue_(with_catalogue(folder, blobs_)) {
  for (const std::string& changed : {folder, parent_path(folder)}) flush_to_disk(changed);
  if (in_use) in_use(std::bind_front(&Store::pin, this));
  for (const std::string& id : catalogue_.idle_bases()) {
    // A machine from a fork may be all that needs its pages, and the next checkpoint would copy them in again.
    const auto is_pinned = [this](const auto& use) {
      return !use.second.empty() &&
             std::ranges::any_of(pins_, [&](const Pinned& one) { return one.uses.contains(use.first); });
    };
    if (std::ranges::none_of(catalogue_.holding_of(id).value().uses, is_pinned)) catalogue_.erase(id);
  }
  for (const std::string& name : blobs_.names()) tidy(name);
  catalogue_bytes_ = catalogue_.size();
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
  const Uses uses = uses_in(*manifest);
  const std::lock_guard lock(mutex_);
  const auto before = catalogue_.holding_of(record.id);
  catalogue_.reserve_space();
  catalogue_.put(record, *manifest, uses);
  if (before) let_go(*before);
  if (const auto counts = use_counts_.find(record.owner); counts != use_counts_.end()) {
    for (const auto& [blob, frames] : uses) ++counts->second[blob];
  }
  claim_locked(record.owner, manifest);
  catalogue_bytes_ = catalogue_.size();
}

std::pair<uint64_t, uint64_t> Store::usage_of(const Owner& owner, const Manifest& more) {
  std::set<std::string> counted;
  uint64_t bytes = 0;
  const auto count = [&](const std::string& blob) {
    if (Blobs::source_of(blob) == Blobs::Source::checkpoint && counted.insert(blob).second) bytes += blobs_.size(blob);
  };
  const std::lock_guard lock(mutex_);
  if (!use_counts_.contains(owner)) use_counts_[owner] = catalogue_.use_counts(owner);
  for (const auto& [blob, entries] : use_counts_[owner]) count(blob);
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
  const auto before = catalogue_.holding_of(id);
  catalogue_.erase(id);
  if (before) let_go(*before);
}

void Store::reserve_space() const { catalogue_.reserve_space(); }

void Store::let_go(const OwnedUses& holding) {
  doubt(holding.uses);
  const auto counts = use_counts_.find(holding.owner);
  if (counts == use_counts_.end()) return;
  for (const auto& [blob, frames] : holding.uses) {
    if (--counts->second[blob] == 0) counts->second.erase(blob);
  }
  if (counts->second.empty()) use_counts_.erase(counts);
}

Pin Store::base(const BaseSnapshot& base) {
  const std::lock_guard lock(bases_mutex_);
  const std::string id = cat(kBase, "-", base.key);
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
  return known = copy_in(base, id);
}

Pin Store::copy_in(const BaseSnapshot& base, const std::string& id) {
  ManifestWriter writer(*this, ManifestWriter::Purpose::base);
  for (const auto& [role, file] : base.files) writer.copy_file(role, io::fd_path(file.get()));
  for (const auto& [name, file] : base.parts) read_file(writer, name, file);
  Pin manifest = writer.finish(base.hardware);
  put({.id = id, .kind = std::string(kBase)}, manifest);
  return manifest;
}

void Store::charge(uint64_t bytes, uint64_t so_far, bool limited) {
  if ((charged_ += bytes) + usage().bytes <= quota_ || !limited) return;
  if (may_have_garbage()) collect();
  if (charged_ + usage().bytes <= quota_) return;
  charged_ -= bytes;
  throw Failure(Code::no_space, cat("the store holds ", format_size(usage().bytes), " of its quota of ",
                                    format_size(quota_), ", and this needs more than ", format_size(so_far),
                                    " before compression; delete checkpoints, or raise checkpoints.quota"));
}

}  // namespace sandpool::store
