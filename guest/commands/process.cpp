#include "guest/commands/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/text.h"
#include "protocol/guest.h"

namespace sandpool::guest {
namespace {

/// How long a killed command's reply waits for the processes that it started to be gone.
constexpr auto kKillPatience = std::chrono::seconds(5);

constexpr size_t kShownArguments = 64;
constexpr size_t kShownArgumentSize = 256;
constexpr size_t kUsualPipe = 64 * kKiB;
constexpr size_t kMostInATerminal = 256 * kKiB;
/// Input that comes in a smaller piece than this is taken for a question, whose answer is awaited.
constexpr size_t kQuestion = 1 * kMiB;

/// The owner matters when the command opens /dev/stdout.
void hand_over(const Fd& pipe, const User& user) {
  if (user.uid != 0) check(fchown(pipe.get(), user.uid, user.gid), "cannot hand over a pipe");
}

}  // namespace

Process::Process(ProcessTable& process_table, const protocol::NewProcess& new_process, Observer& observer,
                 const CustomStreams& custom, std::unique_ptr<Runner> runner)
    : process_table_(process_table),
      observer_(&observer),
      runner_(std::move(runner)),
      time_limit_(new_process.timeout),
      on_terminal_(custom.terminal) {
  if (process_table.running_.size() >= ProcessTable::kMaxProcesses) {
    throw Failure(Code::overloaded,
                  cat("the sandbox already runs ", ProcessTable::kMaxProcesses, " commands; wait for one to end"));
  }
  const User user = find_user(new_process.user);
  if (custom.terminal) connect_terminal(user, *custom.terminal);
  std::array<Fd, 3> theirs;
  if (!terminal_ && !custom.standard) theirs = connect_pipes(user, new_process.stdin_open);
  Streams streams{(theirs[0] ? theirs[0] : process_table.null_).get(), theirs[1].get(), theirs[2].get(), custom.fourth};
  if (terminal_) std::fill_n(streams.begin(), 3, terminal_->inner_end());
  if (custom.standard) std::ranges::copy(*custom.standard, streams.begin());

  freeze_commands(false);  // or the agent would wait for ever for the child to start
  cgroup_ = process_table.cgroups_.take();

  try {
    if (runner_) {
      runner_->start(*this, *cgroup_, std::move(theirs));
    } else {
      on_started(spawn(new_process, user, streams, cgroup_->entrance(), on_terminal_, process_table.shown_pids()));
      process_table.running_[pid_] = this;
    }
  } catch (const Failure&) {
    process_table.cgroups_.give_back(std::exchange(cgroup_, nullptr));
    throw;
  }
  for (Output& output : outputs_) {
    if (output.pipe) output.pipe->want(true, false);
  }
  for (const std::string& argument : direct_argv(new_process.argv)) {
    if (shown_argv_.size() < kShownArguments) shown_argv_.push_back(argument.substr(0, kShownArgumentSize));
  }
}

void Process::on_started(Spawned spawned) {
  pid_ = spawned.pid;
  shown_pid_ = spawned.own_pid;
  process_table_.memory_guard_.on_command_started();
  meter_.restart(*cgroup_, runner_ != nullptr);
  if (!time_limit_) return;
  timer_.after(*time_limit_, [this] {
    status_.timed_out = true;
    signal(SIGKILL);
  });
}

std::array<Fd, 3> Process::connect_pipes(const User& user, bool with_input) {
  std::array<Fd, 3> theirs;
  if (with_input) {
    Pipe pipe = runner_ ? runner_->make_pipe(STDIN_FILENO) : make_pipe();
    hand_over(pipe.read, user);
    theirs[0] = std::move(pipe.read);
    input_.emplace(std::move(pipe.write), [this] { flush_input(); });
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    auto& ready = process_table_.ready_pipes_;
    if (runner_) ready.emplace_back(runner_->make_pipe(static_cast<int>(i) + 1));
    ProcessTable::OutputPipe& pipe = ready.empty() ? ready.emplace_back() : ready.back();
    hand_over(pipe.theirs, user);
    theirs.at(i + 1) = std::move(pipe.theirs);
    outputs_.at(i).pipe.emplace(std::move(pipe.ours), [this, i] { read_output(outputs_.at(i)); });
    ready.pop_back();
  }
  return theirs;
}

void Process::connect_terminal(const User& user, const protocol::TerminalSize& size) {
  const Terminal& terminal = terminal_.emplace(size, user);
  input_.emplace(terminal.outer_end(), [this] { flush_input(); });
  outputs_[0].pipe.emplace(terminal.outer_end(), [this] { read_output(outputs_[0]); });
}

Process::~Process() {
  if (runner_) {
    runner_.reset();
  } else if (phase_ == Phase::running) {
    signal(SIGKILL);
    process_table_.running_.erase(pid_);
  }
  for (Output& output : outputs_) release_pipe(output);
  if (cgroup_ != nullptr) process_table_.cgroups_.give_back(std::exchange(cgroup_, nullptr));
}

void Process::signal(int number) {
  if (phase_ != Phase::running) return;
  if (const std::string_view key = Terminal::key_for(number); terminal_ && input_ && !key.empty()) {
    const pid_t group = terminal_->foreground();
    std::ignore = group > 1 ? kill(-group, number) : ::write(input_->fd(), key.data(), key.size());
    return;
  }
  if (number == SIGKILL && !std::exchange(killed_, true)) meter_.sample();  // nobody will wait for its children
  if (runner_) return runner_->signal(number);
  kill(-pid_, number);
  if (number == SIGKILL) cgroup_->kill_all();
}

void Process::set_standing_by(bool standing_by) {
  if (cgroup_ == nullptr || std::exchange(cgroup_->standing_by, standing_by) == standing_by) return;
  standing_by ? process_table_.get_ready() : process_table_.cgroups_.distrust_ready();
}

void Process::resize(const protocol::TerminalSize& size) {
  if (!on_terminal_) throw Failure(Code::bad_request, "the process has no terminal; start it with `terminal`");
  if (!terminal_ || phase_ != Phase::running) return;
  terminal_->resize(size);
  if (terminal_->foreground() == 0) signal_session(SIGWINCH);
}

void Process::signal_session(int number) {
  for (const pid_t member : cgroup_->members()) {
    if (getsid(member) == pid_) kill(member, number);
  }
}

void Process::hang_up() {
  if (!on_terminal_ || phase_ != Phase::running) return;
  terminal_.reset();
  input_.reset();
  outputs_[0].pipe.reset();
  // Not every kernel tells the leader, and not every shell tells its jobs.
  for (const int number : {SIGHUP, SIGCONT}) signal_session(number);
  input_broken_ = true;
  const size_t dropped = pending_input_.size();
  pending_input_.clear();
  observer_->on_input_taken(dropped);
}

std::array<size_t, 2> Process::hurry_output() {
  stop_pacing();
  std::array<size_t, 2> waiting{};
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto& pipe = outputs_.at(i).pipe;
    if (int bytes = 0; pipe && ioctl(pipe->fd(), FIONREAD, &bytes) == 0) waiting.at(i) = bytes;
  }
  return waiting;
}

