#include "guest/commands/job.h"

#include <algorithm>

namespace sandpool::guest {
namespace {

constexpr size_t kChunkOverhead = 64;
constexpr size_t kMergedChunk = 16 * kKiB;

}  // namespace

Job::Job(std::string id, ProcessTable& process_table, const protocol::Spawn& spawn, const CustomStreams& custom)
    : id_(std::move(id)),
      awaits_reader_(spawn.lossless.value_or(false)),
      process_(new Process(process_table, spawn, *this, custom)) {}

Job::Job(std::string id, std::unique_ptr<Process> process) : id_(std::move(id)), process_(std::move(process)) {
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

Job::Piece Job::piece_at(uint64_t position) const {
  const Chunk& chunk = *std::prev(std::ranges::upper_bound(chunks_, position, {}, &Chunk::start));
  return {chunk.stream, std::string_view(chunk.data).substr(position - chunk.start)};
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
  uint64_t position = awaits_reader_ ? 0 : end_;
  for (const Listener* listener : listeners_) position = std::min(position, listener->needs_from());
  return position;
}

size_t Job::cost() const { return end_ - first() + chunks_.size() * kChunkOverhead; }

bool Job::wants_output() const { return needed_from() == end_ || cost() < kRetained; }

void Job::on_output(std::string_view stream, std::string_view data) {
  const uint64_t needed = needed_from();
  if (chunks_.empty() || chunks_.back().stream != stream || chunks_.back().data.size() + data.size() > kMergedChunk) {
    chunks_.push_back({stream, end_, {}});
  }
  chunks_.back().data += data;
  end_ += data.size();
  while (cost() > kRetained && chunks_.front().start + chunks_.front().data.size() <= needed) chunks_.pop_front();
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
