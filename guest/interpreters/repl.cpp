#include "guest/interpreters/repl.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/paths.h"
#include "core/text.h"
#include "guest/copies/hold.h"
#include "guest/network/name_server.h"
#include "guest/scripts.h"

namespace sandpool::guest {
namespace {

constexpr Millis kLongestStart{60'000};
/// Code may swallow an interrupt, or be deep in a library. It gets this many, a second apart, and is then killed.
constexpr int kInterrupts = 5;
/// How long a standby that is out of date stays, so that ending it does not slow the command that outdated it.
constexpr Millis kStaleStandby{1000};
/// Leaves room for the envelope of the agent's own frame.
constexpr size_t kLargestAnswer = protocol::guest::kMaxFrame - 64 * kKiB;

using Script = std::pair<const char*, const char*>;
constexpr std::array kPythonScripts{Script{"python.py", kPythonScript}, Script{"magics.py", kMagicsScript},
                                    Script{"charts.py", kChartsScript}};
constexpr std::array kJavascriptScripts{Script{"javascript.cjs", kJavascriptScript}};

}  // namespace

const Language kPython{"Python", "python3", "3.8", kPythonScripts, 63};
const Language kJavascript{"Node.js", "node", "18", kJavascriptScripts, 0};

class Repl::CodeCall final : public Call {
 public:
  CodeCall(Id id, protocol::RunCode request, Repl& repl, bool rehearsal)
      : Call(id),
        request(std::move(request)),
        user(find_user(this->request.user)),
        rehearsal(rehearsal),
        repl_(repl.shared_from_this(), &repl) {}
  ~CodeCall() override { repl_->remove(*this); }

  protocol::RunCode request;
  User user;
  bool rehearsal;
  bool cancelled = false;

 private:
  void on_start() override { repl_->add(*this); }
  void on_room() override { repl_->resume(); }

  void on_cancel() override {
    cancelled = true;
    if (!repl_->stop(*this)) Call::on_cancel();
  }

