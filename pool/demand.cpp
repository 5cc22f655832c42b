#include "pool/demand.h"

namespace sandpool::pool {

void Demand::set_bounds(uint32_t most, Millis memory) {
  if (most < most_ || memory < memory_) peaks_.clear();
  most_ = most;
  memory_ = memory;
}

void Demand::on_caller(TimePoint now) {
  callers_.push_back(now);
  const TimePoint since = now - refill_.value_or(kAssumedRefill);
  while (!callers_.empty() && (callers_.size() > most_ || callers_.front() < since)) callers_.pop_front();
  const auto count = static_cast<uint32_t>(callers_.size());
  while (!peaks_.empty() && peaks_.back().callers <= count) peaks_.pop_back();
  peaks_.push_back({now + memory_, count});
}

void Demand::on_refill(Millis taken) { refill_ = (3 * refill_.value_or(taken) + taken) / 4; }

uint32_t Demand::need(TimePoint now) {
  while (!peaks_.empty() && peaks_.front().until <= now) peaks_.pop_front();
  return peaks_.empty() ? 0 : peaks_.front().callers;
}

std::optional<TimePoint> Demand::next_fall() const {
  return peaks_.empty() ? std::nullopt : std::optional(peaks_.front().until);
}

}  // namespace sandpool::pool
