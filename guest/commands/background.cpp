// Background processes: `spawn`, `terminal`, `processes`, `attach`, `wait`, `logs`, `input`, `resize` and `signal`.
#include <algorithm>
#include <csignal>

#include "core/text.h"
#include "guest/commands/job.h"
#include "guest/ops.h"

namespace sandpool::guest {
namespace {

class Jobs {
 public:
  static constexpr size_t kMaxJobs = 64;

  explicit Jobs(ProcessTable& process_table) : process_table_(process_table) {}

  protocol::ProcessInfo spawn(const protocol::Spawn& order, const CustomStreams& custom = {}) {
    const auto oldest_ended =
        std::ranges::find_if(jobs_, [](const auto& job) { return job.second->status().has_value(); });
    const bool full = jobs_.size() >= kMaxJobs;
    if (full && oldest_ended == jobs_.end()) {
      throw Failure(Code::overloaded,
                    cat("the sandbox already runs ", kMaxJobs, " background processes; end one first"));
    }
    const std::string id = cat("p-", ++started_);
    auto job = std::make_shared<Job>(id, process_table_, order, custom);
    if (full) jobs_.erase(oldest_ended);
    return jobs_.emplace_back(id, std::move(job)).second->info();
  }

  /// The process_table's own limit bounds these.
  void adopt(Orphan orphan) {
    const auto ended = std::ranges::find_if(jobs_, [](const auto& job) { return job.second->status().has_value(); });
    if (jobs_.size() >= kMaxJobs && ended != jobs_.end()) jobs_.erase(ended);
    const std::string id = cat("p-", ++started_);
    jobs_.emplace_back(id, std::make_shared<Job>(id, std::move(orphan)));
  }

  protocol::ProcessList list() const {
    protocol::ProcessList list;
    for (const auto& job : jobs_) list.processes.push_back(job.second->listing());
    return list;
  }

  std::shared_ptr<Job> find(const std::string& id) const {
    for (const auto& job : jobs_) {
      if (job.first == id) return job.second;
    }
    throw Failure(Code::not_found,
                  cat("the sandbox has no background process ", quote(id), "; `processes` lists them"));
  }

 private:
  ProcessTable& process_table_;
  std::vector<std::pair<std::string, std::shared_ptr<Job>>> jobs_;
  uint64_t started_ = 0;
};

class JobCall : public Call, public Job::Listener {
 public:
  JobCall(Id id, std::shared_ptr<Job> job) : Call(id), job_(std::move(job)) { job_->add(*this); }
  ~JobCall() override { job_->remove(*this); }

 protected:
  Job& job() const { return *job_; }

 private:
  std::shared_ptr<Job> job_;
};

/// Sends a job's output from a position on, and then its exit status.
class OutputCall : public JobCall {
 public:
  using JobCall::JobCall;

 protected:
  void start_at(uint64_t position, bool truncated) {
    position_ = position;
    truncated_ = truncated;
    on_room();
  }

  bool started() const { return position_.has_value(); }

  void on_change() override {
    if (!position_ || ended()) return;
    while (*position_ < job().output().end() && can_emit()) {
      const OutputTail::Piece piece = job().output().piece_at(*position_);
      *position_ += piece.data.size();
      emit(piece.stream, piece.data);
    }
    if (*position_ < job().output().end() || !job().status()) return;
    protocol::ExitStatus status = *job().status();
    status.truncated = truncated_;
    finish(protocol::to_map(status));
  }

 private:
  uint64_t needs_from() const override { return ended() ? UINT64_MAX : position_.value_or(UINT64_MAX); }

  void on_room() override {
    on_change();
    job().process().resume();
  }

  std::optional<uint64_t> position_;
  bool truncated_ = false;
};

class AttachCall : public OutputCall {
 public:
  AttachCall(Id id, const protocol::Attach& attach, Jobs& jobs)
      : OutputCall(id, jobs.find(attach.process)), replay_(attach.replay) {}

 private:
  void on_start() override {
    start_at(replay_ ? job().output().first() : job().output().end(), replay_ && job().output().first() > 0);
    job().meet_reader();
  }

  bool replay_;
};

/// The terminal is closed when its client leaves, but not when the machine is copied or rolled back.
class HoldCall final : public AttachCall {
 public:
  using AttachCall::AttachCall;

 private:
  void on_cancel() override {
    Call::on_cancel();
    job().process().hang_up();
  }
};

/// Unlike an attached reader, a waiter never holds the process up: it gets what is retained at the end.
class WaitCall final : public OutputCall {
 public:
  WaitCall(Id id, const protocol::Wait& wait, Jobs& jobs) : OutputCall(id, jobs.find(wait.process)) {
    if (!wait.timeout) return;
    timer_.after(*wait.timeout, [this, wait] {
      fail({Code::timeout, cat(wait.process, " is still running after ", format_duration(*wait.timeout),
                               "; wait again, or signal it")});
    });
  }

 private:
  void on_start() override {
    job().meet_reader();
    on_change();
  }

