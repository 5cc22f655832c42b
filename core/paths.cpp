#include "core/paths.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "core/error.h"
#include "core/text.h"

namespace sandpool {
namespace {

constexpr const char* kServiceSocket = "/run/sandpool/sandpool.sock";

std::string xdg_folder(const char* variable, std::string_view under_home) {
  const std::string folder = environment(variable);
  if (folder.starts_with('/')) return folder + "/sandpool";
  const std::string home = environment("HOME");
  // Services often have no HOME. Nothing is writable there, so the eventual error names the variable.
  return cat(home.empty() ? "/proc/HOME-is-not-set" : home, "/", under_home, "/sandpool");
}

bool is_program(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && access(path.c_str(), X_OK) == 0;
}

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

std::string installed_in() {
  std::array<char, PATH_MAX> self{};
  check(readlink("/proc/self/exe", self.data(), self.size() - 1), "cannot read /proc/self/exe");
  const std::string folder = parent_path(self.data());
  return parent_path(folder.ends_with("/libexec/sandpool") ? parent_path(folder) : folder);
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string default_socket() {
  if (std::string path = environment("SANDPOOL_SOCKET"); !path.empty()) return path;
  const std::string runtime = environment("XDG_RUNTIME_DIR");
  return (runtime.starts_with('/') ? runtime + "/sandpool" : default_state_dir()) + "/sandpool.sock";
}

std::string socket_for_clients(const std::string& configured) {
  if (std::string path = environment("SANDPOOL_SOCKET"); !path.empty()) return path;
  const bool has_own = configured != default_socket() || access(configured.c_str(), F_OK) == 0;
  return has_own || access(kServiceSocket, F_OK) != 0 ? configured : kServiceSocket;
}

std::string default_state_dir() { return xdg_folder("XDG_STATE_HOME", ".local/state"); }
std::string default_cache_dir() { return xdg_folder("XDG_CACHE_HOME", ".cache"); }
std::string default_config_file() { return xdg_folder("XDG_CONFIG_HOME", ".config") + "/sandpool.toml"; }

std::string program_path(std::string_view name) { return cat(installed_in(), "/bin/", name); }
std::string libexec_path(std::string_view name) { return cat(installed_in(), "/libexec/sandpool/", name); }

std::optional<std::string> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_program(name) ? std::optional(name) : std::nullopt;
  const std::string folders = environment("PATH") + ":/usr/bin:/usr/sbin:/sbin";
  for (const std::string_view folder : split(folders, ':')) {
    if (std::string path = cat(folder, "/", name); folder.starts_with('/') && is_program(path)) return path;
  }
  return {};
}

std::string resolve_path(std::string_view base, std::string_view path) {
  if (base.empty() || path.starts_with('/')) return std::string(path);
  if (path.empty()) return std::string(base);
  return cat(base, base.ends_with('/') ? "" : "/", path);
}

std::string parent_path(std::string_view path) {
  path = without_trailing_slashes(path);
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, slash == 0 ? 1 : slash));
}

std::string base_name(std::string_view path) {
  path = without_trailing_slashes(path);
  return std::string(path.substr(path.rfind('/') + 1));
}

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

bool make_folders(const std::string& path, unsigned mode) {
  int result = mkdir(path.c_str(), mode);
  if (result < 0 && errno == ENOENT && parent_path(path) != path) {
    make_folders(parent_path(path), mode | 0700);
    result = mkdir(path.c_str(), mode);
  }
  if (const int error = errno; result < 0) {  // not every file system says EEXIST of a folder that is there
    struct stat status {};
    if (stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode)) return false;
    errno = error;
  }
  check(result, "cannot make the folder", path);
  return true;
}

}  // namespace sandpool
