// A background process, with the latest of its output and the calls that follow or feed it.
#pragma once

#include <deque>
#include <memory>

#include "guest/commands/process.h"

namespace sandpool::guest {

class Job final : Process::Observer {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    /// There is more output, or the process has ended.
    virtual void on_change() = 0;
    /// The position before which this listener needs no output. The process blocks rather than overrun it.
    virtual uint64_t needs_from() const { return UINT64_MAX; }
    /// The feeder at the front of the queue hears these.
    virtual void on_turn() {}
    virtual void on_input_taken(size_t /*bytes*/) {}
  };

  Job(std::string id, ProcessTable& process_table, const protocol::Spawn& spawn, const CustomStreams& custom);
  Job(std::string id, Orphan orphan);

  protocol::ProcessInfo info() const;
  protocol::ListedProcess listing() const { return {info(), env_, cwd_}; }
  Process& process() { return *process_; }
  const std::optional<protocol::ExitStatus>& status() const { return status_; }

  const OutputTail& output() const { return output_; }

  void add(Listener& listener) { listeners_.push_back(&listener); }
  /// From now on a lossless job drops old output as any other does.
  void meet_reader();
  /// Feeders take turns, so that each one's bytes stay together and in order.
  void queue_feeder(Listener& feeder);
  void remove(Listener& listener);

 private:
  bool wants_output() const override;
  void on_output(std::string_view stream, std::string_view data) override;
  void on_input_taken(size_t bytes) override;
  void on_exit(const protocol::ExitStatus& status) override;
  uint64_t needed_from() const;

  std::string id_;
  bool awaits_reader_ = false;
  protocol::StringMap env_;
  std::optional<std::string> cwd_;

  OutputTail output_;
  std::optional<protocol::ExitStatus> status_;
  std::vector<Listener*> listeners_;
  std::deque<Listener*> feeders_;
  std::unique_ptr<Process> process_;
};

}  // namespace sandpool::guest
