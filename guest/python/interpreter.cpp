// `run_code`: a Python process for each user, which runs one piece of code at a time and keeps its state.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/paths.h"
#include "core/text.h"
#include "guest/commands/process.h"
#include "guest/commands/spawn.h"
#include "guest/commands/timeout.h"
#include "guest/copies/hold.h"
#include "guest/interpreter_source.h"
#include "guest/ops.h"
#include "protocol/frames.h"
#include "protocol/ops/interaction.h"

namespace sandpool::guest {
namespace {

constexpr const char* kScript = "/run/sandpool/interpreter.py";
constexpr size_t kMostInterpreters = 16;
constexpr Millis kLongestStart{60'000};
/// Code may swallow an interrupt, or be deep in a library. It gets this many, a second apart, and is then killed.
constexpr int kInterrupts = 5;
/// As in interpreter.py.
constexpr int kReseedSignal = 63;
/// How long a standby that is out of date stays, so that ending it does not slow the command that outdated it.
constexpr Millis kStaleStandby{1000};
/// Leaves room for the envelope of the agent's own frame.
constexpr size_t kLargestAnswer = protocol::guest::kMaxFrame - 64 * kKiB;

class Interpreter;

class CodeCall final : public Call {
 public:
  CodeCall(Id id, protocol::RunCode request, const std::function<Interpreter&(const User&)>& find, bool rehearsal)
      : Call(id),
        request(std::move(request)),
        user(find_user(this->request.user)),
        rehearsal(rehearsal),
        interpreter_(find(user)) {}
  ~CodeCall() override;

  protocol::RunCode request;
  User user;
  /// The daemon's own code, which leaves no state. It runs only in a standby, and starts one if there is no
  /// interpreter.
  bool rehearsal;
  bool cancelled = false;

 private:
  void on_start() override;
  void on_room() override;
  void on_cancel() override;

  Interpreter& interpreter_;
};

// A standby is a process that was started ahead of any code. The first code takes it over only if a new one would be
// the same: it has the same variables, and nothing has run or been written since that could change how Python starts.
class Interpreter final : Process::Observer {
 public:
  explicit Interpreter(ProcessTable& process_table) : process_table_(process_table) {}

  void add(CodeCall& call) {
    if (call.rehearsal && process_ && !standby_) return call.finish(protocol::to_map(protocol::CodeOutcome{}));
    waiting_.push_back(&call);
    advance();
  }

  /// Code whose call has gone, as in a restored machine, runs on.
  void remove(CodeCall& call) {
    std::erase(waiting_, &call);
    if (current_ != &call) return;
    current_ = nullptr;
    resume();
    advance_later();
  }

  void resume() {
    if (process_) process_->resume();
  }

  /// Returns false if its code has not begun.
  bool stop(CodeCall& call) {
    if (current_ != &call || !busy_) return false;
    if (!answer_) interrupt(kInterrupts);
    resume();
    return true;
  }

  /// Code and threads that are running have no next request to learn this from.
  void on_new_identity() {
    ++copies_;
    if (ready_ && !exited_ && !standby_) kill(process_->pid(), kReseedSignal);
  }

  void on_files_may_change() {
    if (!standby_ || std::exchange(standby_->stale, true)) return;
    standby_timer_.after(kStaleStandby, [this] { end_stale_standby(); });
  }

  void end_stale_standby() {
    if (standby_ && standby_->stale && current_ == nullptr) forget_process();
  }

 private:
  struct Standby {
    protocol::StringMap env;
    std::optional<std::string> cwd;
    User user;
    bool stale = false;

    bool suits(const CodeCall& call) const {
      return !stale && env == call.request.env && cwd == call.request.cwd && user.gid == call.user.gid &&
             user.groups == call.user.groups;
    }
  };

  void advance() {
    if (processes_are_held()) return after_hold_.after(Millis(10), [this] { advance(); });
    const auto resets = [](const CodeCall* call) { return !call->ended() && call->request.reset; };
    // Nothing else could stop code that has no caller.
    if (busy_ && current_ == nullptr && std::ranges::any_of(waiting_, resets)) process_->signal(SIGKILL);
    while (!busy_ && !exited_ && (current_ != nullptr || !waiting_.empty())) {
      if (current_ == nullptr) {
        current_ = waiting_.front();
        waiting_.pop_front();
      }
      try {
        if (!current_->ended()) return begin(*current_);
      } catch (const Failure& failure) {
        Error error = failure.error();
        error.may_have_started = false;
        current_->fail(error);
      }
      current_ = nullptr;
    }
  }

  void begin(CodeCall& call) {
    const std::string home = access(call.user.home.c_str(), X_OK) == 0 ? call.user.home : "/";
    const std::string cwd = resolve_path(home, call.request.cwd.value_or(""));
    if (cwd != cwd_) check(access((cwd + "/").c_str(), X_OK), "cannot enter the working folder", quote(cwd));
    const bool unsuitable = standby_ && !call.rehearsal && !standby_->suits(call);
    if (std::exchange(call.request.reset, false) || !process_ || unsuitable) start(call.request);
    standby_ = call.rehearsal ? std::optional(Standby{call.request.env, call.request.cwd, call.user}) : std::nullopt;
    process_->set_standing_by(call.rehearsal);
    if (!ready_) return;
    cwd_ = cwd;
    std::string body = call.request.code;
    for (const std::string& field : {cat(call.rehearsal ? 0 : 1), cat(copies_), cwd})
      body.append(1, '\0').append(field);
    for (const auto& [name, value] : environment_for(call.request.env, call.user))
      body.append(1, '\0').append(cat(name, "=", value));
    const uint32_t size = htobe32(body.size());
    unsent_.append({reinterpret_cast<const char*>(&size), sizeof size});
    unsent_.append(body);
    busy_ = true;
    timed_out_ = false;
    if (call.request.timeout) {
      timer_.after(*call.request.timeout, [this] {
        timed_out_ = true;
        interrupt(kInterrupts);
      });
    }
    send();
  }

  void start(const protocol::RunCode& request) {
    forget_process();
    make_folders(parent_path(kScript), 0755);
    write_text(kScript, kInterpreterSource);
    std::array<int, 2> ends{};
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
    const Fd theirs(ends[1]);
    control_.emplace(Fd(ends[0]), [this] { exchange(); });
    protocol::NewProcess new_process;
    static_cast<protocol::Actor&>(new_process) = request;
    new_process.argv = {"python3", kScript};
    new_process.env = request.env;
    process_.reset(new Process(process_table_, new_process, *this, {.input = theirs.get()}));
    control_->want(true, false);
    fresh_ = true;
    timer_.after(kLongestStart, [this] { process_->signal(SIGKILL); });
  }

  void forget_process() {
    timer_.cancel();
    control_.reset();
    process_.reset();
    unsent_.clear();
    frames_.emplace(kLargestAnswer);
    answer_.reset();
    standby_.reset();
    ready_ = busy_ = exited_ = false;
  }

  void interrupt(int left) {
    process_->signal(left > 0 ? SIGINT : SIGKILL);
    // It is not to blame while it waits for its reader.
    if (left > 0) timer_.after(Millis(1000), [this, left] { interrupt(wants_output() ? left - 1 : left); });
  }

  void send() {
    if (!control_) return;
    const ssize_t sent = ::send(control_->fd(), unsent_.view().data(), unsent_.size(), MSG_NOSIGNAL);
    if (sent > 0) unsent_.consume(sent);
    control_->want(true, !unsent_.empty());
  }

  void exchange() {
    if (!unsent_.empty()) send();
    static std::string buffer(protocol::guest::kMaxChunk, '\0');
    const ssize_t got = read(control_->fd(), buffer.data(), buffer.size());
    if (got < 0 && errno == EAGAIN) return;
    try {
      if (got <= 0) throw Failure(Code::internal, "it has closed its socket");
      frames_->feed({buffer.data(), static_cast<size_t>(got)});
      while (auto frame = frames_->next()) take(std::move(frame->value()));
    } catch (const Failure&) {
      control_.reset();
      // One that is ending by itself has closed its socket a moment before, and its own status says more.
      timer_.after(Millis(1000), [this] { process_->signal(SIGKILL); });
    }
  }

  void take(protocol::Map frame) {
    if (ready_ && (!busy_ || answer_)) throw Failure(Code::internal, "it answers what was not asked");
    timer_.cancel();
    if (!std::exchange(ready_, true)) return advance_later();
    answer_ = protocol::from_map<protocol::CodeOutcome>(std::move(frame));
    owed_ = process_->hurry_output();
    finish_if_drained();
  }

  void finish_if_drained() {
    if (!answer_ || owed_[0] + owed_[1] > 0) return;
    finish(*std::exchange(answer_, {}));
    busy_ = false;
    advance_later();
  }

  void finish(protocol::CodeOutcome outcome) {
    // It may have ended by itself just before the interrupt.
    outcome.timed_out = timed_out_;
    outcome.fresh = std::exchange(fresh_, standby_.has_value());
    CodeCall* call = std::exchange(current_, nullptr);
    if (call == nullptr) return;
    if (call->cancelled) return call->fail({Code::cancelled, "the request was cancelled"});
    call->finish(protocol::to_map(std::move(outcome)));
  }

  // The next call may replace the process, which must not be on the stack then.
  void advance_later() {
    defer([this] {
      if (exited_) forget_process();
      advance();
    });
  }

  bool wants_output() const override {
    return current_ == nullptr || current_->ended() || current_->cancelled || current_->can_emit();
  }

  void on_output(std::string_view stream, std::string_view data) override {
    if (current_ != nullptr && current_->can_emit()) current_->emit(stream, data);
    size_t& owed = owed_.at(stream == "stderr" ? 1 : 0);
    owed -= std::min(owed, data.size());
    finish_if_drained();
  }

  void on_input_taken(size_t /*bytes*/) override {}

  void on_exit(const protocol::ExitStatus& status) override {
    exited_ = true;
    timer_.cancel();
    control_.reset();
    const std::string how = status.oom_killed ? "ran out of memory" : cat("ended with the code ", status.exit_code);
    if (busy_) {
      protocol::CodeOutcome outcome = std::move(answer_).value_or(protocol::CodeOutcome{
          .exception =
              protocol::Raised{"InterpreterEnded", cat("Python ", timed_out_ ? "took no interrupt and was killed" : how,
                                                       "; the next code runs in a new interpreter")}});
      outcome.state_lost = true;
      finish(std::move(outcome));
    } else if (!ready_ && current_ != nullptr) {
      std::exchange(current_, nullptr)
          ->fail({Code::unsupported,
                  cat("python3 ", how, " as it started; run_code needs Python 3.8 or later on the PATH")});
    }
    advance_later();
  }

  ProcessTable& process_table_;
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
  /// It waits here until the output that came before it has been passed on.
  std::optional<protocol::CodeOutcome> answer_;
  std::array<size_t, 2> owed_{};
  bool ready_ = false;
  bool busy_ = false;
  bool exited_ = false;
  bool fresh_ = false;
  bool timed_out_ = false;
};

CodeCall::~CodeCall() { interpreter_.remove(*this); }
void CodeCall::on_start() { interpreter_.add(*this); }
void CodeCall::on_room() { interpreter_.resume(); }

void CodeCall::on_cancel() {
  cancelled = true;
  if (!interpreter_.stop(*this)) Call::on_cancel();
}

}  // namespace

void add_interpreter_op(Calls& calls, ProcessTable& process_table) {
  static std::map<uid_t, Interpreter> interpreters;
  static const std::function<Interpreter&(const User&)> find = [&process_table](const User& user) -> Interpreter& {
    if (interpreters.size() == kMostInterpreters && !interpreters.contains(user.uid)) {
      throw Failure(Code::overloaded,
                    cat("the sandbox has interpreters for ", kMostInterpreters, " users; use one of those"));
    }
    for (auto& [uid, other] : interpreters) {
      if (uid != user.uid) other.on_files_may_change();
    }
    return interpreters.try_emplace(user.uid, process_table).first->second;
  };
  static constexpr bool kRehearsal = true;
  static constexpr bool kInEarnest = false;
  calls.open<protocol::RunCode, CodeCall>("run_code", find, kInEarnest);
  calls.open<protocol::RunCode, CodeCall>("rehearse_code", find, kRehearsal);
  calls.on_op = [](std::string_view op) {
    static constexpr std::array kChangeNoFile{
        "run_code", "rehearse_code", "init",           "set_clock", "ping",      "rest",
        "sync",     "rolled_back",   "hold_processes", "network",   "credit",    "data",
        "eof",      "cancel",        "stat",           "list_dir",  "read_file", "take_processes_back"};
    for (auto& [uid, interpreter] : interpreters) {
      if (std::ranges::count(kChangeNoFile, op) == 0) interpreter.on_files_may_change();
      if (op == "sync") interpreter.end_stale_standby();  // or a checkpoint would stop it and save it
    }
  };
  calls.on_new_identity = [] {
    for (auto& [uid, interpreter] : interpreters) interpreter.on_new_identity();
  };
}

}  // namespace sandpool::guest
