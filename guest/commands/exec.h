// A command that lives as long as its call, or in a restored machine goes on in the background.
#pragma once

#include <csignal>

#include "guest/channel/calls.h"
#include "guest/commands/process.h"

namespace sandpool::guest {

class ExecCall : public Call, Process::Observer {
 public:
  ExecCall(Id id, const protocol::Launch& launch, ProcessTable& process_table)
      : Call(id), process_table_(process_table), process_(new Process(process_table, launch, *this)) {}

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
    if (!cancelled_) process_table_.adopt(std::move(process_));
  }

  bool wants_output() const override { return cancelled_ || can_emit(); }

  bool takes_bulk() const override { return has_lane(); }
  std::span<char> room_for(size_t waiting, std::span<char> usual) override {
    return cancelled_ || ended() ? usual : room(waiting);
  }
  void on_input_room() override { resume_bulk_input(); }

  void on_output(std::string_view stream, std::string_view data) override {
    if (can_emit()) emit(stream, data);
  }

  void on_input_taken(size_t bytes) override {
    taken_ += bytes;
    if (taken_ >= protocol::guest::kInputWindow / 2) grant_input(std::exchange(taken_, 0));
  }

  void on_exit(const protocol::ExitStatus& status) override {
    if (cancelled_) return Call::on_cancel();
    finish(protocol::to_map(status));
  }

  bool cancelled() const { return cancelled_; }

 private:
  ProcessTable& process_table_;
  bool cancelled_ = false;
  size_t taken_ = 0;
  std::unique_ptr<Process> process_;
};

}  // namespace sandpool::guest
