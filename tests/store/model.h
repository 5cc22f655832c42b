// Made-up machines for the store's tests, each with a model of what it should hold.
#pragma once

#include "io/files.h"
#include "store/archive.h"
#include "store/manifest_writer.h"
#include "store/store.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {

using store::ManifestWriter;
using store::Store;

inline constexpr uint64_t kNoQuota = 1024 * kGiB;
inline const store::Hardware kHardware{{"qemu", "emulated", "7.2", 1, "", 1000}, 1, 256 * kMiB, 2 * kGiB};

struct Model {
  std::string memory = std::string(96 * kPageSize, '\0');
  std::string devices;

  bool operator==(const Model&) const = default;
};

/// Changes some pages to noise, to text, to zeros or to copies of others, and saves the result.
inline store::Pin change(Store& in, Model& model, const store::Pin& origin, Dice& dice,
                         const store::Pin& parent = nullptr) {
  ManifestWriter writer(in, ManifestWriter::Purpose::checkpoint, origin, parent);
  store::read_bytes(writer, "devices", dice.bytes(2 * kPageSize));  // as if read ahead, and then changed
  store::read_bytes(writer, "devices", model.devices = dice.bytes(dice.below(3) * dice.below(3000)));
  writer.begin("memory", model.memory.size(), ManifestWriter::Rest::unchanged);
  for (size_t at = dice.below(20) * kPageSize; at < model.memory.size();
       at += (1 + dice.below(2) * dice.below(12)) * kPageSize) {
    const std::array<std::string, 4> kinds{dice.bytes(kPageSize), dice.bytes(8) + std::string(kPageSize - 8, 'x'),
                                           std::string(kPageSize, '\0'),
                                           model.memory.substr(dice.below(96) * kPageSize, kPageSize)};
    model.memory.replace(at, kPageSize, kinds.at(dice.below(4)));
    writer.add(at, std::string_view(model.memory).substr(at, kPageSize));
  }
  return writer.finish(kHardware);
}

inline Model contents(Store& in, const store::Pin& manifest) {
  Model model;
  for (const store::Part& part : manifest->parts) {
    std::string& bytes = (part.name == "memory" ? model.memory : model.devices) = std::string(part.size, '\0');
    in.blobs().read(*manifest, part,
                    [&](uint64_t offset, std::string_view pages) { bytes.replace(offset, pages.size(), pages); });
  }
  return model;
}

inline store::Record checkpoint_record(const std::string& id, const std::string& parent = "") {
  return {.id = id,
          .kind = std::string(store::kCheckpoint),
          .owner = {1000, "tenant"},
          .parent = parent,
          .name = "name of " + id,
          .labels = {{"a", "b"}},
          .context = {.env = {{"MODE", "fast"}}}};
}

inline std::string exported(Store& in, const store::Entry& entry) {
  const Fd file = io::memory_file("export");
  store::write_archive(in, entry, file);
  return read_text(io::fd_path(file.get()));
}

inline store::Entry imported(Store& in, std::string_view bytes) {
  const Fd file = io::memory_file("import");
  write_at(file, 0, bytes, "an import");
  return store::read_archive(in, file, jail::Jail::of({}));
}

}  // namespace sandpool::testing