  void on_change() override {
    if (started()) return OutputCall::on_change();
    if (!job().status()) return;
    timer_.cancel();
    start_at(job().output().first(), job().output().first() > 0);
  }

  Timer timer_;
};

/// Sends a copy of what is retained now, and holds nothing up.
class LogsCall final : public Call {
 public:
  LogsCall(Id id, const protocol::OfProcess& which, Jobs& jobs)
      : Call(id), output_(jobs.find(which.process)->output()), position_(output_.first()) {}

 private:
  void on_start() override { on_room(); }

  void on_room() override {
    while (position_ < output_.end() && can_emit()) {
      const OutputTail::Piece piece = output_.piece_at(position_);
      position_ += piece.data.size();
      emit(piece.stream, piece.data);
    }
    if (position_ == output_.end()) finish(protocol::to_map(protocol::Retained{output_.first() > 0}));
  }

  OutputTail output_;
  uint64_t position_;
};

/// Gets no credit until its turn, so waiting input stays on the host. It ends once all its bytes are in the pipe.
class InputCall final : public JobCall {
 public:
  InputCall(Id id, const protocol::Input& input, Jobs& jobs)
      : JobCall(id, jobs.find(input.process)), close_(input.eof) {}

 private:
  void on_start() override { job().queue_feeder(*this); }

  void on_turn() override {
    has_turn_ = true;
    if (!complete_) grant_input(protocol::guest::kInputWindow);
    on_change();
  }

  void on_input(std::string_view data) override {
    if (!job().process().accepts_input()) return refuse();
    size_ += data.size();
    job().process().write(data);
  }

  void on_input_end() override {
    complete_ = true;
    on_change();
  }

  void on_input_taken(size_t /*bytes*/) override {
    // Bytes of a cancelled feeder may come first, so progress is read from what the process still holds.
    const size_t taken = size_ - std::min(size_, job().process().pending_input());
    if (taken > taken_ && !complete_) grant_input(taken - taken_);
    taken_ = taken;
    on_change();
  }

  void on_change() override {
    if (!has_turn_ || ended()) return;
    if (size_ > 0 && (job().process().input_broken() || (job().status() && taken_ < size_))) return refuse();
    if (!complete_ || taken_ < size_) return;
    finish(protocol::to_map(protocol::Transferred{size_}));
    if (close_) job().process().end_input();
  }

  void refuse() {
    fail({Code::conflict, "the process has ended or its stdin is closed, so it takes no more input", "EPIPE"});
  }

  bool close_;
  bool has_turn_ = false;
  bool complete_ = false;
  size_t size_ = 0;
  size_t taken_ = 0;
};

protocol::NewProcess on_a_terminal(protocol::Command command) {
  const std::string shell = shell_of(find_user(command.user));
  command.env.try_emplace("TERM", "xterm-256color");
  command.env.try_emplace("LANG", "C.UTF-8");
  command.env.try_emplace("SHELL", shell);
  if (command.argv.empty()) command.argv = {shell, "-l"};
  return {std::move(command)};
}

}  // namespace

void add_background_ops(Calls& calls, ProcessTable& process_table) {
  // A fork server gets the first before its `init`, and the second before its last `hold_processes`.
  calls.answer<protocol::Empty>("set_processes_aside", [&process_table](protocol::Empty none) {
    process_table.set_aside(true);
    return none;
  });
  calls.answer<protocol::Empty>("take_processes_back", [&process_table](protocol::Empty none) {
    freeze_commands(true);
    process_table.set_aside(false);
    return none;
  });
  static Jobs jobs(process_table);
  process_table.adopt = [](Orphan orphan) { jobs.adopt(std::move(orphan)); };
  calls.answer<protocol::Spawn>("spawn", [](const protocol::Spawn& order) { return jobs.spawn(order); });
  calls.answer<protocol::Empty>("processes", [](protocol::Empty /*none*/) { return jobs.list(); });
  calls.open<protocol::Attach, AttachCall>("attach", jobs);
  calls.open<protocol::Attach, HoldCall>("hold", jobs);
  calls.answer<protocol::OpenTerminal>("terminal", [](const protocol::OpenTerminal& request) {
    return jobs.spawn({on_a_terminal(request), request.lossless}, {.terminal = request});
  });
  calls.answer<protocol::Resize>("resize", [](const protocol::Resize& request) {
    jobs.find(request.process)->process().resize(request);
    return protocol::Empty{};
  });
  calls.open<protocol::Wait, WaitCall>("wait", jobs);
  calls.open<protocol::OfProcess, LogsCall>("logs", jobs);
  calls.open<protocol::Input, InputCall>("input", jobs);
  calls.answer<protocol::Signal>("signal", [](const protocol::Signal& request) {
    if (request.signal < 1 || request.signal >= NSIG) {
      throw Failure(Code::bad_request,
                    cat("there is no signal ", request.signal, "; give a number from 1 to ", NSIG - 1));
    }
    jobs.find(request.process)->process().signal(static_cast<int>(request.signal));
    return protocol::Empty{};
  });
}

}  // namespace sandpool::guest
