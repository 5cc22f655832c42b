#include "images/layers.h"

#include <filesystem>

#include "core/text.h"
#include "images/stages.h"
#include "io/files.h"

namespace sandpool::images {
namespace {

constexpr std::string_view kRefusal = "refused: ";
constexpr std::string_view kNote = "note: ";
/// As for Debian's root, with no inline data, which gVisor cannot map.
constexpr const char* kScript =
    R"(exec fakeroot sh -ec '"$@"; mkfs.erofs --quiet -E noinline_data -x "$0" root.erofs root' "$0" "$@")";
constexpr const char* kWorkspaceScript = R"(set -e; "$@"; exec mkfs.erofs --quiet --all-root -x "$0" root.erofs root)";
// Nothing is written for the tables of inodes or for the journal, so an empty volume takes almost no room.
constexpr const char* kVolumeScript = R"sh(exec fakeroot sh -ec '"$@"; size=$2; files=$(find root | wc -l)
  inodes=$((size / 16384 > 2 * files ? size / 16384 : 2 * files)); truncate -s $size image
  EXT2FS_NO_MTAB_OK=1 mke2fs -q -F -t ext4 -b 4096 -I 256 -N $inodes -m 0 -O ^resize_inode -d root \
    -E lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0 image ||
    ! echo "refused: its files do not fit in it; give it a larger size"
  EXT2FS_NO_MTAB_OK=1 debugfs -w -R "rmdir lost+found" image' "$0" "$@")sh";

/// Leaves root.erofs in `work`.
void flatten_and_pack(const jail::Jail& jail, const char* script, std::span<const Layer> layers, uint64_t limit,
                      bool attributes, const StageFolder& work, Code fault, const BuildControl& control) {
  const std::string flatten = std::filesystem::canonical(libexec_path("sandpool-flatten"));
  io::Invocation invocation{.argv = {"/bin/bash", "-c", script, attributes ? "2" : "-1", flatten, cat(limit)},
                            .env = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL=C", "FAKEROOTDONTTRYCHOWN=1"},
                            .folder = work.path()};
  std::vector<Fd> files;
  for (const Layer& layer : layers) {
    invocation.argv.insert(invocation.argv.end(),
                           {layer.kind, layer.title, layer.to, layer.owner, cat(layer.time), layer.mode, layer.name});
    invocation.fds.push_back(layer.file ? files.emplace_back(io::reopen(*layer.file)).get() : -1);
  }
  std::string refusal;
  bool noted = false;
  const auto listen = [&](std::string_view line) {
    if (line.starts_with(kNote) && !std::exchange(noted, true)) control.progress(line.substr(kNote.size()));
    if (line.starts_with(kRefusal)) refusal = printable(line.substr(kRefusal.size()));
  };
  jail::ResourceLimits bounds = stage_limits();
  bounds.largest_file = std::max(bounds.largest_file, limit);
  try {
    jail.run_tool(invocation, pack_policy().allow_program(flatten).allow_reading_any_of("/etc/mke2fs.conf"), bounds,
                  {kLongestStage, control.stop, listen});
  } catch (const Failure& failure) {
    if (failure.error().code == Code::cancelled) throw;
    throw Failure(fault, refusal.empty() ? "its files cannot be packed: " + printable(failure.what()) : refusal);
  }
}

}  // namespace

void pack(const jail::Jail& jail, const std::vector<Layer>& layers, uint64_t limit, bool attributes,
          const std::string& folder, const BuildControl& control) {
  const StageFolder work(folder + "/pack");
  flatten_and_pack(jail, kScript, layers, limit, attributes, work, Code::template_failed, control);
  work.copy_file("root.erofs", folder);
}

std::vector<Fd> select(const jail::Jail& jail, std::vector<Layer> layers,
                       const std::vector<std::pair<std::string, Selection>>& selections, uint64_t limit,
                       const std::string& folder, const BuildControl& control) {
  for (const auto& [title, one] : selections)
    layers.push_back(
        {one.unpacks ? "unpack" : "select", title, nullptr, join(one.paths, "\n"), "", one.keeps_times ? 1 : 0});
  const StageFolder work(folder);
  flatten_and_pack(jail, R"(exec "$@")", layers, limit, false, work, Code::template_failed, control);
  std::vector<Fd> archives;
  while (archives.size() < selections.size()) archives.push_back(work.open(cat(archives.size(), ".tar")));
  return archives;
}

void pack_volume(const jail::Jail& jail, const Fd& archive, uint64_t size, const std::string& folder,
                 const std::string& image, const BuildControl& control) {
  const StageFolder work(folder);
  const Layer layer{"volume", "the archive", std::make_shared<Fd>(io::reopen(archive))};
  flatten_and_pack(jail, kVolumeScript, {&layer, 1}, size, false, work, Code::bad_request, control);
  if (size_of(work.open("image")) != size) throw Failure(Code::corrupt, "its image has the wrong size");
  std::filesystem::rename(folder + "/image", image);
}

Fd pack_workspace(const jail::Jail& jail, const Fd& archive, uint64_t limit, const std::string& folder,
                  const BuildControl& control) {
  const StageFolder work(folder + "/pack");
  const Layer layer{"workspace", "the archive", std::make_shared<Fd>(io::reopen(archive))};
  flatten_and_pack(jail, kWorkspaceScript, {&layer, 1}, limit, false, work, Code::bad_request, control);
  return work.open("root.erofs");
}

}  // namespace sandpool::images
