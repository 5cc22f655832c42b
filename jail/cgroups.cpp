#include "jail/cgroups.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <mutex>
#include <set>
#include <thread>

#include "core/error.h"
#include "core/ids.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "io/child.h"
#include "io/process.h"

namespace sandpool::jail {
namespace {

constexpr std::array<std::string_view, 4> kControllers{"cpu", "memory", "pids", "io"};
/// Then the process id of the daemon or its supervisor, by which a later daemon knows what has been left behind.
constexpr std::string_view kCgroupPrefix = "sandpool-";
constexpr uint64_t kPeriodUs = 100'000;
constexpr Millis kLongestRemoval{5000};
constexpr std::string_view kDaemonsCgroup = "/sandpoold";
// A daemon that is upgraded or restarted begins in the cgroup that an earlier one has made. These tell it so.
constexpr const char* kClaimedVariable = "SANDPOOL_CGROUP";
constexpr const char* kClaimVariable = "SANDPOOL_CGROUP_FD";
constexpr std::string_view kDelegate = "start the daemon in a unit or scope of its own, with Delegate=yes";

bool lists(std::string_view list, char separator, std::string_view name) {
  return std::ranges::count(split(trim(list), separator), name) > 0;
}

std::vector<pid_t> members_of(const std::string& cgroup) {
  std::vector<pid_t> members;
  const std::string list = io::text_or_nothing(cgroup + "/cgroup.procs");
  for (const std::string_view line : split(list, '\n')) {
    if (const pid_t pid = std::atoi(std::string(line).c_str()); pid > 0) members.push_back(pid);
  }
  return members;
}

std::string_view remedy_for(const Controller& controller) {
  return controller.unified ? kDelegate : "run the daemon as root, or in a cgroup that root has given to its user";
}

bool is_top(const Controller& controller) { return access((controller.folder + "/cgroup.type").c_str(), F_OK) != 0; }

bool is_claimed(const Controller& controller) { return controller.folder == environment(kClaimedVariable); }

/// The last value in that line of /proc/PID/status.
std::string status_field(const std::string& pid, std::string_view name) {
  const std::string status = io::text_or_nothing(cat("/proc/", pid, "/status"));
  for (const std::string_view line : split(status, '\n')) {
    if (line.starts_with(name)) return std::string(split(line, '\t').back());
  }
  return {};
}

/// Whether a container's runtime has started it from outside, as it does a probe. One that has ended counts too.
bool is_visitor(pid_t pid) {
  const std::string parent = status_field(cat(pid), "PPid:");
  return parent.empty() ? kill(pid, 0) < 0 && errno == ESRCH : parent == "0" && pid != 1;
}

// Below the top, version 2 gives controllers to a cgroup's children only while it has no process itself. The parent
// process does not count, as that is `sandpool doctor` when the question is only asked.
std::string problem_with(std::string_view name, const Controller& controller) {
  const std::string& folder = controller.folder;
  if (access(folder.c_str(), W_OK) != 0)
    return cat("this user cannot make cgroups in ", folder, "; ", remedy_for(controller));
  if (!controller.unified) return {};
  if (!lists(io::text_or_nothing(folder + "/cgroup.controllers"), ' ', name))
    return cat(folder, " is not given this controller; ", kDelegate);
  const auto is_other = [](pid_t pid) { return pid != getpid() && pid != getppid() && !is_visitor(pid); };
  if (is_top(controller) || std::ranges::none_of(members_of(folder), is_other)) return {};
  return cat("other processes share ", folder, "; ", kDelegate);
}

void empty_and_remove(const std::string& path, bool and_members, TimePoint deadline) {
  while (rmdir(path.c_str()) < 0 && errno == EBUSY && Clock::now() < deadline) {
    for (const pid_t pid : and_members ? members_of(path) : std::vector<pid_t>()) kill(pid, SIGKILL);
    std::this_thread::sleep_for(Millis(2));
  }
}

/// A daemon in a PID namespace of its own names its cgroups by an id that means nothing here.
bool has_maker_elsewhere(const std::string& cgroup, pid_t maker) {
  return std::ranges::any_of(members_of(cgroup), [&](pid_t member) {
    const std::string parent = status_field(cat(member), "PPid:");
    return parent != cat(maker) && status_field(parent, "NSpid:") == cat(maker);
  });
}

// A VMM that has been taken over can shed the signal that ends it with its daemon.
void sweep(const std::string& folder, TimePoint deadline) {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    const pid_t maker = name.starts_with(kCgroupPrefix) ? std::atoi(&name[kCgroupPrefix.size()]) : 0;
    if (maker > 0 && (maker == getpid() || (kill(maker, 0) < 0 && errno == ESRCH)))
      empty_and_remove(entry.path(), !has_maker_elsewhere(entry.path(), maker), deadline);
  }
}

/// No process can start in a cgroup that hands controllers down, and Nomad restarts a task in the same one. So a shell
/// takes the controllers back when its input ends, which is when the daemon and its supervisor do, even by SIGKILL. It
/// first kills the machines that are left, which would otherwise lose their limits.
class Restorer {
 public:
  explicit Restorer(const std::string& cgroup)
      : shell_({.argv = {"/bin/sh", "-c", kScript, "sandpool-cgroups", std::string(kCgroupPrefix)},
                .folder = cgroup,
                .fds = {input_.read.get(), -1, -1},
                .death_signal = 0}) {
    fcntl(input_.write.get(), F_SETFD, 0);  // it stays open through an upgrade
    setenv(kClaimedVariable, cgroup.c_str(), 1);
    setenv(kClaimVariable, cat(input_.write.get()).c_str(), 1);
  }
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;
  ~Restorer() { input_.write.reset(); }

