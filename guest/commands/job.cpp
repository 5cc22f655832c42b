#include "guest/commands/job.h"

#include <algorithm>

namespace sandpool::guest {
namespace {

/// So that the list of all jobs fits in a frame.
protocol::StringMap shown_variables(const protocol::StringMap& env) {
  protocol::StringMap shown;
  size_t room = 16 * kKiB;
  for (const auto& [name, value] : env) {
    const size_t size = name.size() + value.size() + 64;
    if (size > room) continue;
    room -= size;
    shown.emplace(name, value);
  }
  return shown;
}

}  // namespace

Job::Job(std::string id, ProcessTable& process_table, const protocol::Spawn& spawn, const CustomStreams& custom)
    : id_(std::move(id)),
      awaits_reader_(spawn.lossless.value_or(false)),
      env_(shown_variables(spawn.env)),
      cwd_(spawn.cwd),
      process_(new Process(process_table, spawn, *this, custom)) {}

Job::Job(std::string id, Orphan orphan)
    : id_(std::move(id)),
      output_(std::move(orphan.output)),
      status_(orphan.status),
      process_(std::move(orphan.process)) {
  process_->set_observer(*this);
  process_->resume();
}

protocol::ProcessInfo Job::info() const {
  return {id_,
          static_cast<uint64_t>(process_->shown_pid()),
          process_->shown_argv(),
          !status_,
          status_ ? std::optional(status_->exit_code) : std::nullopt,
          process_->on_terminal()};
}

void Job::meet_reader() {
  if (std::exchange(awaits_reader_, false)) process_->resume();
}

void Job::queue_feeder(Listener& feeder) {
  feeders_.push_back(&feeder);
  if (feeders_.size() == 1) feeder.on_turn();
}

void Job::remove(Listener& listener) {
  std::erase(listeners_, &listener);
  const bool had_turn = !feeders_.empty() && feeders_.front() == &listener;
  std::erase(feeders_, &listener);
  if (had_turn && !feeders_.empty()) feeders_.front()->on_turn();
  process_->resume();
}

uint64_t Job::needed_from() const {
  uint64_t position = awaits_reader_ ? 0 : output_.end();
  for (const Listener* listener : listeners_) position = std::min(position, listener->needs_from());
  return position;
}

bool Job::wants_output() const { return needed_from() == output_.end() || output_.cost() < OutputTail::kRetained; }

void Job::on_output(std::string_view stream, std::string_view data) {
  output_.add(stream, data, OutputTail::kRetained, needed_from());
  for (Listener* listener : listeners_) listener->on_change();
}

void Job::on_input_taken(size_t bytes) {
  if (!feeders_.empty()) feeders_.front()->on_input_taken(bytes);
}

void Job::on_exit(const protocol::ExitStatus& status) {
  status_ = status;
  for (Listener* listener : listeners_) listener->on_change();
}

}  // namespace sandpool::guest
