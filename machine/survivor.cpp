#include "machine/survivor.h"

#include "core/text.h"

namespace sandpool::machine {
namespace {

constexpr const char* kManifestFile = "manifest";
constexpr std::string_view kPartPrefix = "part/";
constexpr std::string_view kRolePrefix = "role/";

}  // namespace

supervisor::Belongings belongings_of(const std::string& name, bool batching,
                                     const std::shared_ptr<const Origin>& origin) {
  const MachineLabel label{name, batching, origin->id(), origin->hardware(), origin->shared_bytes};
  supervisor::Belongings belongings{.label = supervisor::to_label(label)};
  const auto add = [&](const std::string& key, const Fd& file) {
    belongings.files[key] = {std::const_pointer_cast<Origin>(origin), const_cast<Fd*>(&file)};
  };
  if (origin->manifest) add(kManifestFile, origin->manifest_file);
  for (const auto& [part, file] : origin->base.parts) add(cat(kPartPrefix, part), file);
  for (const auto& [role, file] : origin->base.files) add(cat(kRolePrefix, role), file);
  return belongings;
}

std::optional<store::Manifest> manifest_in(const supervisor::Files& files) {
  const auto file = files.find(kManifestFile);
  if (file == files.end()) return {};
  std::string bytes(size_of(*file->second), '\0');
  return store::decode_manifest(read_at(*file->second, 0, bytes, "a manifest"));
}

Origin origin_of(const MachineLabel& label, const supervisor::Files& files, store::Pin manifest) {
  Origin origin{
      .manifest = std::move(manifest), .base = {label.origin, label.hardware}, .shared_bytes = label.shared_bytes};
  for (const auto& [name, file] : files) {
    if (name.starts_with(kPartPrefix)) origin.base.parts[name.substr(kPartPrefix.size())] = io::duplicate(*file);
    if (name.starts_with(kRolePrefix)) origin.base.files[name.substr(kRolePrefix.size())] = io::duplicate(*file);
  }
  return origin;
}

}  // namespace sandpool::machine
