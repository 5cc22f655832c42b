// The part of a sandbox that lets it outlive the daemon: writing its journal, and coming back from that.
#include "core/logs/log.h"
#include "sandboxes/sandbox.h"

namespace sandpool::sandboxes {
namespace {

/// A guest's programs look any others up again.
constexpr size_t kMostJournalledNames = 128;
/// A guest that is slow to answer holds others up no longer than this.
constexpr Millis kLongestRejoinPermit{1000};

uint64_t to_number(TimePoint time) { return std::chrono::nanoseconds(time.time_since_epoch()).count(); }
TimePoint to_time(uint64_t number) { return TimePoint(std::chrono::nanoseconds(number)); }

}  // namespace

// Whoever calls this has not yet told anybody of the change.
void Sandbox::write_journal(const pool::Lease& lease, bool paused, bool is_first) {
  if (info_.one_shot) return;
  JournalEntry entry{info_.id,
                     info_.owner.uid,
                     info_.terms,
                     to_number(info_.began),
                     to_number(info_.expires),
                     to_number(Clock::now()),
                     info_.warm};
  if (!info_.owner.tenant.empty()) entry.tenant = info_.owner.tenant;
  if (!info_.parent.empty()) entry.parent = info_.parent;
  if (paused) entry.paused = true;
  if (const store::Pin& workspace = lease.machine->workspace()) entry.workspace = {store::encode(*workspace)};
  if (info_.dns) entry.resolved = info_.dns->latest(kMostJournalledNames);
  if (!info_.previews.empty()) entry.previews = info_.previews;
  if (const auto& error = ending())
    std::tie(entry.ending_code, entry.ending) = std::pair(code_name(error->code), error->message);
  const vmm::Vmm& vmm = lease.machine->vmm();
  shared_.journal.write(*vmm.journal(), std::move(entry), lease.settings,
                        is_first ? vmm.journal_page() : std::span<char>());
}

void Sandbox::update_journal() {
  if (lease_) write_journal(*lease_, state_ != State::running);
}

std::shared_ptr<Sandbox> Sandbox::take_over(Shared& shared, const JournalEntry& entry, pool::Lease lease,
                                            machine::Machine::Past past, bool has_copy) {
  const Owner owner{static_cast<uint32_t>(entry.uid), entry.tenant.value_or("")};
  Info info{.id = entry.id,
            .owner = owner,
            .terms = entry.terms,
            .warm = entry.warm,
            .began = to_time(entry.began),
            .expires = to_time(entry.expires),
            .parent = shared.store.if_kept(entry.parent.value_or("")),
            .quota = shared.quota.add(owner)};  // even beyond the quota
  if (entry.resolved) info.dns = std::make_shared<network::DnsHistory>(*entry.resolved);
  if (entry.previews) info.previews = *entry.previews;
  const State state = has_copy ? State::saved : past.paused ? State::paused : State::running;
  auto sandbox = std::make_shared<Sandbox>(shared, std::move(info), state);
  shared.provisioner.count_memory(owner, lease);
  sandbox->hold(std::move(lease));
  sandbox->take_volumes_again();
  if (entry.resolved) sandbox->refusals_ = std::make_shared<network::RefusalLog>();
  sandbox->operations_.spawn(sandbox->rejoin(std::move(past)));
  return sandbox;
}

// Only so many guests are met at once, but one that somebody waits for goes ahead.
io::Task<> Sandbox::rejoin(machine::Machine::Past past) {
  const Turn turn = co_await take_turn(Calls::wait);
  const std::shared_ptr<machine::Machine> machine = lease_->machine;
  Result<io::Permit> permit = co_await awaited_rejoin_.emplace(shared_.rejoins.acquire()).result();
  awaited_rejoin_.reset();
  io::Timer timer(shared_.loop);
  timer.after(kLongestRejoinPermit, [&permit] { permit = io::Permit(); });
  co_await machine->rejoin(past);
  connect_network(lease_.value(), rules(), past.network_helpers);
}

}  // namespace sandpool::sandboxes
