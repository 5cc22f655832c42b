// A session: a shell that keeps its folder, variables, functions and jobs from one command to the next.
//
// It is an interactive shell with no terminal, because such a shell outlasts an interrupt or a syntax error. It reads
// lines from the agent on its stdin, and says on its stdout when a command has ended. Each command is a file that it
// reads with `.`, with named pipes of its own. The shell moves into the command's cgroup meanwhile, so all that the
// command starts can be measured and killed, apart from what earlier commands left running.
#pragma once

#include <deque>

#include "guest/interpreters/interpreter.h"

namespace sandpool::guest {

class Shell final : public Interpreter, Process::Observer {
 public:
  /// Throws Failure.
  explicit Shell(ProcessTable& process_table);
  ~Shell() override;

  /// The call's result is an `ExitStatus`.
  std::unique_ptr<Call> run_command(Call::Id id, Request request);
  std::unique_ptr<Call> run_code(Call::Id id, Request request) override;
  void restart() override;
  void close() override;
  void on_new_identity() override { needs_seed_ = true; }
  const Process* process() const override { return exited_ ? nullptr : process_.get(); }
  bool busy() const override { return current_ != nullptr; }

 private:
  class Command;
  class CodeCall;

  void advance();
  void advance_later();
  void start(const Request& request);
  void begin(Command& command);
  /// Makes the shell drop its command. It is killed after that many rounds.
  void abort(int rounds_left);
  /// The shell then tells how the last line that it ran has ended.
  void ask_for_status();
  void end_command(int wait_status);

  bool wants_output() const override { return true; }
  void on_output(std::string_view stream, std::string_view data) override;
  void on_input_taken(size_t /*bytes*/) override {}
  void on_exit(const protocol::ExitStatus& status) override;

  ProcessTable& process_table_;
  const std::string folder_;
  std::unique_ptr<Process> process_;
  std::deque<Command*> waiting_;
  Command* current_ = nullptr;
  uint64_t commands_ = 0;
  uint64_t questions_ = 0;  ///< Only the answer to the latest counts.
  int last_exit_code_ = 0;
  uint64_t memory_record_ = 0;  ///< Of the running shell and its children.
  std::string line_;
  Timeout abort_timer_;
  Timer after_hold_;
  bool aborting_ = false;
  bool exited_ = false;
  uint64_t executions_ = 0;
  bool has_state_ = false;  ///< A new shell reads what the last one saved.
  bool needs_seed_ = false;
};

}  // namespace sandpool::guest
