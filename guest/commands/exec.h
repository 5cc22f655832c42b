// A command that lives as long as its call. In a restored machine, or if the daemon ends, it becomes a background
// process. So it keeps the latest of its output until the daemon is known to have its result.
#pragma once

#include <algorithm>
#include <csignal>

#include "guest/channel/calls.h"
#include "guest/commands/process.h"

namespace sandpool::guest {

class ExecCall : public Call, Process::Observer {
 public:
  /// When all commands' output takes this much, each further one keeps only a little.
  static constexpr size_t kMostKept = 4 * kMiB;
  static constexpr size_t kLeastKept = 16 * kKiB;

  ExecCall(Id id, const protocol::NewProcess& new_process, ProcessTable& process_table,
           std::unique_ptr<Runner> runner = nullptr)
      : Call(id),
        process_table_(process_table),
        process_(new Process(process_table, new_process, *this, {}, std::move(runner))) {
    process_->meter().sample_now_and_then();
  }
  ~ExecCall() override { all_kept_ -= kept_; }

 protected:
  void on_input(std::string_view data) override { process_->write(data); }
  size_t on_bulk_input(std::string_view data) override { return process_->offer(data); }
  void on_input_end() override { process_->end_input(); }
  void on_room() override { process_->resume(); }

  void on_cancel() override {
    cancelled_ = true;
    process_->signal(SIGKILL);
    process_->resume();
  }

  void on_orphaned() override {
    if (!cancelled_) process_table_.adopt({std::move(process_), std::move(output_), status_});
  }

  bool wants_output() const override { return cancelled_ || can_emit(); }

  bool takes_bulk() const override { return has_lane(); }
  std::span<char> room_for(size_t waiting, std::span<char> usual) override {
    return cancelled_ || ended() ? usual : room(waiting);
  }
  void on_input_room() override { resume_bulk_input(); }

  void on_output(std::string_view stream, std::string_view data) override {
    output_.add(stream, data,
                std::clamp(kMostKept - std::min(kMostKept, all_kept_ - kept_), kLeastKept, OutputTail::kRetained));
    all_kept_ += output_.cost() - std::exchange(kept_, output_.cost());
    if (can_emit()) emit(stream, data);
  }

  void on_input_taken(size_t bytes) override {
    taken_ += bytes;
    if (taken_ >= protocol::guest::kInputWindow / 2) grant_input(std::exchange(taken_, 0));
  }

  void on_exit(const protocol::ExitStatus& status) override {
    if (cancelled_) return Call::on_cancel();
    status_ = status;
    finish(result_for(status));
  }

  virtual protocol::Map result_for(const protocol::ExitStatus& status) { return protocol::to_map(status); }

  bool matters_until_delivered() const override { return status_.has_value(); }

  bool cancelled() const { return cancelled_; }

 private:
  ProcessTable& process_table_;
  bool cancelled_ = false;
  size_t taken_ = 0;
  OutputTail output_;
  size_t kept_ = 0;
  static inline size_t all_kept_ = 0;
  std::optional<protocol::ExitStatus> status_;
  std::unique_ptr<Process> process_;
};

}  // namespace sandpool::guest