 private:
  static constexpr const char* kScript = R"(trap '' HUP INT TERM; read -r nothing
for machine in "$1"*; do echo 1 >"$machine/cgroup.kill"; done
read -r names <cgroup.subtree_control; for name in $names; do echo "-$name" >cgroup.subtree_control; done)";

  Pipe input_ = make_pipe();
  io::Child shell_;
};

void enable(std::string_view name, const Controller& controller, TimePoint deadline) {
  const auto hand_down = [&] { write_text(controller.folder + "/cgroup.subtree_control", cat("+", name)); };
  if (is_top(controller)) return hand_down();
  const bool is_new = !is_claimed(controller);
  if (std::ranges::count(members_of(controller.folder), getppid()) > 0)
    throw Failure(Code::conflict, cat("the daemon's parent shares ", controller.folder));
  const std::string own_list = cat(controller.folder, kDaemonsCgroup, "/cgroup.procs");
  make_folders(parent_path(own_list), 0755);
  write_text(own_list, "0");
  static std::optional<Restorer> restorer;
  if (is_new) restorer.emplace(controller.folder);
  // A probe may arrive at any time. Once this has worked, its runtime puts it beside the daemon by itself.
  for (;; std::this_thread::sleep_for(Millis(2))) {
    try {
      for (const pid_t pid : members_of(controller.folder)) {
        if (is_visitor(pid)) write_text(own_list, cat(pid));
      }
      return hand_down();
    } catch (const Failure& failure) {
      const std::string& error = failure.error().errno_name;
      if ((error != "EBUSY" && error != "ESRCH") || Clock::now() > deadline) throw;
    }
  }
}

}  // namespace

Controllers locate_controllers(std::string_view mounts, std::string_view membership) {
  const auto locate = [&](std::string_view name) -> std::optional<Controller> {
    const std::string_view type = name.empty() ? "cgroup2" : "cgroup";
    for (const std::string_view line : split(membership, '\n')) {
      const auto own = split(line, ':');  // hierarchy, controllers, path
      if (own.size() < 3 || !lists(own[1], ',', name)) continue;
      const std::string_view path = line.substr(own[0].size() + own[1].size() + 2);
      for (const std::string_view mount : split(mounts, '\n')) {
        const auto fields = split(mount, ' ');  // three numbers, root, place, more, type, source, options
        if (fields.size() < 10 || fields.end()[-3] != type || (!name.empty() && !lists(fields.back(), ',', name)))
          continue;
        const std::string_view root = fields[3] == "/" ? "" : fields[3];
        if (!is_within(path, root) || path.starts_with("/..")) continue;
        return Controller{cat(fields[4], path == "/" ? "" : path.substr(root.size())), name.empty()};
      }
    }
    return {};
  };
  Controllers found;
  for (const std::string_view name : kControllers) {
    const auto legacy = locate(name == "io" ? "blkio" : name);
    if (const auto controller = legacy ? legacy : locate("")) found.emplace(name, *controller);
  }
  return found;
}

