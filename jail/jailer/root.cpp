// A jail's file system.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>

#include "core/paths.h"
#include "core/text.h"
#include "jail/jailer/steps.h"

namespace sandpool::jail {
namespace {

namespace fs = std::filesystem;

/// The new root is put together over a folder that every host has and no program is taken from.
constexpr const char* kNewRoot = "/sys";
/// The same on every host, as scripts stumble over spaces and colons in a path.
constexpr const char* kWorkFolder = "/sandpool-work";
constexpr unsigned kPlain = MS_NOSUID | MS_NODEV | MS_NOEXEC;

std::string in_new_root(const std::string& path) {
  make_folders(parent_path(kNewRoot + path), 0755);
  return kNewRoot + path;
}

void show(const std::string& path) {
  const std::string mount_point = in_new_root(path);
  struct stat status {};
  check(stat(path.c_str(), &status), "cannot find", path);
  const int made = S_ISDIR(status.st_mode) ? mkdir(mount_point.c_str(), 0755) : mknod(mount_point.c_str(), S_IFREG, 0);
  if (made < 0 && errno != EEXIST) check(made, "cannot make a mount point for", path);
  check(mount(path.c_str(), mount_point.c_str(), nullptr, MS_BIND | MS_REC, nullptr), "cannot mount", path);
}

// A uid of its own is in no group, such as that of /dev/kvm, so it gets a node of its own.
void show_device(const std::string& path, bool own_uid) {
  struct stat status {};
  check(stat(path.c_str(), &status), "cannot find", path);
  if (!own_uid || (status.st_mode & S_IWOTH) != 0) return show(path);
  check(mknod(in_new_root(path).c_str(), S_IFCHR | 0666, status.st_rdev), "cannot pass on", path);
}

void mount_fresh(const char* type, const std::string& path, unsigned flags, const std::string& options) {
  check(mount(type, (kNewRoot + path).c_str(), type, flags, options.c_str()), "cannot mount a new", type);
}

void mirror(const std::string& folder, const Spec& spec, std::optional<uid_t> owner) {
  mount_fresh("tmpfs", folder, kPlain,
              cat("mode=0700,nr_inodes=64,size=", spec.room, owner ? cat(",uid=", *owner) : ""));
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string path = entry.path();
    if (entry.is_symlink()) {
      check(symlink(fs::read_symlink(path).c_str(), in_new_root(path).c_str()), "cannot copy", path);
    } else if (entry.is_regular_file()) {
      if (owner) check(lchown(path.c_str(), *owner, *owner), "cannot hand over", path);
      show(path);
    } else if (entry.is_directory()) {
      show(path);
      mount_attr read_only{.attr_set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC};
      check(mount_setattr(AT_FDCWD, in_new_root(path).c_str(), 0, &read_only, sizeof read_only), "cannot protect",
            path);
    }
  }
}

void mount_work_folder(const std::string& real, const Spec& spec, std::optional<uid_t> owner) {
  const std::string mount_point = cat(kNewRoot, kWorkFolder);
  if (owner) check(chown(real.c_str(), *owner, *owner), "cannot hand over", real);
  check(mount(real.c_str(), mount_point.c_str(), nullptr, MS_BIND, nullptr), "cannot mount", real);
  mount_attr plain{.attr_set = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV};
  if (!spec.access.runs_own_files) plain.attr_set |= MOUNT_ATTR_NOEXEC;
  check(mount_setattr(AT_FDCWD, mount_point.c_str(), 0, &plain, sizeof plain), "cannot restrict", real);
}

/// For every process that has the old one.
void change_root(const char* folder) {
  check(chdir(folder), "cannot enter its root");
  check(syscall(SYS_pivot_root, ".", "."), "cannot change its root");
  check(umount2(".", MNT_DETACH), "cannot let go of the old root");
}

/// What scripts take for granted.
void add_usual_paths() {
  make_folders(in_new_root("/sys"), 0755);
  for (const auto& [name, target] : {std::pair("fd", ""), {"stdin", "/0"}, {"stdout", "/1"}, {"stderr", "/2"}})
    check(symlink(cat("/proc/self/fd", target).c_str(), in_new_root(cat("/dev/", name)).c_str()), "cannot link", name);
}

}  // namespace

void enter_own_root(const Spec& spec, std::optional<uid_t> owner) {
  const std::string real = fs::current_path();
  if (spec.access.works_in_folder && real == "/") throw Failure(Code::internal, "it has no work folder");
  const std::string folder = spec.access.works_in_folder ? kWorkFolder : real;
  const mode_t mask = umask(0);
  check(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "cannot part its mounts from the host's");
  mount_fresh("tmpfs", "", MS_NOSUID | MS_NOEXEC, "mode=0755,size=64k");
  for (const std::string& path : spec.access.executable) show(path);
  for (const std::string& path : spec.access.readable) show(path);
  for (const std::string& path : spec.access.devices) show_device(path, owner.has_value());
  if (spec.access.makes_processes) add_usual_paths();
  make_folders(kNewRoot + folder, 0755);
  make_folders(in_new_root("/proc"), 0755);
  mount_attr read_only{.attr_set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID};
  check(mount_setattr(AT_FDCWD, kNewRoot, AT_RECURSIVE, &read_only, sizeof read_only), "cannot protect its root");

  // Files reach a VMM as descriptors, which it opens again by their names there.
  // A fork server must not see its namespace's first process, whose entries show the host's mounts and sockets.
  mount_fresh("proc", "/proc", kPlain | MS_RDONLY,
              spec.access.makes_clones ? "subset=pid,hidepid=ptraceable" : "subset=pid");
  if (spec.access.works_in_folder) {
    mount_work_folder(real, spec, owner);
  } else if (folder != "/") {
    mirror(folder, spec, owner);
  }

  change_root(kNewRoot);
  check(chdir(folder.c_str()), "cannot enter", folder);
  umask(mask);
}

void empty_root_of(pid_t process, bool own_users) {
  const Fd mounts = open_file(cat("/proc/", process, "/ns/mnt"), O_RDONLY);
  if (own_users)
    check(setns(open_file(cat("/proc/", process, "/ns/user"), O_RDONLY).get(), CLONE_NEWUSER), "cannot join its users");
  check(setns(mounts.get(), CLONE_NEWNS), "cannot join its mounts");
  check(mount("empty", "/proc", "tmpfs", kPlain | MS_RDONLY, "mode=0"), "cannot make an empty root");
  change_root("/proc");
}

}  // namespace sandpool::jail
