#include "templates/fork_server_manager.h"

#include "core/ids.h"
#include "core/logs/log.h"
#include "machine/blocking_machine.h"

namespace sandpool::templates {
namespace {

constexpr Millis kFirstRetryDelay = std::chrono::seconds(5);
constexpr Millis kLongestRetryDelay = std::chrono::minutes(10);

/// They leave no file behind, and a template need not have them. Most of what they make the emulator translate is the
/// guest's kernel and C library, which serves every other program too.
constexpr std::array kUsualCommands{
    "/bin/echo",
    "ls -l / | cat; bash -c 'echo; ls'",
    "tsort /dev/null; wc /usr/share/common-licenses/GPL-3",  // from the disk, as no snapshot has these in its cache
    R"(file=$(mktemp) && { echo >"$file"; mv "$file" "$file~"; rm -f "$file" "$file~"; })",
    "python3 -Bc 'print(1)'",
};
/// An idle guest runs its kernel's timers, of which the slowest usual one comes every 5 seconds. Translating those
/// costs each clone 2 MiB. Only a replacement waits for them, as nobody waits for it.
constexpr Millis kShortRest{100};
constexpr Millis kFullRest{6000};
/// With this many machines at once, that is worth a replacement.
constexpr uint32_t kCrowd = 64;

std::shared_ptr<vmm::ForkServer> start_server(const vmm::Snapshot& snapshot, const TemplateConfig& settings,
                                              Millis limit, Millis rest, bool may_fail, const std::string& folder,
                                              supervisor::Supervisor& parent, const std::stop_token& stop) {
  std::shared_ptr<vmm::ForkServer> server;
  {
    // Whatever a process did here, such as making a key, would be the same in every clone. But a template's own
    // priming may need its service or its interpreter.
    const bool own_priming = (!settings.prime.empty() && settings.prime != TemplateConfig().prime) ||
                             (settings.python && !settings.python_prime.empty());
    machine::BlockingMachine guest(std::bind_front(&vmm::Snapshot::restore_to_fork, &snapshot),
                                   cat(folder, "/", new_sandbox_id()), stop, &parent);
    guest.start(own_priming ? machine::Memory::own : machine::Memory::borrowed, limit);
    guest.run(machine::prime_script(settings, may_fail), limit);
    const auto rehearse = [&] {
      guest.rehearse_start(limit);
      guest.run(machine::rehearsal_script(settings, {kUsualCommands.begin(), kUsualCommands.end()}, true), limit);
    };
    rehearse();
    // The second time links the translated pieces to each other, and shows how a standby ends.
    rehearse();
    // Python 3.11 rewrites a function at its eighth call, which must not fall to each clone's first `run_code`.
    for (int call = 0; call < 10; ++call) guest.run(machine::rehearsal_script(settings, {}, false), limit);
    guest.sleep(rest);
    guest.call("ping", {}, {}, limit).value();
    server = guest.become_server(limit);
  }
  // This shows whether forking works on the QEMU that is installed.
  machine::BlockingMachine clone(*server, cat(folder, "/", new_sandbox_id()), stop);
  clone.start(machine::Memory::own, limit);
  clone.call("sync", {}, {}, limit).value();
  return server;
}

/// A checkpoint's processes are not those that its template's priming was written for.
std::shared_ptr<const TemplateConfig> without_priming(TemplateConfig settings) {
  settings.prime.clear();
  settings.python_prime.clear();
  return std::make_shared<TemplateConfig>(std::move(settings));
}

}  // namespace

ForkServerManager::ForkServerManager(io::Loop& loop, const Config& config, supervisor::Supervisor& parent,
                                     machine::LoadedSnapshot built, std::shared_ptr<const TemplateConfig> settings,
                                     bool of_client, bool promoted, std::string folder)
    : loop_(loop),
      config_(config),
      parent_(parent),
      built_(std::move(built)),
      settings_(promoted ? without_priming(*settings) : std::move(settings)),
      of_client_(of_client),
      folder_(std::move(folder)),
      first_outcome_(loop),
      patience_(loop),
      tasks_(loop) {}

io::Task<> ForkServerManager::start() {
  report_.why_not = built_.origin->backend->why_no_forks();
  report_.why_not.empty() ? void(worker_.emplace(loop_, 1)) : void(built_ = {});
  if (!worker_ || !config_.forks.enabled || of_client_) return io::Task<>::ready(kOk);
  patience_.after(config_.limits.start_timeout, [this] { stop_waiting(); });
  tasks_.spawn(renew());
  return first_outcome_.task();
}

bool ForkServerManager::is_spent() const {
  return !server_ || report_.forks - forks_before_ >= config_.forks.most || elapsed(since_) >= config_.forks.longest;
}

const vmm::Snapshot* ForkServerManager::take(uint32_t machines) {
  if (!worker_ || !config_.forks.enabled) return nullptr;
  if (const std::string failure = server_ ? server_->failure() : ""; !failure.empty()) {
    give_up(failure);
  }
  if (server_) ++report_.forks;
  has_forked_ = has_forked_ || server_;
  last_taken_ = Clock::now();
  const bool due = is_spent() || (machines >= kCrowd && !is_replacement_);
  if (due && !starting_ && Clock::now() >= failed_ + retry_delay_) tasks_.spawn(renew());
  return server_.get();
}

bool ForkServerManager::reconfigure() {
  retry_delay_ = Millis(0);  // the operator may have mended something
  if (config_.forks.enabled) return false;
  drop_server();
  return std::exchange(has_forked_, false);
}

void ForkServerManager::end_when_idle() {
  patience_.at(last_taken_ + kLongestIdle,
               [this] { elapsed(last_taken_) >= kLongestIdle ? drop_server() : end_when_idle(); });
}

ForkServerManager::Report ForkServerManager::report() const {
  Report report = report_;
  if (worker_ && !config_.forks.enabled) {
    report.why_not = "fork_server.enabled is false";
  } else if (server_) {
    report.pid = server_->pid();
  } else if (report.why_not.empty()) {
    report.why_not = starting_ ? "the fork server is starting" : "the fork server starts with the next sandbox";
  } else {
    report.failed = worker_.has_value();
  }
  return report;
}

io::Task<> ForkServerManager::renew() {
  starting_ = true;
  is_replacement_ = server_ != nullptr;
  Fd exit;
  const auto job = [&, limit = config_.limits.start_timeout,
                    rest = is_replacement_ ? kFullRest : kShortRest](const std::stop_token& stop) {
    auto server = start_server(*built_.snapshot, *settings_, limit, rest, of_client_, folder_, parent_, stop);
    exit.reset(check(io::open_process(server->pid()).release(), "cannot watch it"));
    next_server_ = std::move(server);
  };
  const Status status = co_await worker_->run(job).result();
  starting_ = false;
  if (status.ok()) {
    take_up(std::move(next_server_), std::move(exit));
  } else if (is_spent()) {
    give_up("the fork server did not start: " + status.error().message);
  }
  if (!config_.forks.enabled) drop_server();
  of_client_ ? end_when_idle() : patience_.cancel();
  stop_waiting();
}

void ForkServerManager::take_up(std::shared_ptr<vmm::ForkServer> server, Fd exit) {
  drop_server();
  server_ = std::move(server);
  report_.why_not.clear();
  since_ = Clock::now();
  forks_before_ = report_.forks;
  ++report_.servers;
  log::info("fork server ready", {{"template", settings_->name}, {"pid", server_->pid()}});
  exit_.emplace(loop_, std::move(exit), [this] {
    if (!io::has_ended(exit_.value().fd())) return;
    give_up("the fork server has ended");
  });
}

// One that is due for renewal goes too, or its limits would not hold.
void ForkServerManager::give_up(const std::string& why) {
  if (server_ && elapsed(since_) >= kFirstRetryDelay) retry_delay_ = Millis(0);  // so it could work
  failed_ = Clock::now();
  drop_server();
  report_.why_not = why;
  retry_delay_ = std::clamp(2 * retry_delay_, kFirstRetryDelay, kLongestRetryDelay);
  log::warning("sandboxes are restored, which is slower than forking",
               {{"template", settings_->name}, {"reason", why}, {"retry_in", format_duration(retry_delay_)}});
}

void ForkServerManager::drop_server() {
  exit_.reset();
  if (server_) worker_->post([old = std::move(server_)] {});
}

io::Task<> ForkServerManager::stop() {
  co_await io::RunToEnd();
  patience_.cancel();
  drop_server();
  const Error why{Code::cancelled, "its template has gone"};
  co_await tasks_.close(why);
  if (!worker_) co_return;
  co_await worker_->run([this] {
    next_server_.reset();
    built_ = {};
  });
}

}  // namespace sandpool::templates