Controllers usable_controllers(MissingLayers& lacks) {
  Controllers found = locate_controllers(read_text("/proc/self/mountinfo"), io::text_or_nothing("/proc/self/cgroup"));
  for (const std::string_view name : kControllers) {
    const auto one = found.find(name);
    if (one != found.end() && one->second.folder == cat(environment(kClaimedVariable), kDaemonsCgroup))
      one->second.folder = environment(kClaimedVariable);
    std::string problem =
        one == found.end() ? "no cgroup file system has this controller; mount one" : problem_with(name, one->second);
    if (problem.empty()) continue;
    lacks.emplace(name, std::move(problem));
    found.erase(std::string(name));
  }
  return found;
}

void claim_controllers(Controllers& controllers, MissingLayers& lacks) {
  const TimePoint deadline = Clock::now() + kLongestRemoval;
  for (const auto& [name, controller] : Controllers(controllers)) {
    try {
      if (controller.unified) enable(name, controller, deadline);
      sweep(controller.folder, deadline);
      const Cgroup trial({{name, controller}}, {.memory = kGiB, .tasks = 1}, getpid());
    } catch (const Failure& failure) {
      lacks.emplace(name, cat(failure.what(), "; ", remedy_for(controller)));
      controllers.erase(name);
    }
  }
}

int cgroup_claim() {
  const std::string number = environment(kClaimVariable);
  return number.empty() ? -1 : std::atoi(number.c_str());
}

void keep_cgroup_claim_private() { unsetenv(kClaimVariable); }

std::vector<std::string> cgroup_prefixes(const Controllers& controllers, pid_t maker) {
  std::set<std::string> prefixes;
  for (const auto& entry : controllers) prefixes.insert(cat(entry.second.folder, "/", kCgroupPrefix, maker, "-"));
  return {prefixes.begin(), prefixes.end()};
}

// On a busy host a machine can take longer than the limit to die. Each later removal then tries its cgroup again.
void remove_cgroup(const std::string& path) {
  static std::mutex mutex;
  static std::vector<std::string> left;
  empty_and_remove(path, true, Clock::now() + kLongestRemoval);
  const std::lock_guard lock(mutex);
  left.push_back(path);
  std::erase_if(left, [](const std::string& one) { return rmdir(one.c_str()) == 0 || errno != EBUSY; });
}

std::string disk_under(std::string path) {
  struct stat status {};
  while (stat(path.c_str(), &status) != 0 && parent_path(path) != path) path = parent_path(path);
  const std::string device = cat("/sys/dev/block/", major(status.st_dev), ":", minor(status.st_dev));
  const bool partition = access((device + "/partition").c_str(), F_OK) == 0;
  return std::string(trim(io::text_or_nothing(device + (partition ? "/../dev" : "/dev"))));
}

Cgroup::Folder::~Folder() { remove_cgroup(path); }

void Cgroup::Folder::set(std::string_view file, const std::string& value) const {
  const std::string setting = cat(path, "/", file);
  write_all(open_file(setting, O_WRONLY).get(), value, setting);
}

bool Cgroup::Folder::has(std::string_view file) const { return access(cat(path, "/", file).c_str(), F_OK) == 0; }

Cgroup::Cgroup(CgroupPaths paths)
    : weight_(open(paths.weight.c_str(), O_WRONLY | O_CLOEXEC)), paths_(std::move(paths)) {
  for (const std::string& path : paths_.folders) folders_.try_emplace(path, path, false);
}

