#include "guest/boot/mounts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/files/files.h"
#include "guest/workspace/paths.h"

namespace sandpool::guest {

namespace {

/// Images make the folders for their servers' sockets in /run.
void copy_contents(const std::string& from, const std::string& to) {
  for (const std::string& name : sorted_names(from, "", SIZE_MAX)) {
    const std::string source = cat(from, "/", name);
    const std::string copy = cat(to, "/", name);
    struct stat status {};
    check(lstat(source.c_str(), &status), "cannot copy", copy);
    if (S_ISDIR(status.st_mode)) make_folders(copy, 0700);
    if (S_ISDIR(status.st_mode)) copy_contents(source, copy);
    if (S_ISREG(status.st_mode)) write_text(copy, read_text(source));
    if (S_ISLNK(status.st_mode)) std::ignore = symlink(link_target(source).c_str(), copy.c_str());
    if (lchown(copy.c_str(), status.st_uid, status.st_gid) == 0 && !S_ISLNK(status.st_mode))
      chmod(copy.c_str(), status.st_mode);
  }
}

}  // namespace

void mount_at(const std::string& target, const char* type, unsigned long flags, const std::string& options,
              const std::string& source) {
  make_folders(target, 0755);
  check(mount(source.empty() ? type : source.c_str(), target.c_str(), type, flags, options.c_str()), "cannot mount",
        target);
}

void mount_overlay(const std::string& target, const std::string& image, const std::string& scratch,
                   const std::string& options) {
  make_folders(scratch + "/upper", 0755);
  make_folders(scratch + "/work", 0755);
  mount_at(target, "overlay", MS_NOATIME,
           cat("lowerdir=", image, ",upperdir=", scratch, "/upper,workdir=", scratch, "/work", options));
}

// They are capped, because what they hold outlives the command that wrote it.
void mount_memory_folders(uint64_t memory) {
  mount_at("/dev/shm", "tmpfs", kPlainMount, cat("mode=1777,size=", memory / 4));
  const Fd of_image(open("/run", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  mount_at("/run", "tmpfs", kPlainMount, cat("mode=755,size=", memory / 10));
  mount_at("/run/lock", "tmpfs", kPlainMount, "mode=1777,size=1m");
  if (of_image) copy_contents(cat("/proc/self/fd/", of_image.get()), "/run");
}

void mount_boot_id() {
  check(mount(kBootIdFile, "/proc/sys/kernel/random/boot_id", nullptr, MS_BIND, nullptr), "cannot replace the boot id");
}

Fd reserve_workspace(const std::string& scratch) {
  make_folders(scratch + "/workspace", 0700);
  return open_file(scratch + "/workspace", O_RDONLY | O_DIRECTORY);
}

void mount_workspace_layers(const Fd& reserved) {
  mount_at(workspace::kLayers, "", MS_BIND, "", cat("/proc/self/fd/", reserved.get()));
}

}  // namespace sandpool::guest
