#include "jail/jail.h"

#include <linux/capability.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>

#include "core/text.h"
#include "io/files.h"
#include "io/host.h"
#include "protocol/codec.h"

namespace sandpool::jail {
namespace {

constexpr Millis kLongestSetUp{10'000};

/// What the jailer wrote before the program ran, which is nothing unless a step failed.
std::string read_report(const Fd& pipe) {
  pollfd readable{pipe.get(), POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&readable, 1, static_cast<int>(kLongestSetUp.count()))) <= 0)
    return "it was not ready within " + format_duration(kLongestSetUp);
  std::string text(PIPE_BUF, '\0');
  text.resize(std::max<ssize_t>(read(pipe.get(), text.data(), text.size()), 0));
  return text;
}

std::unique_ptr<io::Child> start_below(supervisor::Supervisor* parent, const io::Invocation& invocation) {
  return parent != nullptr ? parent->start(invocation) : std::make_unique<io::Child>(invocation);
}

std::unique_ptr<io::Child> run_jailer(io::Invocation invocation, const Spec& spec,
                                      supervisor::Supervisor* parent = nullptr,
                                      std::unique_ptr<io::Child>* first = nullptr) {
  std::string bytes(sizeof(Started), '\0');
  protocol::encode(protocol::to_map(spec), bytes);
  const Fd file = io::memory_file("spec");
  write_all(file.get(), bytes, "a jail's spec");
  Pipe report = make_pipe();
  invocation.argv.insert(invocation.argv.begin(), {libexec_path("sandpool-jail"), cat(invocation.fds.size())});
  invocation.fds.insert(invocation.fds.end(), {file.get(), report.write.get()});

  if (spec.access.makes_processes || spec.root_to_empty != 0) {
    invocation.death_signal = SIGTERM;
    auto keeper = std::make_unique<io::Child>(invocation);
    report.write.reset();
    if (const std::string error = read_report(report.read); !error.empty()) throw Failure(Code::unavailable, error);
    return keeper;
  }
  std::string error;
  {
    const auto jailer = start_below(parent, invocation);
    report.write.reset();
    error = read_report(report.read);
  }
  Started started;
  read_at(file, 0, {reinterpret_cast<char*>(&started), sizeof started}, "a jail's spec");
  const auto claim = [&](pid_t pid) {
    return pid <= 0 ? nullptr : parent != nullptr ? parent->claim(pid) : std::make_unique<io::Child>(pid);
  };
  if (first != nullptr) *first = claim(started.first);
  auto child = claim(started.program);
  if (child && error.empty()) return child;
  throw Failure(Code::unavailable, error.empty() ? "the jailer was killed" : error);
}

/// Empty if the spec's steps all work.
std::string trial(Spec spec) {
  spec.confine = true;
  spec.tasks = 1;
  try {
    const auto child = run_jailer({}, spec);
    return child->wait() == 0 ? "" : "a trial " + child->ending();
  } catch (const Failure& failure) {
    return failure.what();
  }
}

/// What the daemon needs to hand files to another uid, and to read and end its processes.
bool can_keep_other_uids() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  uint32_t needed = 0;
  for (const int one : {CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_KILL, CAP_SYS_PTRACE}) needed |= 1U << one;
  return geteuid() == 0 && syscall(SYS_capget, &header, sets.data()) == 0 && (sets[0].effective & needed) == needed;
}

void require_apart(const std::string& readable, const std::string& state_dir) {
  const auto folder = [](const std::string& path) { return (std::filesystem::weakly_canonical(path) / "").string(); };
  if (!folder(readable).starts_with(folder(state_dir)) && !folder(state_dir).starts_with(folder(readable))) return;
  throw Failure(Code::bad_request,
                cat("jail.readable lists ", quote(readable), ", which would show each VMM the files in ",
                    quote(state_dir), "; list only what the VMM needs, or move state_dir"));
}

}  // namespace

std::string Rules::filter(uint64_t largest_file) const {
  const std::lock_guard lock(mutex_);
  std::string& filter = filters_[largest_file];
  if (filter.empty()) filter = policy_.compile(largest_file);
  return filter;
}

Jail::Jail(const Config& config) : config_(config.jail), disk_(disk_under(config.state_dir)) {
  if (!config_.enabled) {
    for (const std::string_view layer : layer_names()) missing_.emplace(layer, "jail.enabled is false");
    return;
  }
  for (const std::string& path : config_.readable) require_apart(path, config.state_dir);
  try_layers();
  controllers_ = usable_controllers(missing_);
  if (disk_.empty()) give_up("io", "the state folder is not on a block device of its own; put it on ext4 or XFS");
}

