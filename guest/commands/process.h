// A running command: its pipes, its time limit and its end.
#pragma once

#include <memory>
#include <span>

#include "core/byte_queue.h"
#include "core/error.h"
#include "guest/commands/meter.h"
#include "guest/commands/pacer.h"
#include "guest/commands/process_table.h"
#include "guest/commands/spawn.h"
#include "guest/commands/terminal.h"
#include "guest/commands/timeout.h"

namespace sandpool::guest {

/// What a command has in place of its usual pipes, or besides them.
struct CustomStreams {
  std::optional<protocol::TerminalSize> terminal;
  std::optional<std::array<int, 3>> standard;
  int fourth = -1;
};

/// Has a process that is running already, such as a session's shell, carry out one command.
class Runner {
 public:
  virtual ~Runner() = default;
  /// For the command's descriptor of that number.
  virtual Pipe make_pipe(int number) = 0;
  /// Later it calls the command's `on_started`, unless that is killed first, and then its `on_ended`.
  virtual void start(Process& command, Cgroup& cgroup, std::array<Fd, 3> its_ends) = 0;
  /// As `Process::signal` does, but the process that runs the command is spared.
  virtual void signal(int number) = 0;
};

class Process {
 public:
  class Observer {
   public:
    virtual ~Observer() = default;
    /// While this is false, the command blocks on its full pipe. Call `resume` when it may have changed.
    virtual bool wants_output() const = 0;
    /// Whether it is worth letting megabytes gather in a pipe.
    virtual bool takes_bulk() const { return false; }
    /// Where to read some of `waiting` bytes to. Empty counts as not wanting output.
    virtual std::span<char> room_for(size_t /*waiting*/, std::span<char> usual) { return usual; }
    virtual void on_output(std::string_view stream, std::string_view data) = 0;
    /// That many bytes of stdin have left the agent, into the pipe or because nothing reads it.
    virtual void on_input_taken(size_t bytes) = 0;
    /// `offer` may take more.
    virtual void on_input_room() {}
    /// Follows the last output.
    virtual void on_exit(const protocol::ExitStatus& status) = 0;
  };

  /// Throws Failure if the command did not start.
  Process(ProcessTable& process_table, const protocol::NewProcess& new_process, Observer& observer,
          const CustomStreams& custom = {}, std::unique_ptr<Runner> runner = nullptr);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Kills a command that is still running.
  ~Process();

  void on_started(Spawned spawned);
  void on_ended(int wait_status, const rusage& usage = {});
  Meter& meter() { return meter_; }
  /// Null once it has ended.
  Cgroup* cgroup() const { return cgroup_; }

  /// For an interpreter: whether it now only waits, and has run nobody's code.
  void set_standing_by(bool standing_by);
  pid_t pid() const { return pid_; }
  /// What it and its user's other commands know it by. No two running commands have the same.
  pid_t shown_pid() const { return shown_pid_; }
  /// The start of its command line.
  const protocol::Strings& shown_argv() const { return shown_argv_; }
  void set_observer(Observer& observer) { observer_ = &observer; }
  void resume();
  /// Stops holding output back, and returns how much of stdout and of stderr has yet to reach the observer.
  std::array<size_t, 2> hurry_output();

  /// False once stdin was closed by either side.
  bool accepts_input() const { return input_ && !input_ending_; }
  bool input_broken() const { return input_broken_; }
  size_t pending_input() const { return pending_input_.size(); }
  void write(std::string_view data);
  /// Like `write`, but keeps nothing: returns how much the pipe took.
  size_t offer(std::string_view data);
  void end_input();

  /// Signals the command's process group. SIGKILL reaches all that the command started, in any group.
  /// On a terminal, the signals that keys make go where those would.
  void signal(int number);
  /// Throws Failure unless it has a terminal.
  void resize(const protocol::TerminalSize& size);
  bool on_terminal() const { return on_terminal_; }
  /// Closes its terminal, if it has one.
  void hang_up();

 private:
  friend class ProcessTable;

  struct Output {
    std::string_view name;
    std::optional<Poll> pipe;
    size_t left = 0;  // after the exit: what was in the pipe at that moment
    bool wide = false;
    bool held = false;
    Pacer pacer{};
    Timer hold{};
  };

  /// Returns the command's ends.
  std::array<Fd, 3> connect_pipes(const User& user, bool with_input);
  void connect_terminal(const User& user, const protocol::TerminalSize& size);
  void signal_session(int number);
  void read_output(Output& output);
  void pace(Output& output, size_t got);
  void stop_pacing();
  void flush_input();
  void await_empty_cgroup(TimePoint deadline);
  void finish_if_drained();
  void release_pipe(Output& output);

  ProcessTable& process_table_;
  Observer* observer_;
  protocol::Strings shown_argv_;
  Cgroup* cgroup_ = nullptr;
  std::unique_ptr<Runner> runner_;
  std::optional<Millis> time_limit_;
  Meter meter_;

  pid_t pid_ = 0;
  pid_t shown_pid_ = 0;
  std::array<Output, 2> outputs_{Output{"stdout"}, Output{"stderr"}};
  std::optional<Poll> input_;
  std::optional<Terminal> terminal_;
  bool on_terminal_;
  ByteQueue pending_input_;
  bool input_ending_ = false;
  bool input_broken_ = false;
  bool offer_unfinished_ = false;
  bool killed_ = false;
  enum class Phase { running, dying, draining, finished } phase_ = Phase::running;
  protocol::ExitStatus status_;
  Timeout timer_;
};

}  // namespace sandpool::guest
