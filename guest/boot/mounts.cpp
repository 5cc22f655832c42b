#include "guest/boot/mounts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/error.h"
#include "core/paths.h"
#include "core/scope_exit.h"
#include "core/text.h"
#include "guest/files/files.h"
#include "guest/workspace/paths.h"
#include "protocol/guest.h"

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

void mount_from(const Fd& scratch, const std::string& name, const std::string& target, mode_t mode) {
  const std::string source = cat("/proc/self/fd/", scratch.get(), "/", name);
  make_folders(source, mode);
  mount_at(target, "", MS_BIND, "", source);
}

/// Every other id stays as it is.
std::string map_that_swaps(uint64_t id) {
  constexpr uint64_t kAll = UINT32_MAX;
  if (id == 0) return cat("0 0 ", kAll);
  return cat("0 ", id, " 1\n", id, " 0 1\n", id > 1 ? cat("1 1 ", id - 1, "\n") : "",
             id + 1 < kAll ? cat(id + 1, " ", id + 1, " ", kAll - id - 1) : "");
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

void mount_scratch_folders(const Fd& scratch) {
  mount_from(scratch, "workspace", workspace::kLayers, 0700);
  mount_from(scratch, "own", kOwnScratch, 0700);
}

bool has_container_engine() {
  for (const char* folder : {"/usr/bin/", "/usr/sbin/", "/usr/local/bin/"}) {
    for (const char* name : {"podman", "dockerd", "containerd", "buildah"}) {
      if (access(cat(folder, name).c_str(), X_OK) == 0) return true;
    }
  }
  return false;
}

void mount_container_storage(const Fd& scratch) {
  for (const std::string_view folder : protocol::guest::kContainerStorage)
    mount_from(scratch, base_name(folder), std::string(folder), 0711);
}

void show_as(const User& user, const std::string& folder) {
  const auto holder =
      static_cast<pid_t>(check(syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0), "cannot map ids"));
  if (holder == 0) _exit(pause());
  const ScopeExit end_holder([holder] {
    kill(holder, SIGKILL);
    waitpid(holder, nullptr, 0);
  });
  write_text(cat("/proc/", holder, "/uid_map"), map_that_swaps(user.uid));
  write_text(cat("/proc/", holder, "/gid_map"), map_that_swaps(user.gid));
  const Fd ids = open_file(cat("/proc/", holder, "/ns/user"), O_RDONLY);
  const Fd copy(check(open_tree(AT_FDCWD, folder.c_str(), OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC), "cannot map ids"));
  mount_attr mapped{.attr_set = MOUNT_ATTR_IDMAP, .userns_fd = static_cast<uint64_t>(ids.get())};
  check(mount_setattr(copy.get(), "", AT_EMPTY_PATH, &mapped, sizeof mapped), "cannot map ids");
  umount2(folder.c_str(), MNT_DETACH);
  check(move_mount(copy.get(), "", AT_FDCWD, folder.c_str(), MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS),
        "cannot map ids");
}

}  // namespace sandpool::guest