Jail& Jail::of(const Config& config) {
  if (!config.jail.enabled) {
    static Jail none(config);
    return none;
  }
  static Jail jail(config);
  return jail;
}

void Jail::give_up(const std::string& layer, const std::string& why) {
  missing_.emplace(layer, why);
  controllers_.erase(layer);
}

void Jail::try_layers() {
  // Without this one there is no jail at all, which must not pass for a host that lacks every layer.
  if (const std::string error = trial({}); !error.empty())
    throw Failure(Code::unavailable, cat("no process can be jailed: ", error, "; check the installation"));
  const auto lacks = [&](const char* layer, const Spec& spec, std::string_view remedy) {
    const std::string error = trial(spec);
    if (!error.empty()) give_up(layer, cat(error, "; ", remedy));
    return !error.empty();
  };
  if (!can_keep_other_uids()) give_up("uid", "the daemon is not root, so its VMMs have its uid; run it as root");
  if (!has("uid") || lacks("uid", {.namespaces = true, .first_uid = config_.first_uid},
                           "give the daemon all of root's rights, and a jail.first_uid that exists for it")) {
    lacks("namespaces", {.namespaces = true}, io::namespace_remedy());
  }
  lacks("landlock", {.landlock = true}, "add landlock to the kernel's lsm= option");
  lacks("seccomp", {.filter = {Policy().compile()}}, "use a kernel with CONFIG_SECCOMP_FILTER");
}

std::shared_ptr<const Rules> Jail::rules_for(const std::string& path, Policy policy) const {
  if (!config_.enabled) return nullptr;
  policy.allow_program(path);
  for (const std::string& more : config_.readable) policy.allow_reading(more);
  return std::make_shared<Rules>(std::move(policy));
}

std::unique_ptr<Cgroup> Jail::make_cgroup(const ResourceLimits& bounds, supervisor::Supervisor* parent) const {
  const CgroupLimits limits{
      config_.cpu_percent * bounds.vcpus, bounds.memory, bounds.tasks, disk_, config_.disk_rate, config_.disk_ops};
  return std::make_unique<Cgroup>(controllers_, limits, parent != nullptr ? parent->pid() : getpid());
}

std::unique_ptr<io::Child> Jail::start(const io::Invocation& invocation, const Rules* rules,
                                       const ResourceLimits& bounds, const Cgroup* cgroup,
                                       supervisor::Supervisor* parent, std::unique_ptr<io::Child>* first) const {
  if (!config_.enabled) return start_below(parent, invocation);
  Spec spec{.program = invocation.argv.at(0)};
  if (rules != nullptr) {
    spec = {.program = rules->policy().program(),
            .confine = true,
            .namespaces = has("namespaces"),
            .first_uid = uid_for(0).value_or(0),
            .landlock = has("landlock"),
            .filter = {has("seccomp") ? rules->filter(bounds.largest_file) : ""},
            .access = rules->policy().access(),
            .tasks = bounds.tasks,
            .largest_file = bounds.largest_file,
            .room = bounds.room};
  }
  if (cgroup != nullptr)
    std::tie(spec.task_lists, spec.cgroup) = std::pair(cgroup->task_lists(), cgroup->unified_folder());
  try {
    return run_jailer(invocation, spec, parent, first);
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("cannot jail ", base_name(spec.program), ": ", failure.what()));
  }
}

std::optional<uid_t> Jail::uid_for(pid_t process) const {
  return has("uid") && has("namespaces") ? std::optional<uid_t>(config_.first_uid + process) : std::nullopt;
}

void Jail::empty_root_of(pid_t process) const {
  const Spec spec{.root_to_empty = static_cast<uint64_t>(process), .first_uid = uid_for(0).value_or(0)};
  if (const auto jailer = run_jailer({}, spec); jailer->wait() != 0)
    throw Failure(Code::unavailable, "the jailer " + jailer->ending());
}

std::string Jail::run_tool(const io::Invocation& invocation, const Policy& policy, const ResourceLimits& bounds,
                           io::ToolOptions options) const {
  const auto rules = rules_for(invocation.argv.at(0), policy);
  const auto cgroup = make_cgroup(bounds);
  options.start = [&](const io::Invocation& piped) { return start(piped, rules.get(), bounds, cgroup.get()); };
  // Even with no jail, something has to end the processes that it makes.
  if (!rules && policy.access().makes_processes) {
    options.start = [&](const io::Invocation& piped) {
      return run_jailer(piped, {.program = piped.argv.at(0), .access = {.makes_processes = true}});
    };
  }
  return io::run_tool(invocation, options);
}

}  // namespace sandpool::jail
