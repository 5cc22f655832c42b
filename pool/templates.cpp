// The part of the pool that follows the registry of templates, and reports on each.
#include <algorithm>

#include "core/logs/log.h"
#include "pool/pool.h"

namespace sandpool::pool {

size_t Pool::index_of(const templates::Template& one) const {
  const auto found = std::ranges::find(pools_, &one, [](const TemplatePool& pool) { return pool.of.get(); });
  if (found == pools_.end()) throw Failure(Code::not_found, cat("template ", one.name(), " was deleted"));
  return found - pools_.begin();
}

Sizes Pool::sizes_of(const templates::Definition& definition) const {
  const TemplateConfig& settings = *definition.settings;
  return {settings.warm, settings.warm_max,           settings.spare,
          settings.max,  config_.limits.shrink_after, definition.kind != "configured"};
}

void Pool::on_added(std::shared_ptr<templates::Template> added) {
  const size_t pool = state_.add_pool(added->name(), sizes_of(*added));
  pools_.resize(std::max(pools_.size(), pool + 1));
  pools_[pool] = {std::move(added)};
}

void Pool::on_resized(const templates::Template& resized, const templates::Definition& wanted) {
  state_.resize(index_of(resized), sizes_of(wanted));
  settle_after_replies();
}

void Pool::on_ready(const templates::Template& ready) {
  const size_t pool = index_of(ready);
  state_.template_ready(pool, ready.loaded.value().origin->hardware().memory + kMemoryAllowance);
  warn_if_blocked(pool);
  settle();
}

void Pool::on_asleep(const templates::Template& asleep) {
  state_.template_asleep(index_of(asleep));
  settle_after_replies();
}

bool Pool::is_in_use(const templates::Template& one) const {
  const PoolCounts& counts = state_.counts(index_of(one));
  return counts.taken() + counts.waiting + counts.slots_awaited > 0;
}

bool Pool::has_waiters(const templates::Template& one) const { return state_.counts(index_of(one)).waiting > 0; }

void Pool::on_failed(const templates::Template& failed) {
  const size_t pool = index_of(failed);
  state_.template_failed(pool, failed.failure.value());
  warn_if_blocked(pool);
  settle();
}

void Pool::warn_if_blocked(size_t pool) const {
  if (const std::string why = state_.blocked(pool); !why.empty())
    log::warning("template can give no sandbox", {{"template", pools_[pool].of->name()}, {"reason", why}});
}

void Pool::on_retired(const templates::Template& retired) {
  state_.retire(index_of(retired), {Code::not_found, cat("template ", retired.name(), " was deleted")});
  settle();
}

void Pool::add_traffic(channel::Channel::Counters& total, const machine::Machine& machine) {
  if (!machine.agent()) return;
  const channel::Channel::Counters more = machine.agent()->counters();
  total.frames_sent += more.frames_sent;
  total.writes += more.writes;
  total.lane_bytes += more.lane_bytes;
}

std::vector<Pool::Report> Pool::reports(const Owner& owner) const {
  std::vector<Report> all;
  for (size_t pool = 0; const TemplatePool& one : pools_) {
    all.push_back(
        {one.of, state_.counts(pool), one.timings, state_.refill_time(pool), one.past_traffic, state_.blocked(pool)});
    ++pool;
  }
  for (const auto& [id, slot] : slots_) {
    all[slot.pool].memory += slot.machine->reading().usage.memory;
    add_traffic(all[slot.pool].traffic, *slot.machine);
  }
  std::erase_if(all, [&](const Report& report) { return !report.of->visible_to(owner); });
  return all;
}

}  // namespace sandpool::pool
