// An interpreter for Python or JavaScript. Its process runs a script that the agent carries, with a socket as its
// descriptor 3. Its output comes through pipes.
//
// Each message on the socket is a 4-byte big-endian length and a body. A request is text in fields that NUL separates:
// the code, 0 if it is only a rehearsal, how often the sandbox has been copied, the working folder, and any variables.
// The script sends MessagePack maps. The first is empty, and says "ready". For each request, any number have `part`, a
// piece of the stream of `kOutcomeEvent`, and the last is a `CodeOutcome`. After a `part`, the script waits for one
// byte. That comes once its output so far has been passed on, so output and results keep their order.
#pragma once

#include <deque>

#include "guest/interpreters/interpreter.h"
#include "protocol/frames.h"

namespace sandpool::guest {

struct Language {
  const char* title;
  const char* program;
  const char* least_version;
  /// Each is a name and a text. The program runs the first.
  std::span<const std::pair<const char*, const char*>> scripts;
  int reseed_signal;  ///< Or 0.
};

extern const Language kPython;
extern const Language kJavascript;

// A standby is a process that was started ahead of any code. The first code takes it over only if a new one would be
// the same: it has the same variables, and nothing has run or been written since that could change how Python starts.
class Repl final : public Interpreter, Process::Observer {
 public:
  Repl(ProcessTable& process_table, const Language& language) : process_table_(process_table), language_(language) {}

  std::unique_ptr<Call> run_code(Call::Id id, Request request) override;
  /// For the daemon's own code, which leaves no state. It runs only in a standby, and starts one if there is no
  /// process.
  std::unique_ptr<Call> rehearse(Call::Id id, const Request& request);
  void restart() override;
  void close() override;
  void on_new_identity() override;
  const Process* process() const override { return exited_ || standby_ ? nullptr : process_.get(); }
  bool busy() const override { return busy_; }

  bool has_only_rehearsed() const { return has_rehearsed_ && !has_run_; }
  void on_files_may_change();
  void end_stale_standby();

 private:
  class CodeCall;

  struct Standby {
    protocol::StringMap env;
    std::optional<std::string> cwd;
    User user;
    bool stale = false;

    bool suits(const CodeCall& call) const;
  };

  void add(CodeCall& call);
  /// Code whose call has gone, as in a restored machine, runs on.
  void remove(CodeCall& call);
  void resume();
  /// Returns false if its code has not begun.
  bool stop(CodeCall& call);

  void advance();
  void advance_later();
  void begin(CodeCall& call);
  void start(const protocol::RunCode& request);
  void forget_process();
  void interrupt(int left);
  void send();
  void exchange();
  void take(protocol::Map frame);
  void go_on_if_drained();
  void finish(protocol::CodeOutcome outcome);

  bool wants_output() const override;
  void on_output(std::string_view stream, std::string_view data) override;
  void on_input_taken(size_t /*bytes*/) override {}
  void on_exit(const protocol::ExitStatus& status) override;

  ProcessTable& process_table_;
  const Language& language_;
  std::deque<CodeCall*> waiting_;
  CodeCall* current_ = nullptr;
  std::unique_ptr<Process> process_;
  std::optional<Poll> control_;
  ByteQueue unsent_;
  std::optional<protocol::FrameReader> frames_;
  Timeout timer_;
  Timer after_hold_;
  std::optional<Standby> standby_;
  Timer standby_timer_;
  /// How often its machine has become a copy.
  uint64_t copies_ = 0;
  std::string cwd_;
  TimePoint began_;
  uint64_t refused_before_ = 0;
  // Either waits here until the output that came before it has been passed on.
  std::optional<std::string> part_;
  std::optional<protocol::CodeOutcome> answer_;
  std::array<size_t, 2> owed_{};
  bool ready_ = false;
  bool busy_ = false;
  bool exited_ = false;
  bool fresh_ = false;
  uint64_t executions_ = 0;
  bool timed_out_ = false;
  bool restarted_ = false;
  bool has_rehearsed_ = false;
  bool has_run_ = false;
};

}  // namespace sandpool::guest
