#include "vmm/clone_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/text.h"

namespace sandpool::vmm {
namespace {

void clone_disk(const Fd& from, const io::OwnedFolder& own) {
  const std::string path = own / store::kScratchFile;
  io::copy_sparse(from, open_file(path, O_WRONLY | O_CREAT | O_EXCL), path);
}

// Raw ext4, because that is the one disk format that every VMM reads. Its journal is what keeps it whole when it is
// booted without its machine's memory. That is small, as checkpoints store whatever part of it has been written.
void format_scratch(const io::OwnedFolder& own, uint64_t size, const jail::Jail& jail) {
  const auto mke2fs = find_program("mke2fs");
  if (!mke2fs) throw Failure(Code::unsupported, "mke2fs is missing; install the Debian package e2fsprogs");
  io::create_sparse(own / store::kScratchFile, size);
  const uint64_t journal = std::clamp<uint64_t>(size / 128, 4 * kMiB, 64 * kMiB);
  jail.run_tool({.argv = {*mke2fs, "-q",
                          "-t",    "ext4",
                          "-b",    "4096",
                          "-I",    "256",
                          "-i",    "8192",
                          "-m",    "0",
                          "-O",    "has_journal,^resize_inode,sparse_super2",
                          "-J",    cat("size=", journal / kMiB),
                          "-E",    "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0",
                          "--",    std::string(store::kScratchFile)},
                 .env = {"EXT2FS_NO_MTAB_OK=1"},
                 .folder = own.path()},
                formatter_policy(), {.largest_file = size});
}

}  // namespace

jail::Policy formatter_policy() {
  constexpr const char* kSettings = "/etc/mke2fs.conf";
  jail::Policy policy;
  if (access(kSettings, R_OK) == 0) policy.allow_reading(kSettings);
  return policy.allow_disk_images().allow_device("/dev/urandom");
}

// A page that a clone writes first is made twice: once in the template's sparse file, and once for the clone. The
// allowance is for the VMM itself, an emulator's translated code, the lane, and the host's cache of the disk.
jail::ResourceLimits bounds_for(const MachineSpec& spec, uint64_t copies) {
  return {.vcpus = spec.vcpus,
          .memory = copies * spec.memory + 384 * kMiB,
          .tasks = 128 + 2 * spec.vcpus,
          .largest_file = std::max(spec.memory, spec.disk)};
}

store::Hardware hardware_of(const MachineSpec& spec, const Backend& backend) {
  return {backend.traits(), spec.vcpus, spec.memory, spec.disk,
          backend.has_own_kernel() ? spec.volume_disks : VolumeDisks{0, 0}};
}

store::Parts open_parts(const std::string& folder) {
  store::Parts parts;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    parts[entry.path().filename()] = open_file(entry.path(), O_RDONLY);
  return parts;
}

store::Parts loadable(const Backend& backend, const store::Parts& files) {
  store::Parts parts;
  for (const auto& [name, file] : files) {
    const Fd& part = parts[name] = backend.keeps_in_memory(name) ? io::memory_file(name) : io::reopen(file);
    if (!backend.keeps_in_memory(name)) continue;
    io::copy_sparse(file, part, "a copy in memory of a template's " + name);
    io::seal(part);
  }
  return parts;
}

// The hole is larger than any image, so the guest need not hear of a new size.
void link_workspace(const std::string& folder, const std::string& image) {
  const std::string path = cat(folder, "/", store::kWorkspaceFile);
  if (mkdir(parent_path(path).c_str(), 0700) == 0) {
    check(chmod(parent_path(path).c_str(), 0755), "cannot open up", path);  // to the VMM's uid
  } else {
    unlink(path.c_str());
  }
  if (image.empty()) {
    io::create_sparse(path, 2 * kLargestWorkspace);
  } else if (link(image.c_str(), path.c_str()) < 0) {
    io::copy_sparse(open_file(image, O_RDONLY), open_file(path, O_WRONLY | O_CREAT | O_EXCL), path);
  }
  check(chmod(path.c_str(), jail::kSharedMode), "cannot protect", path);
}

void fill_workspace(const std::string& folder, const std::string& image) {
  const std::string path = cat(folder, "/", store::kWorkspaceFile);
  const Fd hole = io::open_untrusted(path);
  if (struct stat status{}; fstat(hole.get(), &status) != 0 || status.st_nlink != 1)
    throw Failure(Code::conflict, "its disk is in use");
  check(fchmod(hole.get(), jail::kSharedMode | S_IWUSR), "cannot write", path);
  io::copy_sparse(open_file(image, O_RDONLY), open_file(io::fd_path(hole.get()), O_WRONLY), path);
}

void add_boot_disk(const io::OwnedFolder& own, const MachineSpec& spec, const jail::Jail& jail) {
  link_workspace(own.path(), spec.workspace);
  if (spec.scratch.empty()) return format_scratch(own, spec.disk, jail);
  clone_disk(open_file(spec.scratch, O_RDONLY), own);
}

CloneFiles::CloneFiles(const MachineSpec& spec, store::Parts parts)
    : parts_(std::move(parts)), root_(open_file(spec.root, O_RDONLY)), workspace_(spec.workspace) {}

void CloneFiles::add_to(VmmProcess::ProcessSpec& process, const io::OwnedFolder& own) const {
  if (parts_.contains(store::kScratchFile)) {
    clone_disk(part(store::kScratchFile), own);
    link_workspace(own.path(), workspace_);
  }
  if (parts_.contains(store::kLaneFile)) process.lane = part(store::kLaneFile);
  if (!parts_.contains(store::kMemoryFile)) return;
  struct stat status {};
  check(fstat(part(store::kMemoryFile).get(), &status), "cannot use a snapshot's memory");
  process.memory = {status.st_ino, static_cast<uint64_t>(status.st_size)};
}

Fd CloneFiles::part(std::string_view name) const {
  const auto found = parts_.find(name);
  if (found == parts_.end()) throw Failure(Code::corrupt, cat("it lacks the part ", name));
  return io::reopen(found->second);
}

}  // namespace sandpool::vmm
