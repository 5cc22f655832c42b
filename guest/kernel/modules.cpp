#include "guest/kernel/modules.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <linux/module.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/text.h"
#include "guest/boot/mounts.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

constexpr const char* kModuleFolder = "/run/sandpool/modules";

std::string with_underscores(std::string_view name) { return join(split(name, '-'), "_"); }

void for_each_entry(const char* index, const std::function<void(const std::vector<std::string_view>&)>& take) {
  for_each_line(cat(kModuleFolder, "/", index), [&](std::string_view line) {
    if (!line.starts_with('#')) take(split(line, ' '));
  });
}

/// To open one of these loads its module.
void make_devices() {
  for_each_entry("modules.devname", [](const std::vector<std::string_view>& words) {
    if (words.size() != 3 || words[1].find('/') != std::string_view::npos) return;
    const auto numbers = split(words[2].substr(1), ':');
    const std::string path = cat("/dev/", words[1]);
    mknod(path.c_str(), S_IFCHR | 0600, makedev(leading_number(numbers.front()), leading_number(numbers.back())));
  });
  for (const char* for_all : {"/dev/fuse", "/dev/net/tun"}) chmod(for_all, 0666);
}

bool load_file(std::string_view name) {
  const Fd file(open(cat(kModuleFolder, "/", name).c_str(), O_RDONLY | O_CLOEXEC));
  const int flags = name.ends_with(".ko") ? 0 : MODULE_INIT_COMPRESSED_FILE;
  return syscall(SYS_finit_module, file.get(), "", flags) == 0 || errno == EEXIST;
}

std::string module_in(std::string_view file) { return with_underscores(file.substr(0, file.find('.'))); }

}  // namespace

void offer_modules(const Fd& folder) {
  const std::string source = cat("/proc/self/fd/", folder.get());
  mount_at(kModuleFolder, "", MS_BIND, "", source);
  check(symlink("/proc/1/exe", kModuleLoader), "cannot link", kModuleLoader);
  write_text("/proc/sys/kernel/modprobe", kModuleLoader);
  make_devices();
  utsname kernel{};
  if (uname(&kernel) == 0 && (access("/sbin/modprobe", F_OK) == 0 || access("/usr/sbin/modprobe", F_OK) == 0))
    mount_at(cat("/lib/modules/", kernel.release), "", MS_BIND, "", source);
}

int load_module(const std::string& name) {
  std::vector<std::string> wanted{with_underscores(name)};
  for_each_entry("modules.alias", [&](const std::vector<std::string_view>& words) {
    if (words.size() == 3 && fnmatch(std::string(words[1]).c_str(), name.c_str(), 0) == 0)
      wanted.push_back(with_underscores(words[2]));
  });
  bool has_loaded = false;
  // A line is a module, and then all that it needs, the most basic last.
  for_each_entry("modules.dep", [&](const std::vector<std::string_view>& files) {
    if (std::ranges::count(wanted, module_in(files.front())) == 0) return;
    for (size_t i = files.size() - 1; i > 0; --i) {
      if (access(cat("/sys/module/", module_in(files[i]), "/initstate").c_str(), F_OK) != 0) load_file(files[i]);
    }
    has_loaded = load_file(files.front().substr(0, files.front().find(':'))) || has_loaded;
  });
  return has_loaded ? 0 : 1;
}

}  // namespace sandpool::guest
