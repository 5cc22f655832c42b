#include "bench/load/chaos/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/process.h"

namespace sandpool::load::chaos {
namespace {

constexpr Millis kExitPatience = std::chrono::seconds(60);
constexpr Millis kOrphanPatience = std::chrono::seconds(10);

// Of the template, only the counts are set, so that the snapshot in the cache fits.
std::string configuration(uint64_t most_machines, const Plan& plan) {
  return cat("templates.default = {warm = 2, max = ", most_machines, "}\n", "limits = {memory = '1T', ",
             plan.crashes > 0 ? "" : "agent_timeout = '5s', start_timeout = '10s', ",
             "drain = '1s', connections = ", DaemonUnderTest::kMostClients, "}\n",
             "parking = {paused_after = '1s', on_stop = false}\n",
             "fork_server.enabled = ", plan.fork_server ? "true" : "false");
}

void enter_mount_namespace() {
  const uid_t uid = geteuid();
  const gid_t gid = getegid();
  try {
    check(unshare(uid == 0 ? CLONE_NEWNS : CLONE_NEWNS | CLONE_NEWUSER), "cannot make a mount namespace");
    if (uid != 0) {
      for (const auto& [name, text] : {std::pair{"/proc/self/setgroups", cat("deny")},
                                       {"/proc/self/uid_map", cat(uid, " ", uid, " 1")},
                                       {"/proc/self/gid_map", cat(gid, " ", gid, " 1")}})
        write_all(open_file(name, O_WRONLY).get(), text, name);
    }
    check(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "cannot make its mounts private");
  } catch (const Failure& failure) {
    throw Failure(Code::unsupported, cat("chaos needs a disk of its own, and ", failure.what(),
                                         "; allow user namespaces, or run it as root with CAP_SYS_ADMIN"));
  }
}

bool is_janitor(pid_t process) { return io::text_or_nothing(cat("/proc/", process, "/comm")) == "sandpool-sweep\n"; }

bool has_ended(const Fd& process, Millis patience) {
  pollfd ended{process.get(), POLLIN, 0};
  return TEMP_FAILURE_RETRY(poll(&ended, 1, static_cast<int>(patience.count()))) > 0;
}

}  // namespace

DaemonUnderTest::Folder::Folder() {
  const std::string temporary = environment("TMPDIR");
  path = std::filesystem::absolute(temporary.empty() ? "/tmp" : temporary) / "sandpool-chaos-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) check(-1, "cannot make", path);
}

DaemonUnderTest::Folder::~Folder() {
  umount2((path + "/disk").c_str(), MNT_DETACH);
  for (const char* name : {"/disk", "/socket", "/config.toml"}) std::remove((path + name).c_str());
  if (!keep_log) std::remove((path + "/log").c_str());
  rmdir(path.c_str());
}

// A fork job holds three machines, so with more connections callers must sometimes queue. In a run of crashes, none
// should.
DaemonUnderTest::DaemonUnderTest(const Plan& plan)
    : backend_(plan.backend), most_machines_((plan.crashes > 0 ? 5 : 2) * plan.connections + 6) {
  enter_mount_namespace();
  make_folders(disk(), 0755);
  check(
      mount("sandpool-chaos", disk().c_str(), "tmpfs", MS_NOSUID | MS_NODEV, cat("mode=755,size=", kDiskSize).c_str()),
      "cannot mount a tmpfs at", disk());
  // Otherwise a process that outlived its parent would go to init, and not be counted.
  check(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot adopt orphans");

  write_text(folder_.path + "/config.toml", configuration(most_machines_, plan));
  start();
}

void DaemonUnderTest::start() {
  const std::string config = folder_.path + "/config.toml";
  const Fd output = open_file(log(), O_WRONLY | O_CREAT | O_APPEND);
  exit_ = daemon_
              .emplace(io::Invocation{.argv = {program_path("sandpoold"), "--config", config, "--socket", socket(),
                                               "--state-dir", disk() + "/state", "--backend", backend_},
                                      .env = io::inherited_environment(),
                                      .fds = {-1, output.get(), output.get()}})
              .exit_fd();
}

DaemonUnderTest::~DaemonUnderTest() {
  try {
    if (daemon_) stop();
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "cannot stop the daemon: %s\n", exception.what());
  }
}

bool DaemonUnderTest::ended() const { return has_ended(exit_, Millis(0)); }

void DaemonUnderTest::crash() {
  if (has_ended(exit_, Millis(0))) return;
  daemon_.reset();
  start();
  std::ignore = orphans();
}

// The janitor is the child of the daemon that started it, and after that one's end, of this process.
pid_t DaemonUnderTest::supervisor() const {
  for (const pid_t parent : {pid(), getpid()}) {
    for (const pid_t janitor : children_of(parent)) {
      const std::vector<pid_t> below = is_janitor(janitor) ? children_of(janitor) : std::vector<pid_t>();
      if (!below.empty()) return below.front();
    }
  }
  return 0;
}

std::vector<pid_t> DaemonUnderTest::children() const {
  std::vector<pid_t> found = children_of(supervisor());
  std::ranges::remove_copy_if(children_of(pid()), std::back_inserter(found), is_janitor);
  return found;
}

std::vector<std::string> DaemonUnderTest::stop() {
  std::vector<std::string> incidents;
  io::Child& daemon = daemon_.value();
  const std::array makers{daemon.pid(), supervisor()};
  const bool ended_early = ended();
  daemon.signal(SIGTERM);
  if (!has_ended(exit_, kExitPatience)) {
    incidents.push_back(cat("the daemon did not end within ", format_duration(kExitPatience), " of SIGTERM"));
    daemon.signal(SIGKILL);
  } else if (daemon.wait() != 0 || ended_early) {
    const std::string text = read_text(log());
    const std::string_view lines = trim(text);
    incidents.push_back(
        cat("the daemon ", daemon.ending(), "; its last words: ", printable(lines.substr(lines.rfind('\n') + 1))));
  }
  daemon_.reset();

  const auto outlast = [this](const std::function<void(pid_t)>& action) {
    for (const TimePoint deadline = Clock::now() + kOrphanPatience; Clock::now() < deadline;) {
      const std::vector<pid_t> left = orphans();
      if (left.empty()) return false;
      for (const pid_t orphan : left) action(orphan);
      std::this_thread::sleep_for(Millis(50));
    }
    return true;
  };
  if (outlast([](pid_t /*it may be ending*/) {})) {
    incidents.push_back(cat(orphans().size(), " processes outlived the daemon"));
    outlast([](pid_t orphan) { kill(orphan, SIGKILL); });
  }
  if (const uint64_t left = count_cgroups(makers[0]) + count_cgroups(makers[1]); left > 0)
    incidents.push_back(cat(left, " cgroups outlived the daemon"));
  return incidents;
}

std::string DaemonUnderTest::keep_log() {
  folder_.keep_log = true;
  return log();
}

std::vector<pid_t> DaemonUnderTest::orphans() const {
  std::vector<pid_t> found = children_of(getpid());
  std::erase_if(found, [this](pid_t child) {
    return (daemon_ && child == daemon_->pid()) || waitpid(child, nullptr, WNOHANG | __WALL) != 0 ||
           (daemon_ && is_janitor(child));
  });
  return found;
}

}  // namespace sandpool::load::chaos