void Process::resume() {
  if (phase_ == Phase::draining) return finish_if_drained();
  for (Output& output : outputs_) {
    if (output.pipe && !output.held && phase_ == Phase::running) output.pipe->want(observer_->wants_output(), false);
  }
}

void Process::read_output(Output& output) {
  if (phase_ != Phase::running || !observer_->wants_output()) return output.pipe->want(false, false);
  int waiting = 0;
  if (output.wide) ioctl(output.pipe->fd(), FIONREAD, &waiting);
  const auto buffer = observer_->room_for(std::max<size_t>(waiting, kUsualPipe), process_table_.buffer_);
  if (buffer.empty()) return output.pipe->want(false, false);
  const ssize_t got = read(output.pipe->fd(), buffer.data(), buffer.size());
  if (got == 0 || (got < 0 && errno != EAGAIN)) return output.pipe.reset();
  if (got > 0) observer_->on_output(output.name, {buffer.data(), static_cast<size_t>(got)});
  if (got > 0 && got >= waiting && !on_terminal_ && process_table_.batching_()) pace(output, got);
  output.pipe->want(!output.held, false);
}

void Process::pace(Output& output, size_t got) {
  if (!output.wide && output.pacer.chatty() && got > kUsualPipe / 4 * 3 && observer_->takes_bulk() &&
      process_table_.wide_pipes_ < ProcessTable::kMaxWidePipes) {
    output.wide = fcntl(output.pipe->fd(), F_SETPIPE_SZ, protocol::guest::kLaneSlot) > 0;
    process_table_.wide_pipes_ += output.wide ? 1 : 0;
  }
  const Millis hold = output.pacer.hold(got, output.wide ? protocol::guest::kLaneSlot : kUsualPipe, Clock::now());
  output.held = hold > Millis(0);
  if (!output.held) return;
  output.hold.after(hold, [this, &output] {
    output.held = false;
    output.pacer.end_hold(Clock::now());
    if (output.pipe) read_output(output);
  });
}

void Process::stop_pacing() {
  for (Output& output : outputs_) {
    output.pacer.reset();
    output.hold.cancel();
    if (std::exchange(output.held, false) && output.pipe) output.pipe->want(true, false);
  }
}