Cgroup::Cgroup(const Controllers& controllers, const CgroupLimits& allowance, pid_t maker) {
  const std::string own_name = cat("/", kCgroupPrefix, maker, "-", hex(random_bytes(6)));
  for (const auto& [name, controller] : controllers) {
    if (name == "io" && allowance.disk.empty()) continue;
    const auto [entry, is_new] =
        folders_.try_emplace(controller.folder, controller.folder + own_name, controller.unified);
    const Folder& folder = entry->second;
    if (is_new)
      check(mkdir(paths_.folders.emplace_back(folder.path).c_str(), 0755), "cannot make the cgroup", folder.path);
    if (name == "cpu") limit_cpu(folder, allowance.cpu_percent);
    if (name == "memory") limit_memory(folder, allowance.memory);
    if (name == "pids") folder.set("pids.max", cat(allowance.tasks));
    if (name != "io") continue;
    const auto& [disk, rate, ops] = std::tie(allowance.disk, allowance.disk_rate, allowance.disk_ops);
    if (folder.unified) {
      folder.set("io.max", cat(disk, " rbps=", rate, " wbps=", rate, " riops=", ops, " wiops=", ops));
      continue;
    }
    for (const char* way : {"read", "write"}) {
      folder.set(cat("blkio.throttle.", way, "_bps_device"), cat(disk, " ", rate));
      folder.set(cat("blkio.throttle.", way, "_iops_device"), cat(disk, " ", ops));
    }
  }
}

void Cgroup::limit_cpu(const Folder& folder, uint64_t percent) {
  paths_.weight = folder.path + (folder.unified ? "/cpu.weight" : "/cpu.shares");
  weight_ = open_file(paths_.weight, O_WRONLY);
  set_cpu_limit(percent);
}

void Cgroup::set_cpu_limit(uint64_t percent) const {
  const auto is_of_cpu = [&](const auto& one) { return paths_.weight.starts_with(one.second.path + "/"); };
  const auto found = std::ranges::find_if(folders_, is_of_cpu);
  if (found == folders_.end()) return;
  const Folder& folder = found->second;
  const uint64_t quota = kPeriodUs * percent / 100;
  if (paths_.weight.ends_with("weight")) return folder.set("cpu.max", cat(quota, " ", kPeriodUs));
  try {
    folder.set("cpu.cfs_quota_us", cat(quota));
  } catch (const Failure& failure) {
    if (failure.error().errno_name != "EINVAL") throw;  // which means that a parent's limit is lower
  }
}

void Cgroup::limit_memory(const Folder& folder, uint64_t bytes) {
  folder.set(folder.unified ? "memory.max" : "memory.limit_in_bytes", cat(bytes));
  if (const char* swap = folder.unified ? "memory.swap.max" : "memory.memsw.limit_in_bytes"; folder.has(swap))
    folder.set(swap, folder.unified ? "0" : cat(bytes));  // version 1 counts the two together
  if (folder.unified) folder.set("memory.oom.group", "1");
  paths_.memory_events = folder.path + (folder.unified ? "/memory.events" : "/memory.oom_control");
}

std::vector<std::string> Cgroup::task_lists() const {
  std::vector<std::string> lists;
  for (const auto& [parent, folder] : folders_) {
    if (!folder.unified) lists.push_back(folder.path + "/tasks");
  }
  return lists;
}

std::string Cgroup::unified_folder() const {
  const auto found = std::ranges::find_if(folders_, [](const auto& one) { return one.second.unified; });
  return found != folders_.end() ? found->second.path : "";
}

std::vector<Fd> Cgroup::open_member_lists() const {
  std::vector<Fd> lists;
  for (const auto& [parent, folder] : folders_)
    lists.push_back(open_file(folder.path + (folder.unified ? "/cgroup.procs" : "/tasks"), O_WRONLY));
  return lists;
}

// Its name is the same in each hierarchy.
bool Cgroup::holds(pid_t process) const {
  if (folders_.empty()) return true;
  const std::string own_name = "/" + base_name(folders_.begin()->second.path);
  const std::string membership = read_text(cat("/proc/", process, "/cgroup"));
  const auto is_own = [&](std::string_view line) { return line.ends_with(own_name); };
  return std::ranges::count_if(split(membership, '\n'), is_own) == std::ssize(folders_);
}

// The low weights are about that of nice 19.
void Cgroup::yield_cpu(bool yielding) const {
  const std::string_view weight =
      paths_.weight.ends_with("weight") ? (yielding ? "1" : "100") : (yielding ? "15" : "1024");
  if (weight_) std::ignore = pwrite(weight_.get(), weight.data(), weight.size(), 0);
}

bool Cgroup::ran_out_of_memory() const {
  const std::string events = paths_.memory_events.empty() ? "" : io::text_or_nothing(paths_.memory_events);
  return events.find("\noom_kill ") != std::string::npos && events.find("\noom_kill 0") == std::string::npos;
}

}  // namespace sandpool::jail