  std::shared_ptr<Repl> repl_;
};

bool Repl::Standby::suits(const CodeCall& call) const {
  return !stale && env == call.request.env && cwd == call.request.cwd && user.gid == call.user.gid &&
         user.groups == call.user.groups;
}

std::unique_ptr<Call> Repl::run_code(Call::Id id, Request request) {
  has_run_ = true;
  for (auto& [name, value] : request.own_env) request.env[name] = std::move(value);
  if (request.own_cwd) request.cwd = resolve_path(request.cwd.value_or(""), *request.own_cwd);
  return std::make_unique<CodeCall>(id, std::move(request), *this, false);
}

std::unique_ptr<Call> Repl::rehearse(Call::Id id, const Request& request) {
  has_rehearsed_ = true;
  return std::make_unique<CodeCall>(id, request, *this, true);
}

void Repl::restart() {
  restarted_ = busy_;
  if (busy_) return process_->signal(SIGKILL);
  forget_process();
  advance_later();
}

void Repl::close() {
  if (!busy_ && current_ != nullptr) waiting_.push_front(std::exchange(current_, nullptr));
  for (CodeCall* call : std::exchange(waiting_, {}))
    call->fail({Code::not_found, "the interpreter was removed before the code began", "", false});
  restart();
}

// Code and threads that are running have no next request to learn this from.
void Repl::on_new_identity() {
  ++copies_;
  if (ready_ && !exited_ && !standby_) kill(process_->pid(), language_.reseed_signal);
}

void Repl::on_files_may_change() {
  if (!standby_ || std::exchange(standby_->stale, true)) return;
  standby_timer_.after(kStaleStandby, [this] { end_stale_standby(); });
}

void Repl::end_stale_standby() {
  if (standby_ && standby_->stale && current_ == nullptr) forget_process();
}

void Repl::add(CodeCall& call) {
  if (call.rehearsal && process_ && !standby_) return call.finish(protocol::to_map(protocol::CodeOutcome{}));
  waiting_.push_back(&call);
  advance();
}

void Repl::remove(CodeCall& call) {
  std::erase(waiting_, &call);
  if (current_ != &call) return;
  current_ = nullptr;
  resume();
  advance_later();
}

void Repl::resume() {
  go_on_if_drained();
  if (process_) process_->resume();
}

bool Repl::stop(CodeCall& call) {
  if (current_ != &call || !busy_) return false;
  if (!answer_) interrupt(kInterrupts);
  resume();
  return true;
}

void Repl::advance() {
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

// The next call may replace the process, which must not be on the stack then.
void Repl::advance_later() {
  defer([this, self = weak_from_this().lock()] {
    if (exited_) forget_process();
    advance();
  });
}

void Repl::begin(CodeCall& call) {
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
  for (const std::string& field : {cat(call.rehearsal ? 0 : 1), cat(copies_), cwd}) body.append(1, '\0').append(field);
  for (const auto& [name, value] : environment_for(call.request.env, call.user))
    body.append(1, '\0').append(cat(name, "=", value));
  const uint32_t size = htobe32(body.size());
  unsent_.append({reinterpret_cast<const char*>(&size), sizeof size});
  unsent_.append(body);
  busy_ = true;
  timed_out_ = restarted_ = false;
  began_ = Timeout::now();
  refused_before_ = refused_count();
  if (call.request.timeout) {
    timer_.after(*call.request.timeout, [this] {
      timed_out_ = true;
      interrupt(kInterrupts);
    });
  }
  send();
}

void Repl::start(const protocol::RunCode& request) {
  forget_process();
  make_folders(cat(kScriptFolder), 0755);
  for (const auto& [name, text] : language_.scripts) {
    if (const std::string path = cat(kScriptFolder, "/", name); access(path.c_str(), F_OK) != 0) write_text(path, text);
  }
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
  const Fd theirs(ends[1]);
  control_.emplace(Fd(ends[0]), [this] { exchange(); });
  protocol::NewProcess new_process;
  static_cast<protocol::Actor&>(new_process) = request;
  new_process.argv = {language_.program, cat(kScriptFolder, "/", language_.scripts[0].first)};
  new_process.env = request.env;
  process_.reset(new Process(process_table_, new_process, *this, {.fourth = theirs.get()}));
  control_->want(true, false);
  fresh_ = true;
  timer_.after(kLongestStart, [this] { process_->signal(SIGKILL); });
}

void Repl::forget_process() {
  timer_.cancel();
  control_.reset();
  process_.reset();
  unsent_.clear();
  frames_.emplace(kLargestAnswer);
  part_.reset();
  answer_.reset();
  standby_.reset();
  ready_ = busy_ = exited_ = false;
}

void Repl::interrupt(int left) {
  process_->signal(left > 0 ? SIGINT : SIGKILL);
  // It is not to blame while it waits for its reader.
  if (left > 0) timer_.after(Millis(1000), [this, left] { interrupt(wants_output() ? left - 1 : left); });
}

void Repl::send() {
  if (!control_) return;
  const ssize_t sent = ::send(control_->fd(), unsent_.view().data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent > 0) unsent_.consume(sent);
  control_->want(true, !unsent_.empty());
}

void Repl::exchange() {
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

void Repl::take(protocol::Map frame) {
  if (ready_ && (!busy_ || answer_ || part_)) throw Failure(Code::internal, "it answers what was not asked");
  if (!std::exchange(ready_, true)) {
    timer_.cancel();
    return advance_later();
  }
  if (const protocol::Value part = protocol::take(frame, "part"); !part.is_nil()) {
    part_ = part.text().substr(0, protocol::guest::kMaxChunk);
  } else {
    timer_.cancel();
    answer_ = protocol::from_map<protocol::CodeOutcome>(std::move(frame));
  }
  owed_ = process_->hurry_output();
  go_on_if_drained();
}

void Repl::go_on_if_drained() {
  if (owed_[0] + owed_[1] > 0) return;
  if (part_ && wants_output()) {
    if (current_ != nullptr && current_->can_emit()) current_->emit(protocol::guest::kOutcomeEvent, *part_);
    part_.reset();
    unsent_.append("\n");
    send();
  }
  if (!answer_) return;
  finish(*std::exchange(answer_, {}));
  busy_ = false;
  advance_later();
}

void Repl::finish(protocol::CodeOutcome outcome) {
  // It may have ended by itself just before the interrupt.
  outcome.timed_out = timed_out_;
  outcome.fresh = std::exchange(fresh_, standby_.has_value());
  outcome.execution_count = executions_ = outcome.fresh ? 1 : executions_ + 1;
  outcome.usage.duration = std::chrono::round<Millis>(Timeout::now() - began_);
  outcome.usage.network_refused = refused_since(refused_before_);
  CodeCall* call = std::exchange(current_, nullptr);
  if (call == nullptr) return;
  if (call->cancelled) return call->fail({Code::cancelled, "the request was cancelled"});
  call->finish(protocol::to_map(std::move(outcome)));
}

bool Repl::wants_output() const {
  return current_ == nullptr || current_->ended() || current_->cancelled || current_->can_emit();
}

void Repl::on_output(std::string_view stream, std::string_view data) {
  if (current_ != nullptr && current_->can_emit()) current_->emit(stream, data);
  size_t& owed = owed_.at(stream == "stderr" ? 1 : 0);
  owed -= std::min(owed, data.size());
  go_on_if_drained();
}

void Repl::on_exit(const protocol::ExitStatus& status) {
  exited_ = true;
  timer_.cancel();
  control_.reset();
  const std::string how = restarted_          ? "was restarted or removed"
                          : status.oom_killed ? "ran out of memory"
                                              : cat("ended with the code ", status.exit_code);
  if (busy_) {
    const std::string message = cat(language_.title, " ", timed_out_ ? "took no interrupt and was killed" : how,
                                    "; the next code runs in a new interpreter");
    protocol::CodeOutcome outcome =
        std::exchange(answer_, {})
            .value_or(protocol::CodeOutcome{.exception = protocol::Raised{"InterpreterEnded", message}});
    outcome.state_lost = true;
    finish(std::move(outcome));
  } else if (!ready_ && current_ != nullptr) {
    std::exchange(current_, nullptr)
        ->fail({Code::unsupported, cat(language_.program, " ", how, " as it started; run_code needs ", language_.title,
                                       " ", language_.least_version, " or later on the PATH")});
  }
  advance_later();
}

}  // namespace sandpool::guest
