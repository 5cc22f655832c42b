#include "store/manifest_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/error.h"
#include "core/logs/log.h"
#include "io/files.h"
#include "jail/spec.h"

namespace sandpool::store {
namespace {

/// A usual checkpoint's new pages fit in this, and so touch no file while its guest waits.
constexpr size_t kFreshBytes = 16 * kMiB;
/// Each is an open file.
constexpr size_t kMostLenders = 256;
constexpr uint32_t kNewPack = 0;
constexpr uint32_t kZeros = UINT32_MAX;

/// The runs of `under`, except where `over` has its own. Runs of zeros are left out.
Part overlay(const std::vector<Run>& under, const Part& over) {
  Part result{over.name, over.size};
  auto next = under.begin();
  uint64_t page = 0;
  const auto fill_to = [&](uint64_t end) {
    for (; next != under.end() && next->page < end; ++next) {
      const uint64_t from = std::max(page, next->page);
      const uint64_t to = std::min(end, next->end());
      if (from < to)
        result.append({from, next->slot + from - next->page, static_cast<uint32_t>(to - from), next->pack});
      if (next->end() > end) break;
    }
  };
  for (const Run& run : over.runs) {
    fill_to(run.page);
    if (run.pack != kZeros) result.append(run);
    page = run.end();
  }
  fill_to((over.size + kPageSize - 1) / kPageSize);
  return result;
}

bool same_bytes(const std::string& one, const std::string& other) {
  const Fd file(open(other.c_str(), O_RDONLY | O_CLOEXEC));
  bool same = static_cast<bool>(file);
  uint64_t at = 0;
  std::string buffer;
  read_whole(one, [&](std::string_view piece) {
    buffer.resize(piece.size());
    same = same && read_at(file, std::exchange(at, at + piece.size()), buffer, other) == piece;
  });
  return same && at == size_of(file);
}

}  // namespace

ManifestWriter::ManifestWriter(Store& store, Purpose purpose, const Pin& origin, const Pin& parent)
    : store_(store), purpose_(purpose), ancestors_{origin, parent}, fresh_(kFreshBytes, '\0') {
  fresh_.clear();  // its pages are now in memory
  manifest_.packs.emplace_back();
  // The parent first, as it may have absorbed the origin's small packs already.
  if (parent && parent != origin) learn(*parent);
  if (origin) {
    manifest_.files = origin->files;
    manifest_.root_id = origin->root_id;
    manifest_.parts = learn(*origin);
  }
  known_.reserve(known_.size() + kFreshBytes / kPageSize);
}

ManifestWriter::~ManifestWriter() {
  try {
    store_.release(protected_, charged_);
  } catch (const std::exception& exception) {
    log::warning("cannot tidy the checkpoint store", {{"error", exception.what()}});
  }
}

uint32_t ManifestWriter::index_of(const Blob& pack) {
  const uint32_t index = pack_indices_.try_emplace(pack.name, manifest_.packs.size()).first->second;
  if (index == manifest_.packs.size()) manifest_.packs.push_back(pack);
  return index;
}

// Only the pages that the manifest names are safe from collection, and not all that its packs list. A root has too many
// to learn for each checkpoint.
std::vector<Part> ManifestWriter::learn(const Manifest& manifest) {
  store_.blobs().check_pages(manifest);
  const std::vector<std::vector<Run>> runs = manifest.runs_by_pack(kRootRole);
  std::vector<uint32_t> indices;
  Moves moves;
  for (const Blob& blob : manifest.packs) {
    const uint32_t index = indices.emplace_back(index_of(blob));
    if (store_.blobs().damaged(blob.name) || runs[indices.size() - 1].empty()) continue;
    try {
      const Pack pack(store_.blobs().path(blob.name), Blobs::digest_in(blob.name));
      for (const Run& run : runs[indices.size() - 1]) {
        for (Location location{index, run.slot}; location.slot < run.slot + run.count; ++location.slot) {
          const Location first = known_.try_emplace(pack.hash_at(location.slot), location).first->second;
          if (first.pack != index) moves[location] = first;
        }
      }
    } catch (const Failure& failure) {
      if (failure.error().code != Code::corrupt) throw;
      store_.blobs().mark_damaged(blob.name);
    }
  }
  std::vector<Part> parts = manifest.parts;
  for (Part& part : parts) {
    for (Run& run : part.runs) run.pack = indices.at(run.pack);
  }
  move_pages(parts, moves);
  return parts;
}

void ManifestWriter::borrow_from(const Pin& other) {
  ancestors_.push_back(other);
  const std::vector<std::vector<Run>> runs = other->runs_by_pack();
  for (size_t i = 0; i < runs.size() && lenders_.size() < kMostLenders; ++i) {
    const Blob& blob = other->packs[i];
    const uint32_t index = index_of(blob);
    if (store_.blobs().damaged(blob.name)) continue;
    try {
      const Pack& pack =
          lenders_.try_emplace(index, store_.blobs().path(blob.name), Blobs::digest_in(blob.name)).first->second;
      for (const Run& run : runs[i]) {
        for (uint64_t slot = run.slot; slot < run.slot + run.count; ++slot)
          on_loan_.try_emplace(pack.hash_at(slot), Location{index, slot});
      }
    } catch (const Failure& failure) {
      if (failure.error().code != Code::corrupt) throw;
    }
  }
}

std::optional<ManifestWriter::Location> ManifestWriter::borrowed(const Hash& hash, std::string_view page) {
  const auto found = on_loan_.find(hash);
  if (found == on_loan_.end()) return {};
  try {
    if (lenders_.at(found->second.pack).pages_from(found->second.slot).starts_with(page)) return found->second;
  } catch (const Failure& failure) {
    if (failure.error().code != Code::corrupt) throw;
  }
  return {};
}

void ManifestWriter::add_root(const Fd& file, const std::stop_token& stop) {
  manifest_.root_id = hex(random_bytes(12));
  begin(kRootRole, size_of(file), Rest::zeros);
  std::string buffer(kBatchSize, '\0');
  for (uint64_t at = 0; at < size_of(file); at += buffer.size()) {
    if (stop.stop_requested()) throw Failure(Code::cancelled, "it was interrupted");
    add(at, read_at(file, at, buffer, kRootRole));
  }
}

void ManifestWriter::move_pages(std::vector<Part>& parts, const Moves& moves) {
  for (Part& part : parts) {
    for (Run run : std::exchange(part.runs, {})) {
      const Location end{run.pack, run.slot + run.count};
      for (auto move = moves.lower_bound({run.pack, run.slot}); move != moves.end() && move->first < end; ++move) {
        const auto before = static_cast<uint32_t>(move->first.slot - run.slot);
        part.append({run.page, run.slot, before, run.pack});
        part.append({run.page + before, move->second.slot, 1, move->second.pack});
        run = {run.page + before + 1, run.slot + before + 1, run.count - before - 1, run.pack};
      }
      part.append(run);
    }
  }
}

void ManifestWriter::begin(std::string_view name, uint64_t size, Rest rest) {
  end_part();
  changes_ = Part{std::string(name), size};
  rest_ = rest;
  next_page_ = 0;
}

void ManifestWriter::add(uint64_t offset, std::string_view pages) {
  Part& part = changes_.value();
  if (offset % kPageSize != 0 || offset / kPageSize < next_page_ || offset > part.size ||
      pages.size() > part.size - offset)
    throw Failure(Code::corrupt, cat("the pages of its part ", part.name, " are out of order"));
  for (next_page_ = offset / kPageSize; !pages.empty(); ++next_page_) {
    const Location location = pages.size() >= kPageSize
                                  ? location_of(pages.substr(0, kPageSize))
                                  : location_of(cat(pages, std::string(kPageSize - pages.size(), '\0')));
    part.append({next_page_, location.pack == kZeros ? next_page_ : location.slot, 1, location.pack});
    pages.remove_prefix(std::min(pages.size(), kPageSize));
  }
}

ManifestWriter::Location ManifestWriter::location_of(std::string_view page) {
  static const std::string zeros(kPageSize, '\0');
  if (page == zeros) return {kZeros, 0};
  const Hash hash = hash_of(page);
  if (const auto found = known_.find(hash); found != known_.end()) return found->second;
  if (const auto lent = borrowed(hash, page)) return *lent;
  charge(kPageSize);
  return known_[hash] = add_new(page, hash);
}

ManifestWriter::Location ManifestWriter::add_new(std::string_view page, const Hash& hash) {
  if (fresh_.size() == kFreshBytes) {
    if (!spool_) spool_ = io::nameless_file(store_.blobs().folder());
    write_at(spool_, spooled_, fresh_, store_.blobs().folder());
    spooled_ += fresh_.size();
    fresh_.clear();
  }
  fresh_ += page;
  hashes_.push_back(hash);
  return {kNewPack, hashes_.size() - 1};
}

void ManifestWriter::absorb_small_packs() {
  Blobs& blobs = store_.blobs();
  const std::vector<std::vector<Run>> runs = manifest_.runs_by_pack();
  std::map<uint32_t, std::set<uint64_t>> small;
  uint64_t pages = 0;
  for (uint32_t index = kNewPack + 1; index < runs.size(); ++index) {
    if (runs[index].empty() || Blobs::source_of(manifest_.packs[index].name) == Blobs::Source::base) continue;
    std::set<uint64_t> slots;
    for (const Run& run : runs[index]) {
      for (uint64_t i = 0; i < run.count && slots.size() < kSmallPackPages; ++i) slots.insert(run.slot + i);
    }
    if (slots.size() == kSmallPackPages) continue;
    pages += slots.size();
    small[index] = std::move(slots);
  }
  if (small.size() <= kMostSmallPacks) return;
  try {
    store_.charge(pages * kPageSize, charged_, true);
  } catch (const Failure&) {
    return;  // the checkpoint is whole without this
  }
  charged_ += pages * kPageSize;
  Moves moves;
  for (const auto& [index, slots] : small) {
    Part wanted{.size = UINT64_MAX};
    for (const uint64_t slot : slots) wanted.runs.push_back({slot, slot, 1, index});
    blobs.read(manifest_, wanted, [&, pack = index](uint64_t offset, std::string_view page) {
      moves[{pack, offset / kPageSize}] = add_new(page, hash_of(page));
    });
  }
  move_pages(manifest_.parts, moves);
}

void ManifestWriter::charge(uint64_t bytes) {
  if (purpose_ == Purpose::base) return;
  store_.charge(bytes, charged_, purpose_ == Purpose::checkpoint);
  charged_ += bytes;
}

void ManifestWriter::end_part() {
  if (!changes_) return;
  const Part changes = std::move(*std::exchange(changes_, std::nullopt));
  auto part = std::ranges::find(manifest_.parts, changes.name, &Part::name);
  if (part == manifest_.parts.end()) part = manifest_.parts.emplace(part);
  if (rest_ == Rest::zeros) part->runs.clear();
  *part = overlay(part->runs, changes);
}

void ManifestWriter::drop(std::string_view name) {
  end_part();
  std::erase_if(manifest_.parts, [&](const Part& part) { return part.name == name; });
}

void ManifestWriter::drop_all() {
  changes_.reset();
  std::erase_if(manifest_.parts, [](const Part& part) { return part.name != kRootRole; });
}

std::string ManifestWriter::new_blob(std::string_view ending, const std::string& digest) {
  std::string name = Blobs::new_name(source(), ending, digest);
  store_.protect(name);
  return protected_.emplace_back(std::move(name));
}

std::string ManifestWriter::name_blob(const std::string& written, std::string_view ending, const std::string& digest) {
  std::string name = new_blob(ending, digest);
  Blobs& blobs = store_.blobs();
  check(rename(blobs.path(written).c_str(), blobs.path(name).c_str()), "cannot write", blobs.path(name));
  manifest_.added_bytes += blobs.measure(name);
  blobs.mark_checked(name);
  return name;
}

// It is a copy and not a link, so that damage to the cache or to the store stays there.
void ManifestWriter::copy_file(std::string_view role, const std::string& path) {
  Blobs& blobs = store_.blobs();
  const std::string digest = digest_of_file(path);
  for (const std::string& twin : blobs.names_for(source(), digest)) {
    store_.protect(twin);
    protected_.push_back(twin);
    if (same_bytes(path, blobs.path(twin))) return manifest_.files.push_back({twin, std::string(role)});
  }
  const std::string written = new_blob(".file");
  const Fd copy = open_file(blobs.path(written), O_WRONLY | O_CREAT | O_EXCL, jail::kSharedMode);
  io::copy_sparse(open_file(path, O_RDONLY), copy, blobs.path(written));
  check(fsync(copy.get()), "cannot write", blobs.path(written));
  manifest_.files.push_back({name_blob(written, ".file", digest), std::string(role)});
  blobs.mark_checked(manifest_.files.back().name);
}

void ManifestWriter::share_file(std::string_view role, const Pin& holder) {
  ancestors_.push_back(holder);
  if (const Blob* file = holder->file(role)) manifest_.files.push_back(*file);
}

void ManifestWriter::add_file(std::string_view role, const Fd& file, const std::stop_token& stop) {
  std::string buffer(256 * kKiB, '\0');
  uint64_t offset = 0;
  receive_file(role, [&] {
    if (stop.stop_requested()) throw Failure(Code::cancelled, "it was interrupted");
    return read_at(file, std::exchange(offset, offset + buffer.size()), buffer, role);
  });
}

// A digest can be forged, so a file that is there already stands in for this one only if its bytes are the same.
void ManifestWriter::receive_file(std::string_view role, const std::function<std::string_view()>& next) {
  Blobs& blobs = store_.blobs();
  const std::string written = new_blob(".file");
  const std::string path = blobs.path(written);
  const Fd copy = open_file(path, O_WRONLY | O_CREAT | O_EXCL, jail::kSharedMode);
  const uint64_t charged_before = charged_;
  constexpr uint64_t kWriteEvery = 8 * kMiB;
  uint64_t unwritten = 0;
  Hasher hasher;
  for (std::string_view piece = next(); !piece.empty(); piece = next()) {
    charge(piece.size());
    hasher.add(piece);
    write_all(copy.get(), piece, path);
    // The disk then works while the rest is copied.
    if ((unwritten += piece.size()) >= kWriteEvery) {
      sync_file_range(copy.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      unwritten = 0;
    }
  }
  store_.release({}, std::exchange(charged_, charged_before) - charged_before);
  const std::string digest = hex(hasher.result().bytes());
  for (const auto source : {Blobs::Source::base, Blobs::Source::checkpoint}) {
    for (const std::string& twin : blobs.names_for(source, digest)) {
      store_.protect(twin);
      protected_.push_back(twin);
      if (!same_bytes(path, blobs.path(twin))) continue;
      blobs.remove(written);
      return manifest_.files.push_back({twin, std::string(role)});
    }
  }
  check(fsync(copy.get()), "cannot write", path);
  manifest_.files.push_back({name_blob(written, ".file", digest), std::string(role)});
  blobs.mark_checked(manifest_.files.back().name);
}

// A page that was read ahead may have changed again since, and is then not needed.
void ManifestWriter::write_pack() {
  std::vector<Run*> runs;
  std::vector<bool> needed(hashes_.size());
  for (Part& part : manifest_.parts) {
    for (Run& run : part.runs) {
      if (run.pack == kNewPack)
        std::fill_n(needed.begin() + static_cast<ptrdiff_t>(runs.emplace_back(&run)->slot), run.count, true);
    }
  }
  if (runs.empty()) return;
  const std::string written = new_blob(".pack");
  PackWriter writer(store_.blobs().path(written), purpose_ != Purpose::base);
  std::vector<uint64_t> slots;
  uint64_t next_slot = 0;
  const auto write = [&](std::string_view pages) {
    for (; !pages.empty(); pages.remove_prefix(kPageSize)) {
      if (needed[slots.size()]) writer.add(pages.substr(0, kPageSize), hashes_[slots.size()]);
      slots.push_back(needed[slots.size()] ? next_slot++ : 0);
    }
  };
  if (spool_) read_whole(io::fd_path(spool_.get()), write);
  spool_.reset();
  write(fresh_);
  manifest_.packs[kNewPack].name = name_blob(written, ".pack", writer.finish());
  for (Run* run : runs) run->slot = slots[run->slot];
}

Pin ManifestWriter::finish(const Hardware& hardware) {
  end_part();
  absorb_small_packs();
  write_pack();
  const std::vector<Blob> candidates = std::exchange(manifest_.packs, {});
  std::map<uint32_t, uint32_t> indices;
  for (Part& part : manifest_.parts) {
    for (Run& run : part.runs) {
      const auto [index, is_new] = indices.try_emplace(run.pack, manifest_.packs.size());
      if (is_new) manifest_.packs.push_back(candidates.at(run.pack));
      run.pack = index->second;
    }
  }
  store_.blobs().require_undamaged(manifest_);
  flush_to_disk(store_.blobs().folder());
  manifest_.id = hex(random_bytes(12));
  manifest_.hardware = hardware;
  const std::lock_guard lock(store_.mutex_);
  return store_.pin(std::move(manifest_));
}

}  // namespace sandpool::store
