#include "store/manifest.h"

#include <zstd.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "protocol/codec.h"
#include "store/hash.h"
#include "store/parts.h"
#include "store/records.h"

namespace sandpool::store {
namespace {

static_assert(sizeof(Run) == 24, "runs are stored as they lie in memory");

/// zstd takes at least four bytes for a block, which holds at most 128 KiB.
constexpr uint64_t kBestRatio = 32 * kKiB;
/// As many as the largest archive has.
constexpr uint64_t kMostSlots = kMostEntries * kLargestEntry / kPageSize;

[[noreturn]] void refuse_entry(std::string_view how) {
  throw Failure(Code::corrupt, cat("its entry in the catalogue ", how));
}

struct StoredPart {
  std::string name;
  uint64_t size = 0;
  protocol::Bytes runs;

  void fields(auto& v) {
    v.required("name", name);
    v.required("size", size);
    v.required("runs", runs);
  }
};

struct StoredManifest : Manifest {
  std::vector<StoredPart> stored_parts;

  void fields(auto& v) {
    v.required("id", id);
    v.required("hardware", hardware);
    v.required("parts", stored_parts);
    v.required("packs", packs);
    v.required("files", files);
    v.required("added_bytes", added_bytes);
    v.optional("root_id", root_id);
  }
};

std::string wrap(const protocol::Map& map) {
  std::string plain;
  protocol::encode(map, plain);
  std::string packed(ZSTD_compressBound(plain.size()), '\0');
  const size_t size = ZSTD_compress(packed.data(), packed.size(), plain.data(), plain.size(), 1);
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  packed.resize(size);
  return cat(hash_of(packed).bytes(), packed);
}

template <class Message>
Message unwrap(std::string_view bytes) {
  const std::string_view packed = bytes.substr(std::min(bytes.size(), sizeof(Hash)));
  const uint64_t size = ZSTD_getFrameContentSize(packed.data(), packed.size());
  if (!bytes.starts_with(hash_of(packed).bytes())) refuse_entry("fails its checksum");
  if (size >= std::min(4 * kGiB, kBestRatio * packed.size())) refuse_entry("has a wrong size");
  std::string plain(size, '\0');
  if (ZSTD_decompress(plain.data(), size, packed.data(), packed.size()) != size) refuse_entry("cannot be unpacked");
  try {
    return protocol::from_map<Message>(protocol::decode(plain, size), protocol::Unknown::ignore);
  } catch (const Failure& failure) {
    refuse_entry(cat("is malformed: ", printable(failure.what())));
  }
}

/// Its readers take its names for those of files, and its numbers for indices and offsets.
void require_sound(const Manifest& manifest) {
  const auto require_plain = [](const std::string& name) {
    if (name.empty() || name == "." || name == ".." || name.find('/') != std::string::npos)
      refuse_entry("names " + quote(name));
  };
  for (const Blob& pack : manifest.packs) require_plain(pack.name);
  for (const Blob& file : manifest.files) require_plain(file.name);
  for (const Part& part : manifest.parts) {
    require_plain(part.name);
    const uint64_t pages = (part.size + kPageSize - 1) / kPageSize;
    uint64_t next = 0;
    for (const Run& run : part.runs) {
      if (run.pack >= manifest.packs.size() || run.slot > kMostSlots || run.count == 0 || run.page < next ||
          run.page > pages || run.count > pages - run.page)
        refuse_entry(cat("misplaces page ", run.page, " of ", quote(part.name)));
      next = run.end();
    }
  }
}

}  // namespace

void Part::append(const Run& run) {
  Run* last = runs.empty() ? nullptr : &runs.back();
  if (last != nullptr && last->end() == run.page && last->pack == run.pack && last->slot + last->count == run.slot) {
    last->count += run.count;
  } else if (run.count > 0) {
    runs.push_back(run);
  }
}

const Blob* Manifest::file(std::string_view role) const {
  const auto found = std::ranges::find(files, role, &Blob::role);
  return found != files.end() ? &*found : nullptr;
}

const Part* Manifest::part(std::string_view name) const {
  const auto found = std::ranges::find(parts, name, &Part::name);
  return found != parts.end() ? &*found : nullptr;
}

std::vector<std::vector<Run>> Manifest::runs_by_pack(std::string_view part_left_out) const {
  std::vector<std::vector<Run>> runs(packs.size());
  for (const Part& part : parts) {
    if (part.name == part_left_out) continue;
    for (const Run& run : part.runs) runs.at(run.pack).push_back(run);
  }
  for (std::vector<Run>& of_one : runs) std::ranges::sort(of_one, {}, &Run::slot);
  return runs;
}

std::string Record::title() const {
  if (kind == kTemplate) return cat(kind, " ", name);
  if (kind == kWorkspace) return cat(kind, " ", quote(name));
  return cat(kind, " ", id, name.empty() ? "" : cat(" (", quote(name), ")"));
}

std::string encode(const Manifest& manifest) {
  StoredManifest stored{manifest};
  for (const Part& part : manifest.parts) {
    const auto* runs = reinterpret_cast<const char*>(part.runs.data());
    stored.stored_parts.push_back({part.name, part.size, {{runs, runs + part.runs.size() * sizeof(Run)}}});
  }
  return wrap(protocol::to_map(std::move(stored)));
}

std::string encode(const Record& record) { return wrap(protocol::to_map(record)); }

Manifest decode_manifest(std::string_view bytes) {
  auto stored = unwrap<StoredManifest>(bytes);
  for (const StoredPart& part : stored.stored_parts) {
    std::vector<Run> runs(part.runs.data.size() / sizeof(Run));
    if (!runs.empty()) std::memcpy(runs.data(), part.runs.data.data(), runs.size() * sizeof(Run));
    stored.parts.push_back({part.name, part.size, std::move(runs)});
  }
  require_sound(stored);
  return std::move(static_cast<Manifest&>(stored));
}

Record decode_record(std::string_view bytes) { return unwrap<Record>(bytes); }

}  // namespace sandpool::store
