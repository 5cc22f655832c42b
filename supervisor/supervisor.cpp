#include "supervisor/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "core/logs/log.h"
#include "core/paths.h"
#include "io/unix_socket.h"
#include "protocol/replies.h"

namespace sandpool::supervisor {
namespace {

constexpr Millis kLongestEnd = std::chrono::seconds(10);

protocol::Map about(pid_t pid) { return protocol::to_map(Process{static_cast<uint64_t>(pid)}); }

template <class Answer>
Answer answer_in(Wire::Message& message) {
  return protocol::from_map<Answer>(std::move(message.fields), protocol::Unknown::ignore);
}

// It is this daemon's child only if this daemon started it.
void await_janitor(const Fd& janitor) {
  pollfd ended{janitor.get(), POLLIN, 0};
  if (siginfo_t ignored{}; janitor && poll(&ended, 1, static_cast<int>(kLongestEnd.count())) > 0)
    waitid(P_PIDFD, janitor.get(), &ignored, WEXITED | WNOHANG);
}

}  // namespace

Supervisor::Supervisor(std::string state_dir) : state_dir_(std::move(state_dir)) {
  Fd socket;
  try {
    socket = io::connect_to(cat(state_dir_, "/", kSocketName), kLongestGreeting);
  } catch (const Failure& failure) {
    if (failure.error().errno_name != "ENOENT" && failure.error().errno_name != "ECONNREFUSED") throw;
  }
  if (!socket || !greet(std::move(socket))) start_program();
}

Supervisor::~Supervisor() {
  wire_ = {};
  if (welcome_.survivors.empty() && children_ == 0) await_janitor(janitor_);
}

// Gives false if the supervisor was just ending.
bool Supervisor::greet(Fd socket) {
  wire_ = Wire(std::move(socket));
  wire_.set_time_limit(kLongestGreeting);
  const TimePoint began = Clock::now();
  try {
    const Fd folder = open_file(state_dir_, O_RDONLY | O_DIRECTORY);
    Wire::Message answer =
        call("hello", protocol::to_map(Hello{.pid = static_cast<uint64_t>(getpid())}), {{folder.get()}});
    welcome_ = answer_in<Welcome>(answer);
  } catch (const Failure& failure) {
    if (!wire_.is_open() && elapsed(began) < kLongestGreeting / 2) return false;
    wire_ = {};
    throw Failure(failure.error().code,
                  cat("cannot take over the sandboxes in ", state_dir_, ": ", failure.what(),
                      "; to give them up, kill the process sandpool-supervisor that has that folder open"));
  }
  wire_.set_time_limit(kLongestAnswer);
  process_ = io::open_process(last_pid_ = static_cast<pid_t>(welcome_.pid));
  janitor_ = welcome_.janitor != 0 ? io::open_process(static_cast<pid_t>(welcome_.janitor)) : Fd();
  return true;
}

void Supervisor::start_program() {
  const std::string path = cat(state_dir_, "/", kSocketName);
  unlink(path.c_str());
  Fd listener = io::listen_at(path, 0600);
  Fd socket = io::connect_to(path);
  const Fd folder = open_file(state_dir_, O_RDONLY | O_DIRECTORY);
  // In the daemon's session, so that the priorities of its machines count against the daemon's and its clients'.
  io::Child janitor({.argv = {libexec_path("sandpool-supervisor")},
                     .fds = {-1, -1, -1, listener.get(), folder.get()},
                     .outlives_parent = true,
                     .own_session = false});
  listener.reset();
  if (!greet(std::move(socket))) throw Failure(Code::unavailable, "sandpool-supervisor does not start; reinstall it");
  janitor.let_go();
}

void Supervisor::ensure_running() {
  if (wire_.is_open() && !(process_ && io::has_ended(process_.get()))) return;
  log::error("the supervisor has ended, and all machines with it; a new one is starting", {{"pid", welcome_.pid}});
  await_janitor(janitor_);
  earlier_cpu_us_ += cpu_us_.exchange(0);
  start_program();
  send_settings();
}

Wire::Message Supervisor::call(std::string_view op, protocol::Map arguments, std::span<const int> files) {
  arguments.emplace_back("op", op);
  Wire::Message answer;
  try {
    wire_.send(arguments, files);
    answer = wire_.receive();
  } catch (const Failure&) {
    if (!wire_.is_open() && process_) io::signal_process(process_, SIGKILL);  // or it would wait for the next daemon
    throw;
  }
  protocol::Value result = std::move(protocol::parse_reply(std::move(answer.fields)).outcome.value());
  answer.fields = result.entries();
  return answer;
}

std::vector<Survivor> Supervisor::survivors() {
  const std::lock_guard lock(mutex_);
  FileTable table;
  std::vector<Survivor> all;
  for (const uint64_t pid : welcome_.survivors) {
    Wire::Message answer = call("describe", about(static_cast<pid_t>(pid)));
    auto held = answer_in<Holding>(answer);
    all.push_back({{std::move(held.kind), std::move(held.label.data), static_cast<pid_t>(held.needs),
                    table.add(held.names, std::move(answer.files))},
                   static_cast<pid_t>(pid)});
  }
  return all;
}

void Supervisor::configure(Millis patience, std::function<protocol::Strings(pid_t)> cgroups, int held) {
  const std::lock_guard lock(mutex_);
  std::tie(patience_, cgroups_, held_) = std::tuple(patience, std::move(cgroups), held);
  welcome_.survivors.clear();  // they have been taken over
  ensure_running();
  send_settings();
}

void Supervisor::send_settings() {
  if (!cgroups_) return;
  call("configure", protocol::to_map(Settings{patience_, cgroups_(last_pid_)}), {&held_, held_ < 0 ? 0U : 1U});
}

pid_t Supervisor::pid() {
  const std::lock_guard lock(mutex_);
  ensure_running();
  return last_pid_;
}

std::unique_ptr<io::Child> Supervisor::start(const io::Invocation& invocation) {
  const Fd null = open_file("/dev/null", O_RDWR);
  std::vector<int> files = invocation.fds;
  std::ranges::replace(files, -1, null.get());
  const Start order{invocation.argv, invocation.env, invocation.folder, invocation.own_session,
                    prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 0};
  const std::lock_guard lock(mutex_);
  ensure_running();
  Wire::Message answer = call("start", protocol::to_map(order), files);
  return handle_for(static_cast<pid_t>(answer_in<Process>(answer).pid));
}

std::unique_ptr<io::Child> Supervisor::claim(pid_t pid) {
  const std::lock_guard lock(mutex_);
  call("claim", about(pid));
  return handle_for(pid);
}

std::unique_ptr<io::Child> Supervisor::take_over(pid_t pid) {
  const std::lock_guard lock(mutex_);
  return handle_for(pid);
}

std::unique_ptr<io::Child> Supervisor::handle_for(pid_t pid) {
  ++children_;
  const auto reap = [this, pid, parent = welcome_.pid] {
    const std::lock_guard lock(mutex_);
    --children_;
    return parent == welcome_.pid ? end(pid) : io::Child::kParentEnded;
  };
  return std::make_unique<io::Child>(pid, reap);
}

int Supervisor::end(pid_t pid) {
  try {
    Wire::Message answer = call("end", about(pid));
    const auto ended = answer_in<Ended>(answer);
    cpu_us_ = static_cast<int64_t>(ended.cpu_us);
    return static_cast<int>(ended.status);
  } catch (const std::exception&) {
    return wire_.is_open() ? SIGKILL : io::Child::kParentEnded;
  }
}

void Supervisor::keep(pid_t pid, const Belongings& belongings) {
  Holding holding{
      {static_cast<uint64_t>(pid)}, belongings.kind, {belongings.label}, static_cast<uint64_t>(belongings.needs)};
  std::vector<int> files;
  for (const auto& [name, file] : belongings.files) {
    holding.names.push_back(name);
    files.push_back(file->get());
  }
  const std::lock_guard lock(mutex_);
  call("keep", protocol::to_map(std::move(holding)), files);
}

Fd Supervisor::open_memory(pid_t pid) {
  const std::lock_guard lock(mutex_);
  return std::move(call("open_memory", about(pid)).files.at(0));
}

}  // namespace sandpool::supervisor
