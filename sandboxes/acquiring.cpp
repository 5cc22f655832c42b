// How a caller gets a new sandbox, and how a retry gets the same one again.
#include <algorithm>

#include "core/scope_exit.h"
#include "sandboxes/sandboxes.h"
#include "sandboxes/sizing.h"
#include "store/settings.h"

namespace sandpool::sandboxes {
namespace {

bool is_same_request(const Sandboxes::Caller& one, const Sandboxes::Caller& other) {
  return one.terms.idempotency_key && one.terms.idempotency_key == other.terms.idempotency_key &&
         one.owner == other.owner;
}

/// A retry may wait for a different time, but must ask for the same thing.
void require_same_terms(protocol::Acquire first, bool first_is_one_shot, const Sandboxes::Caller& retry) {
  if (first_is_one_shot || retry.one_shot) {
    throw Failure(
        Code::conflict,
        "this idempotency_key is in use, and a `run` shares its sandbox with no other request; wait, or use a new key");
  }
  first.wait = retry.terms.wait;
  if (protocol::to_map(std::move(first)) == protocol::to_map(retry.terms)) return;
  throw Failure(Code::conflict,
                "this idempotency_key is in use with other arguments; repeat them exactly, or use a new key");
}

}  // namespace

Sandboxes::Handle Sandboxes::acquire_warm(Caller& caller) {
  if (caller.terms.idempotency_key || caller.terms.checkpoint || caller.terms.workspace ||
      caller.terms.size.is_given() || caller.terms.volumes)
    return nullptr;
  require_free_name(caller);
  const auto wanted = caller.terms.image
                          ? shared_.provisioner.template_of_image(caller.owner, *caller.terms.image)
                          : templates_.find(caller.owner, caller.terms.template_name.value_or("default"));
  if (!wanted || lacks_authority(shared_.secrets, caller.owner, caller.terms, *wanted->settings)) return nullptr;
  if (caller.terms.secrets) shared_.secrets.require(caller.owner, *caller.terms.secrets);
  io::Permit quota = take_quota(caller.owner);
  std::optional<pool::Lease> lease = shared_.provisioner.take_warm(*wanted, caller.owner);
  return lease ? begin(std::move(caller), std::move(quota), "", std::move(*lease)) : nullptr;
}

io::Task<Sandboxes::Handle> Sandboxes::acquire(Caller caller) {
  if (!caller.terms.checkpoint && !caller.terms.image)
    caller.terms.template_name = caller.terms.template_name.value_or("default");
  // First, as a retry's template, checkpoint or workspace may have gone since.
  const auto& key = caller.terms.idempotency_key;
  if (const auto first = key ? by_key_.find(key_of(caller.owner, *key)) : by_key_.end(); first != by_key_.end()) {
    require_same_terms(first->second->info().terms, first->second->info().one_shot, caller);
    co_return hand_again(first->second, caller.holder);
  }

  const Provisioner::Order order = order_for(caller);
  require_free_name(caller);
  if (caller.terms.secrets) shared_.secrets.require(caller.owner, *caller.terms.secrets);
  io::Permit quota = quota_for(caller);
  const auto self = waiting_.insert(waiting_.end(), {caller, std::move(quota), provision(order, caller.terms)});
  const ScopeExit leave([&] { waiting_.erase(self); });
  Result<std::vector<pool::Lease>> leases = co_await self->provisioning.result();
  if (self->from_other_try) {
    self->from_other_try->require_live();
    co_return self->from_other_try;
  }
  require_free_name(caller);  // again, after the wait
  const auto* saved = std::get_if<Provisioner::FromSaved>(&order.source);
  const Handle sandbox =
      begin(caller, self->quota, saved != nullptr ? saved->entry.record.id : "", std::move(leases.value().front()));
  if (key) share_with_other_tries(*self, sandbox);
  co_return sandbox;
}

bool Sandboxes::is_key_in_use(const Owner& owner, const std::string& key) const {
  return by_key_.contains(key_of(owner, key)) || std::ranges::any_of(waiting_, [&](const Waiting& one) {
           return !one.provisioning.cancelled() && one.caller.terms.idempotency_key == key && one.caller.owner == owner;
         });
}

// The tries are in the order of their arrival, so the sandbox ends with the connection of the latest.
void Sandboxes::share_with_other_tries(const Waiting& winner, const Handle& sandbox) {
  for (Waiting& other : waiting_) {
    if (other.provisioning.cancelled() || !is_same_request(other.caller, winner.caller)) continue;
    hand_again(sandbox, other.caller.holder);
    if (&other == &winner) continue;
    other.from_other_try = sandbox;
    other.quota.reset();
    other.provisioning.cancel({Code::cancelled, "another try has got the sandbox"});
  }
}

// It throws for what the caller does not have. A checkpoint's entry has only its record so far.
Provisioner::Order Sandboxes::order_for(const Caller& caller) {
  const protocol::Acquire& terms = caller.terms;
  Provisioner::Order order{.owner = caller.owner,
                           .wait = terms.wait,
                           .user = terms.user,
                           .read_only = terms.read_only.value_or(false),
                           .size = terms.size};
  require_sound_size(terms.size);
  if (terms.volumes) order.volumes = workspaces::checked_mounts(*terms.volumes);
  if (terms.checkpoint) {
    order.source =
        Provisioner::FromSaved{.entry = {shared_.store.find(caller.owner, store::kCheckpoint, *terms.checkpoint)},
                               .from_disk = terms.from_disk.value_or(false)};
  } else if (terms.image) {
    order.source = Provisioner::FromImage{*terms.image};
  } else {
    order.source = templates_.find(caller.owner, terms.template_name.value());
  }
  if (terms.workspace) order.workspace = workspaces_.open(caller.owner, *terms.workspace);
  return order;
}

io::Task<std::vector<pool::Lease>> Sandboxes::provision(Provisioner::Order order, protocol::Acquire terms) {
  if (auto* saved = std::get_if<Provisioner::FromSaved>(&order.source)) {
    saved->entry = co_await shared_.store.open(saved->entry.record);
    saved->settings = store::settings_of(saved->entry.record, true);
  }
  std::vector<pool::Lease> leases = co_await shared_.provisioner.provision(order);
  if (lacks_authority(shared_.secrets, order.owner, terms, *leases.front().settings))
    co_await shared_.secrets.make_authority(order.owner);
  co_return leases;
}

// A retry shares the quota's permit with a try that is still waiting.
io::Permit Sandboxes::quota_for(const Caller& caller) {
  io::Permit shared_permit;
  for (auto other = waiting_.begin(); caller.terms.idempotency_key && other != waiting_.end(); ++other) {
    if (other->provisioning.cancelled() || !is_same_request(other->caller, caller)) continue;
    require_same_terms(other->caller.terms, other->caller.one_shot, caller);
    shared_permit = other->quota;
  }
  return shared_permit ? shared_permit : take_quota(caller.owner);
}

// A caller who has been cancelled takes a while to leave, and gives up its permit before that.
io::Permit Sandboxes::take_quota(const Owner& owner) {
  try {
    return shared_.quota.take(owner);
  } catch (const Failure&) {
    for (Waiting& other : waiting_) {
      if (other.provisioning.cancelled()) other.quota.reset();
    }
    return shared_.quota.take(owner);
  }
}

Sandboxes::Handle Sandboxes::begin(Caller caller, io::Permit quota, std::string parent, pool::Lease lease) {
  const TimePoint now = Clock::now();
  const Millis ttl = caller.terms.ttl.value_or(config_.limits.ttl);
  Handle sandbox = Sandbox::create(shared_,
                                   {.owner = std::move(caller.owner),
                                    .holder = caller.holder,
                                    .terms = std::move(caller.terms),
                                    .one_shot = caller.one_shot,
                                    .began = now,
                                    .expires = now + ttl,
                                    .parent = std::move(parent),
                                    .quota = std::move(quota)},
                                   std::move(lease));
  add(sandbox);
  return sandbox;
}

// A client retries because it has given up on its first connection, so the sandbox now ends with the new one.
Sandboxes::Handle Sandboxes::hand_again(const Handle& sandbox, HolderId holder) {
  if (by_holder_.erase({sandbox->info().holder, sandbox.get()}) > 0) by_holder_.emplace(holder, sandbox.get());
  sandbox->set_holder(holder);
  return sandbox;
}

io::Task<std::vector<Sandboxes::Handle>> Sandboxes::fork(Handle original, protocol::Fork request) {
  const std::vector<Handle> copies = co_await original->fork(request);
  for (const Handle& copy : copies) add(copy);
  co_return copies;
}

}  // namespace sandpool::sandboxes
