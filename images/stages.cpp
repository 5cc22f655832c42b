#include "images/stages.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "core/paths.h"
#include "core/text.h"
#include "io/files.h"

namespace sandpool::images {
namespace {

using jail::Policy;

constexpr std::string_view kStepPrefix = "step: ";

Policy stage_policy() {
  return Policy().allow_system_programs().allow_processes().allow_work_folder().allow_reading_any_of("/etc/dpkg");
}

/// A jail leaves root only a fake chroot. With nothing else round that, a program that slipped out of it would change
/// the host, so a real chroot and no jail is the safer of the two.
const jail::Jail& jail_for(const Policy& policy, const jail::Jail& jail) {
  const bool open =
      geteuid() == 0 && jail.missing_layers().contains("namespaces") && jail.missing_layers().contains("landlock");
  if (!open || !policy.access().runs_own_files) return jail;
  Config none;
  none.jail.enabled = false;
  return jail::Jail::of(none);
}

void require_kind(const std::string& path, std::filesystem::file_type kind) {
  if (std::filesystem::symlink_status(path).type() != kind)
    throw Failure(Code::corrupt, cat("the image builder left nothing of the right kind at ", quote(path)));
}

}  // namespace

Policy fetch_policy() {
  return stage_policy().allow_network().allow_reading_any_of(
      "/etc/apt/apt.conf /etc/apt/apt.conf.d /etc/apt/trusted.gpg /etc/apt/trusted.gpg.d /etc/hostname");
}

Policy pull_policy() {
  return stage_policy().allow_network().allow_reading_any_of("/etc/containers /etc/docker/certs.d");
}

std::vector<std::string> proxy_variables() {
  std::vector<std::string> variables;
  for (const char* name : {"http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}) {
    if (const std::string value = environment(name); !value.empty()) variables.push_back(cat(name, "=", value));
  }
  return variables;
}

// fakeroot keeps its books through System V messages.
Policy pack_policy() {
  return stage_policy().allow_calls("msgget msgsnd msgrcv msgctl semget semop semtimedop semctl");
}

// mmdebstrap insists on copying the last two if it can see them.
Policy install_policy() {
  return pack_policy().allow_running_own_files().allow_reading_any_of("/etc/resolv.conf /etc/hostname");
}

jail::ResourceLimits stage_limits() {
  return {.vcpus = std::max(std::thread::hardware_concurrency(), 1U),
          .memory = 4 * kGiB,
          .tasks = 1024,
          .largest_file = 64 * kGiB};
}

StageFolder::StageFolder(std::string path) : path_(std::move(path)) { make_folders(path_, 0700); }

// A folder that its owner may not enter or change would stay for ever.
StageFolder::~StageFolder() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  chmod(path_.c_str(), 0700);
  for (fs::recursive_directory_iterator entry(path_, ignored); entry != fs::end(entry); entry.increment(ignored)) {
    if (fs::is_directory(entry->symlink_status(ignored))) chmod(entry->path().c_str(), 0700);
  }
  fs::remove_all(path_, ignored);
}

Fd StageFolder::open(const std::string& name) const {
  const std::string path = cat(path_, "/", name);
  for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1))
    require_kind(cat(path_, "/", name.substr(0, end)), std::filesystem::file_type::directory);
  require_kind(path, std::filesystem::file_type::regular);
  return open_file(path, O_RDONLY | O_NOFOLLOW);
}

void StageFolder::copy_file(const std::string& name, const std::string& into) const {
  const Fd from = open(name);
  const std::string path = cat(into, "/", name);
  io::copy_sparse(from, open_file(path, O_WRONLY | O_CREAT | O_EXCL, 0644), path);
}

void StageFolder::copy_folder(const std::string& name, const std::string& into) const {
  require_kind(cat(path_, "/", name), std::filesystem::file_type::directory);
  make_folders(cat(into, "/", name), 0755);
  for (const auto& entry : std::filesystem::directory_iterator(cat(path_, "/", name)))
    copy_file(cat(name, "/", entry.path().filename().string()), into);
}

void build_image(const jail::Jail& jail, std::string_view script, const std::vector<std::string>& packages,
                 uint64_t limit, const std::string& folder, const BuildControl& control) {
  // A jail's own uid may have no right to read the installed file.
  const Fd text = io::memory_file("build-debian-image");
  write_all(text.get(), script, "the image builder");
  io::seal(text);
  const auto show = [&](std::string_view line) {
    if (line.starts_with(kStepPrefix)) control.progress(line.substr(kStepPrefix.size()));
  };
  const auto run = [&](const std::string& stage, const Policy& policy, const Fd& input) {
    auto work = std::make_unique<StageFolder>(cat(folder, "/", stage));
    io::Invocation invocation{.argv = {"/bin/bash", io::fd_path(3), stage},
                              .env = policy.access().uses_network ? proxy_variables() : std::vector<std::string>(),
                              .folder = work->path(),
                              .fds = {input.get(), -1, -1, text.get()}};
    invocation.env.push_back(cat("MOST_BYTES=", limit));
    invocation.argv.insert(invocation.argv.end(), packages.begin(), packages.end());
    try {
      jail_for(policy, jail).run_tool(invocation, policy, stage_limits(), {kLongestStage, control.stop, show});
    } catch (const Failure& failure) {
      throw Failure(failure.error().code, cat("build-debian-image ", stage, ": ", failure.what()));
    }
    return work;
  };

  const auto fetched = run("fetch", fetch_policy(), {});
  const Fd root = run("install", install_policy(), fetched->open("downloads.tar"))->open("root.tar");
  const auto packed = run("pack", pack_policy(), root);
  for (const char* name : {"root.erofs", "root.tar.zst"}) packed->copy_file(name, folder);
  // Apart from the rest, so that no package's scripts have a say in the kernel.
  const auto kernel = run("kernel", pack_policy(), fetched->open("kernel.deb"));
  kernel->copy_file("vmlinux", folder);
  for (const char* name : {"modules", "spare-modules", "kvm-modules"}) kernel->copy_folder(name, folder);
}

}  // namespace sandpool::images