size_t Process::offer(std::string_view data) {
  if (!input_) return data.size();
  if (data.size() < kQuestion && !offer_unfinished_) stop_pacing();
  ssize_t done = pending_input_.empty() ? ::write(input_->fd(), data.data(), data.size()) : 0;
  if (done < 0) done = errno == EAGAIN ? 0 : static_cast<ssize_t>(data.size());  // or else nothing reads it
  if (done == 0) input_->want(false, true);
  offer_unfinished_ = static_cast<size_t>(done) < data.size();
  return done;
}

void Process::write(std::string_view data) {
  stop_pacing();
  if (!input_) {
    input_broken_ = true;
    return observer_->on_input_taken(data.size());
  }
  pending_input_.append(data);
  flush_input();
}

void Process::end_input() {
  if (on_terminal_ && input_) return write(Terminal::kEndOfFile);
  input_ending_ = true;
  if (input_) flush_input();
}

void Process::flush_input() {
  ssize_t done =
      pending_input_.empty() ? 0 : ::write(input_->fd(), pending_input_.view().data(), pending_input_.size());
  input_broken_ = done < 0 && errno != EAGAIN;
  done = input_broken_ ? static_cast<ssize_t>(pending_input_.size()) : std::max<ssize_t>(done, 0);
  pending_input_.consume(done);
  input_->want(false, !pending_input_.empty());
  if (input_broken_ || (input_ending_ && pending_input_.empty())) input_.reset();
  if (done > 0) observer_->on_input_taken(done);
  if (pending_input_.empty()) observer_->on_input_room();
}

void Process::on_ended(int wait_status, const rusage& usage) {
  timer_.cancel();
  status_.usage = meter_.finish(usage);
  if (WIFSIGNALED(wait_status)) status_.signal = WTERMSIG(wait_status);
  status_.exit_code = status_.signal ? 128 + *status_.signal : WEXITSTATUS(wait_status);
  status_.timed_out = status_.timed_out && status_.signal;  // it may have ended by itself just before the limit
  status_.oom_killed = status_.exit_code != 0 && !killed_ && cgroup_->oom_kills() > 0;
  phase_ = Phase::dying;
  await_empty_cgroup(Clock::now() + kKillPatience);
}

void Process::await_empty_cgroup(TimePoint deadline) {
  if (killed_ && cgroup_->use() == Cgroup::Use::populated && Clock::now() < deadline) {
    return timer_.after(Millis(2), [this, deadline] {
      cgroup_->kill_all();
      await_empty_cgroup(deadline);
    });
  }
  if (killed_)
    defer([&process_table = process_table_] { process_table.reap(); });  // leave no zombie for the next command to see
  process_table_.cgroups_.give_back(std::exchange(cgroup_, nullptr));
  // A command ends when its process does. What that wrote is in the pipes now; later bytes are from its leftovers.
  for (Output& output : outputs_) {
    int waiting = 0;
    if (output.pipe && ioctl(output.pipe->fd(), FIONREAD, &waiting) == 0) output.left = waiting;
    if (output.pipe && on_terminal_) output.left = kMostInATerminal;  // it counts only its last buffer
  }
  phase_ = Phase::draining;
  finish_if_drained();
}

void Process::finish_if_drained() {
  for (Output& output : outputs_) {
    while (output.left > 0) {
      const auto buffer = observer_->room_for(output.left, process_table_.buffer_);
      if (!observer_->wants_output() || buffer.empty()) return;
      const ssize_t got = read(output.pipe->fd(), buffer.data(), std::min(output.left, buffer.size()));
      output.left = got > 0 ? output.left - got : 0;
      if (got > 0) observer_->on_output(output.name, {buffer.data(), static_cast<size_t>(got)});
    }
    release_pipe(output);
  }
  if (phase_ == Phase::finished) return;  // an observer resumed from within on_output
  phase_ = Phase::finished;
  input_.reset();
  terminal_.reset();
  process_table_.at_rest_.after(Millis(0), [&process_table = process_table_] { process_table.get_ready(); });
  observer_->on_exit(status_);
}

void Process::release_pipe(Output& output) {
  process_table_.wide_pipes_ -= std::exchange(output.wide, false) ? 1 : 0;
  if (!output.pipe || on_terminal_) return output.pipe.reset();
  pollfd state{output.pipe->fd(), POLLIN, 0};
  const bool has_writers = poll(&state, 1, 0) >= 0 && (state.revents & POLLHUP) == 0;
  Fd copy(has_writers ? fcntl(state.fd, F_DUPFD_CLOEXEC, 3) : -1);
  output.pipe.reset();
  try {
    if (copy) process_table_.discard(std::move(copy));
  } catch (const Failure&) {
    // Out of memory or descriptors: the leftover process gets SIGPIPE instead.
  }
}

}  // namespace sandpool::guest
