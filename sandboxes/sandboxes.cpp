#include "sandboxes/sandboxes.h"

#include <algorithm>

#include "core/logs/audit.h"

namespace sandpool::sandboxes {
namespace {

std::string key_of(const Owner& owner, const std::string& idempotency_key) {
  return cat(owner.uid, ":", owner.tenant.size(), ":", owner.tenant, idempotency_key);
}

bool same_key(const Lease& lease, const Owner& owner, const std::optional<std::string>& key) {
  return key && lease.terms.idempotency_key == key && lease.owner == owner;
}

/// A retry may wait for a different time, but must ask for the same thing.
void require_same_terms(const Lease& lease, protocol::Acquire retry, bool one_shot) {
  if (lease.one_shot || one_shot) {
    throw Failure(
        Code::conflict,
        "this idempotency_key is in use, and a `run` shares its sandbox with no other request; wait, or use a new key");
  }
  protocol::Acquire first = lease.terms;
  first.wait = retry.wait;
  if (protocol::to_map(std::move(first)) == protocol::to_map(std::move(retry))) return;
  throw Failure(Code::conflict,
                "this idempotency_key is in use with other arguments; repeat them exactly, or use a new key");
}

}  // namespace

void Lease::apply_defaults(protocol::Actor& actor) const {
  if (!actor.user) actor.user = terms.user.value_or(settings->user);
  const std::string cwd = resolve_path(resolve_path(settings->cwd, terms.cwd.value_or("")), actor.cwd.value_or(""));
  actor.cwd = cwd.empty() ? std::nullopt : std::optional(cwd);
}

void Lease::apply_defaults(protocol::Command& command) const {
  apply_defaults(static_cast<protocol::Actor&>(command));
  command.env.insert(terms.env.begin(), terms.env.end());
  command.env.insert(settings->env.begin(), settings->env.end());
}

Leases::Leases(io::Loop& loop, pool::Pool& pool, const Config& config)
    : loop_(loop), pool_(pool), config_(config), tally_(config, "sandboxes", &Quota::sandboxes), expiry_(loop) {
  pool_.on_lost([this](const std::string& id, pool::SlotId slot, const Error& error) { on_lost(id, slot, error); });
}

void Leases::on_lost(const std::string& id, pool::SlotId slot, const Error& error) {
  const auto found = leases_.find(id);
  if (found == leases_.end() || found->second.slot != slot) return;
  found->second.saved ? detach(found->second, error) : forget(id, "was lost", error);
}

const Lease* Leases::acquire_now(const Owner& owner, HolderId holder, protocol::Acquire& terms) {
  if (terms.idempotency_key || terms.checkpoint || terms.workspace) return nullptr;
  const size_t pool = pool_.sources().find(owner, terms.template_name.value_or("default"));
  tally_.require_room(owner);
  auto hit = pool_.take_warm(pool);
  return hit ? &begin({.owner = owner, .holder = holder, .terms = std::move(terms)}, std::move(*hit)) : nullptr;
}

pool::WaiterId Leases::acquire(const Owner& owner, HolderId holder, protocol::Acquire terms, bool one_shot, Done done,
                               const Supply& supply) {
  if (!supply.start) terms.template_name = terms.template_name.value_or("default");
  const size_t pool = supply.start ? 0 : pool_.sources().find(owner, terms.template_name.value());
  const pool::WaiterId waiter = pool_.new_waiter();
  std::optional<QuotaCounter::Permit> permit;  // a retry shares that of its first try
  if (terms.idempotency_key) {
    if (const auto found = by_key_.find(key_of(owner, *terms.idempotency_key)); found != by_key_.end()) {
      Lease& lease = leases_.at(found->second);
      require_same_terms(lease, terms, one_shot);
      hand_again(lease, holder, done);
      return waiter;
    }
    for (const auto& [id, other] : pending_) {
      if (!same_key(other.lease, owner, terms.idempotency_key)) continue;
      require_same_terms(other.lease, terms, one_shot);
      permit = other.lease.permit;
    }
  }
  if (!permit) permit = tally_.take(owner);
  const auto wait = terms.wait;
  pending_.emplace(waiter, Pending{{.owner = owner,
                                    .holder = holder,
                                    .terms = std::move(terms),
                                    .one_shot = one_shot,
                                    .parent = supply.parent,
                                    .permit = *permit},
                                   std::move(done)});
  const auto on_ready = [this, waiter](Result<pool::Pool::Grant> grant) { on_outcome(waiter, std::move(grant)); };
  const auto on_grant = [this, waiter, on_ready, furnish = supply.furnish](Result<pool::Pool::Grant> grant) {
    if (!furnish || !grant.ok() || !is_waiting(waiter)) return on_ready(std::move(grant));
    pending_.at(waiter).furnishing = grant.value().slot();
    furnish(std::move(grant.value())).then(on_ready);
  };
  supply.start ? supply.start(waiter).then(on_grant) : pool_.acquire(pool, owner, waiter, wait, on_grant);
  return waiter;
}

void Leases::cancel(pool::WaiterId waiter) {
  const auto gone = pending_.extract(waiter);
  if (!gone) return;
  const pool::SlotId slot = gone.mapped().furnishing;
  slot != 0 ? pool_.release(slot, {Code::cancelled, "its caller has gone"}) : pool_.cancel(waiter);
}

Lease& Leases::begin(Lease lease, pool::Pool::Grant grant) {
  lease.id = pool_.leased(grant.slot()).sandbox->id();
  lease.warm = grant.warm();
  attach(lease, std::move(grant));
  lease.began = lease.last_used;
  lease.expires = lease.began + lease.terms.ttl.value_or(config_.limits.ttl);
  return add(std::move(lease));
}

std::vector<QuotaCounter::Permit> Leases::permits(const Owner& owner, uint64_t count) {
  tally_.require_room(owner, count);
  std::vector<QuotaCounter::Permit> taken(count);
  for (QuotaCounter::Permit& permit : taken) permit = tally_.add(owner);
  return taken;
}

Lease& Leases::add(Lease lease) {
  if (!lease.permit) lease.permit = tally_.add(lease.owner);
  if (audit::enabled()) {
    std::vector<log::Field> fields{
        {"sandbox", lease.id}, {"template", lease.settings->name}, {"isolation", lease.isolation}};
    if (!lease.parent.empty()) fields.emplace_back("checkpoint", lease.parent);
    if (!lease.copy_of.empty()) fields.emplace_back("copy_of", lease.copy_of);
    audit::record("lease_began", lease.owner, fields);
  }
  std::string id = lease.id;
  Lease& added = leases_.try_emplace(std::move(id), std::move(lease)).first->second;
  by_expiry_.emplace(added.expires, &added);
  arm_expiry();
  if (!added.terms.detached) by_holder_.emplace(added.holder, &added);
  if (added.terms.idempotency_key) by_key_.emplace(key_of(added.owner, *added.terms.idempotency_key), added.id);
  return added;
}

void Leases::connect(Lease& lease, const pool::Pool::Slot& slot, const protocol::Strings& rules) {
  if (!lease.resolved) lease.resolved = std::make_shared<network::DnsHistory>();
  lease.refused = std::make_shared<network::RefusalLog>();
  slot.sandbox->connect(pool_.networks(),
                        {lease.id, lease.owner, parse_network_rules(rules), lease.resolved, lease.refused});
}

void Leases::set_network(Lease& lease, protocol::Strings rules) {
  connect(lease, pool_.leased(lease.slot), rules);
  lease.terms.network = std::move(rules);
}

void Leases::attach(Lease& lease, pool::Pool::Grant grant, const Error& why) {
  const pool::Pool::Slot& slot = pool_.leased(grant.slot());
  const protocol::Strings& rules = lease.terms.network ? *lease.terms.network : slot.settings->network;
  if (!rules.empty()) connect(lease, slot, rules);
  const store::Hardware& hardware = slot.origin->hardware();
  lease.size = {hardware.vcpus, hardware.memory, hardware.disk};
  lease.settings = slot.settings;
  lease.isolation = slot.origin->backend->isolation();
  lease.agent = slot.sandbox->agent();
  lease.timings = &pool_.timings(slot.pool);
  lease.pid = slot.sandbox->machine().pid();
  lease.paused = false;
  lease.last_used = Clock::now();
  if (const pool::SlotId old = std::exchange(lease.slot, grant.take()); old != 0) pool_.release(old, why);
}

void Leases::detach(Lease& lease, const Error& why) {
  lease.agent.reset();
  lease.pid = 0;
  pool_.release(std::exchange(lease.slot, 0), why);
}

io::Future<Leases::Turn> Leases::turn(Owner owner, std::string id, bool hold) {
  Lease& lease = find(owner, id);
  if (!lease.turns) lease.turns = std::make_unique<io::Gate>(loop_, 1);
  if (lease.turns->waiting() >= kMostTurns)
    throw Failure(Code::overloaded, cat(kMostTurns, " requests are waiting for sandbox ", id, "; send fewer at once"));
  Turn turn;
  if (hold) lease.hold = turn.hold = lease.hold.expired() ? std::make_shared<char>() : lease.hold.lock();
  turn.permit = co_await lease.turns->enter();
  find(owner, id);
  co_return turn;
}

void Leases::on_outcome(pool::WaiterId waiter, Result<pool::Pool::Grant> grant) {
  auto node = pending_.extract(waiter);
  if (!node) return;
  Pending& pending = node.mapped();
  const Lease* begun = nullptr;
  try {
    begun = &begin(std::move(pending.lease), std::move(grant.value()));
  } catch (const Failure& failure) {
    return pending.done(failure.error());
  }
  const Lease& lease = *begun;
  const std::string id = lease.id;
  std::vector<pool::WaiterId> retries;
  if (lease.terms.idempotency_key) {
    for (const auto& [other_waiter, other] : pending_) {
      if (same_key(other.lease, lease.owner, lease.terms.idempotency_key)) retries.push_back(other_waiter);
    }
  }
  pending.done(&lease);
  for (const pool::WaiterId retry : retries) {
    if (!leases_.contains(id) || !pending_.contains(retry)) continue;
    const Pending again = std::move(pending_.extract(retry).mapped());
    pool_.cancel(retry);
    hand_again(leases_.at(id), again.lease.holder, again.done);
  }
}

// A client retries because it has given up on its first connection, so the sandbox now ends with the new one.
void Leases::hand_again(Lease& lease, HolderId holder, const Done& done) {
  if (by_holder_.erase({lease.holder, &lease}) > 0) by_holder_.emplace(holder, &lease);
  lease.holder = holder;
  done(&lease);
}

Lease* Leases::lookup(const Owner& owner, const std::string& id) {
  const auto live = leases_.find(id);
  return live != leases_.end() && live->second.owner == owner ? &live->second : nullptr;
}

Lease& Leases::find(const Owner& owner, const std::string& id) {
  if (Lease* lease = lookup(owner, id)) return *lease;
  if (const auto gone = ended_.find(id); gone != ended_.end() && gone->second.owner == owner)
    throw Failure(gone->second.error);
  throw Failure(Code::not_found, cat("there is no sandbox ", quote(id), "; list yours, or acquire one"));
}

void Leases::set_ttl(const Owner& owner, const std::string& id, Millis ttl) {
  expire_at(find(owner, id), Clock::now() + ttl);
}

void Leases::release(const Owner& owner, const std::string& id) {
  const auto gone = ended_.find(id);
  if (gone != ended_.end() && gone->second.owner == owner && gone->second.error.code == Code::sandbox_lost) return;
  find(owner, id);
  end(id, "was released");
}

void Leases::end(const std::string& id, std::string_view how) {
  const auto found = leases_.find(id);
  if (found == leases_.end()) return;
  const Lease& lease = found->second;
  log::info("lease ended", {{"sandbox", id},
                            {"template", lease.settings->name},
                            {"uid", lease.owner.uid},
                            {"ms", elapsed(lease.began).count()},
                            {"how", how}});
  const pool::SlotId slot = lease.slot;
  if (lease.saved) on_saved_ended_(id);
  const std::string message = cat("sandbox ", id, " ", how, "; acquire another");
  forget(id, how, {Code::not_found, message});
  pool_.release(slot, {Code::sandbox_lost, message});
}

void Leases::end_held_by(HolderId holder) {
  while (true) {
    const auto next = by_holder_.lower_bound({holder, nullptr});
    if (next == by_holder_.end() || next->first != holder) return;
    end(std::string(next->second->id), "ended with the connection that acquired it, as it was not detached");
  }
}

void Leases::end_attached() {
  while (!by_holder_.empty()) end(std::string(by_holder_.begin()->second->id), "ended because the daemon shut down");
}

void Leases::end_all() {
  while (!leases_.empty()) {
    Lease& lease = leases_.begin()->second;
    const bool kept = lease.terms.detached && std::exchange(lease.saved, false);
    end(std::string(lease.id), kept ? "is on disk until the daemon is back" : "ended because the daemon shut down");
  }
}

void Leases::for_each(const std::function<void(Lease&)>& visit) {
  for (auto& entry : leases_) visit(entry.second);
}

std::vector<const Lease*> Leases::list(const Owner& owner, const protocol::StringMap& labels) const {
  std::vector<const Lease*> found;
  for (const auto& [id, lease] : leases_) {
    if (lease.owner == owner && std::ranges::includes(lease.terms.labels, labels)) found.push_back(&lease);
  }
  std::ranges::sort(found, {}, &Lease::began);
  return found;
}

void Leases::expire_at(Lease& lease, TimePoint when) {
  by_expiry_.erase({lease.expires, &lease});
  lease.expires = when;
  by_expiry_.emplace(when, &lease);
  arm_expiry();
}

// The timer is left to fire early rather than moved, which keeps system calls out of a warm acquire.
void Leases::arm_expiry() {
  if (by_expiry_.empty() || (expiry_at_ && *expiry_at_ <= by_expiry_.begin()->first)) return;
  expiry_at_ = by_expiry_.begin()->first;
  expiry_.at(*expiry_at_, [this] {
    expiry_at_.reset();
    while (!by_expiry_.empty() && by_expiry_.begin()->first <= Clock::now()) {
      end(std::string(by_expiry_.begin()->second->id), "reached the end of its time to live");
    }
    arm_expiry();
  });
}

void Leases::forget(const std::string& id, std::string_view how, Error later_error) {
  const auto node = leases_.extract(id);
  const Lease& lease = node.mapped();
  audit::record("lease_ended", lease.owner, {{"sandbox", lease.id}, {"how", how}});
  by_expiry_.erase({lease.expires, &lease});
  by_holder_.erase({lease.holder, &lease});
  if (lease.terms.idempotency_key) by_key_.erase(key_of(lease.owner, *lease.terms.idempotency_key));
  ended_.emplace(lease.id, Ended{lease.owner, std::move(later_error)});
  ended_order_.push_back(lease.id);
  if (ended_order_.size() <= kRemembered) return;
  ended_.erase(ended_order_.front());
  ended_order_.pop_front();
}

}  // namespace sandpool::sandboxes
