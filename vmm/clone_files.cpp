#include "vmm/clone_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "core/text.h"

namespace sandpool::vmm {
namespace {

void clone_disk(const Fd& from, const OwnedFolder& own) {
  const std::string path = own / kScratchFile;
  copy_sparse(from, open_file(path, O_WRONLY | O_CREAT | O_EXCL), path);
}

}  // namespace

Parts open_parts(const std::string& folder) {
  Parts parts;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    parts[entry.path().filename()] = open_file(entry.path(), O_RDONLY);
  return parts;
}

Parts loadable(const Backend& backend, const Parts& files) {
  Parts parts;
  for (const auto& [name, file] : files) {
    const Fd& part = parts[name] = backend.keeps_in_memory(name) ? memory_file(name) : reopen(file);
    if (!backend.keeps_in_memory(name)) continue;
    copy_sparse(file, part, "a copy in memory of a template's " + name);
    seal(part);
  }
  return parts;
}

void add_boot_disk(const OwnedFolder& own, const Blueprint& blueprint) {
  if (blueprint.scratch.empty()) return format_scratch(own / kScratchFile, blueprint.disk);
  clone_disk(open_file(blueprint.scratch, O_RDONLY), own);
}

CloneFiles::CloneFiles(const Blueprint& blueprint, Parts parts)
    : parts_(std::move(parts)), root_(open_file(blueprint.root, O_RDONLY)) {}

void CloneFiles::add_to(ProcessMachine::Recipe& recipe, const OwnedFolder& own) const {
  if (parts_.contains(kScratchFile)) clone_disk(part(kScratchFile), own);
  if (parts_.contains(kLaneFile)) recipe.lane = part(kLaneFile);
  if (!parts_.contains(kMemoryFile)) return;
  struct stat status {};
  check(fstat(part(kMemoryFile).get(), &status), "cannot use a snapshot's memory");
  recipe.memory = {status.st_ino, static_cast<uint64_t>(status.st_size)};
}

Fd CloneFiles::part(std::string_view name) const {
  const auto found = parts_.find(name);
  if (found == parts_.end()) throw Failure(Code::corrupt, cat("it lacks the part ", name));
  return reopen(found->second);
}

}  // namespace sandpool::vmm
