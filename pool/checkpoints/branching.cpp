#include "pool/checkpoints/branching.h"

#include "core/log.h"

namespace sandpool::pool {

io::Future<Capturer::Captured> Branching::state_of(const Lease& lease) {
  if (!lease.saved) co_return co_await means_.capturer.capture(lease);
  const store::Record record = record_of(lease, store::kSandbox, lease.id);
  const store::Entry entry = co_await means_.shelf.open(record);
  co_return Capturer::Captured{entry.manifest};
}

io::Future<Branching::Taken> Branching::checkpoint(Owner owner, protocol::InSandbox<protocol::TakeCheckpoint> request) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const Leases::Turn turn = co_await leases.turn(owner, request.sandbox, false);
  means_.shelf.require_room(owner, store::kCheckpoint, request.name.value_or(""));
  const Capturer::Captured captured = co_await state_of(leases.find(owner, request.sandbox));

  store::Entry entry{record_of(leases.find(owner, request.sandbox), store::kCheckpoint, new_checkpoint_id()),
                     captured.manifest};
  entry.record.name = request.name.value_or("");
  entry.record.labels = request.labels;
  entry.record.bytes = captured.manifest->added_bytes;
  entry.record = co_await means_.shelf.put(entry.record, entry.manifest);
  if (Lease* lease = leases.lookup(owner, request.sandbox)) lease->parent = entry.record.id;
  log::info("checkpoint taken", {{"checkpoint", entry.record.id},
                                 {"sandbox", request.sandbox},
                                 {"bytes", entry.record.bytes},
                                 {"pause_us", captured.pause.count()}});
  means_.loader.prefetch(entry);
  co_return Taken{entry.record, captured.pause};
}

io::Future<std::string> Branching::restore(Owner owner, protocol::InSandbox<protocol::Restore> request) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const std::string& id = request.sandbox;
  const Leases::Turn turn = co_await leases.turn(owner, id, true);
  const store::Entry entry =
      co_await means_.shelf.open(means_.shelf.find(owner, store::kCheckpoint, request.checkpoint));
  Pool::Placement placement{id, owner, settings_of(entry.record, false), {}, request.wait};
  placement.from = co_await means_.loader.load(entry, request.from_disk);
  placement.replaces = leases.find(owner, id).slot != 0;
  Pool::Grant grant = co_await means_.place(means_.pool.new_waiter(), placement, entry.record.title());
  if (leases.find(owner, id).saved) co_await means_.shelf.erase(id);

  Lease& lease = leases.find(owner, id);
  lease.saved = false;
  lease.parent = entry.record.id;
  const std::string isolation(placement.from.origin->backend->isolation());
  leases.attach(lease, std::move(grant),
                {Code::interrupted, cat("sandbox ", id, " was rolled back to ", entry.record.title(),
                                        ", which ended this request; send it again if it is still wanted")});
  co_return isolation;
}

io::Future<protocol::Forked> Branching::fork(Owner owner, protocol::InSandbox<protocol::Fork> request) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const std::string& id = request.sandbox;
  Leases::Turn turn = co_await leases.turn(owner, id, false);
  const std::shared_ptr<const TemplateConfig> settings = leases.find(owner, id).settings;
  const std::string parent = leases.find(owner, id).parent;
  const TemplateConfig& home = *means_.pool.sources()[means_.pool.home_of(owner, settings->name)].settings;
  if (request.count + (leases.find(owner, id).slot != 0 ? 1 : 0) > home.max) {
    throw Failure(Code::overloaded,
                  cat("template ", home.name, " has a max of ", home.max, ", which leaves no room for ", request.count,
                      " copies; fork fewer, or raise max"));
  }
  store::Entry entry{record_of(leases.find(owner, id), store::kSandbox, id)};
  const Capturer::Captured captured = co_await state_of(leases.find(owner, id));
  entry.manifest = captured.manifest;
  turn = {};
  const Template from = co_await means_.loader.load(entry, false, false);

  std::vector<std::pair<WaiterId, io::Future<Pool::Grant>>> starts;
  for (uint64_t i = 0; i < request.count; ++i) {
    const WaiterId waiter = means_.pool.new_waiter();
    starts.emplace_back(waiter,
                        means_.place(waiter, {new_sandbox_id(), owner, settings, from, request.wait}, "a copy"));
  }
  std::vector<Pool::Grant> grants;
  try {
    for (auto& start : starts) grants.push_back(co_await start.second);
  } catch (const Failure&) {
    for (const auto& start : starts) means_.pool.cancel(start.first);
    throw;
  }

  for (const Pool::Grant& grant : grants) means_.pool.leased(grant.slot());
  const Lease& original = leases.find(owner, id);
  protocol::Forked forked{.isolation = std::string(from.origin->backend->isolation())};
  for (Pool::Grant& grant : grants) {
    Lease copy{.id = means_.pool.leased(grant.slot()).sandbox->id(),
               .owner = owner,
               .holder = original.holder,
               .terms = original.terms,
               .began = Clock::now(),
               .expires = original.expires,
               .parent = parent};
    copy.terms.idempotency_key.reset();
    leases.attach(copy, std::move(grant));
    forked.sandboxes.push_back(leases.add(std::move(copy)).id);
  }
  co_return forked;
}

Leases::Supply Branching::supply(const Owner& owner, const protocol::LeaseTerms& terms) {
  const store::Record record = means_.shelf.find(owner, store::kCheckpoint, terms.checkpoint.value());
  return {record.id, [this, record, terms](WaiterId waiter) { return start_new(waiter, record, terms); }};
}

io::Future<Pool::Grant> Branching::start_new(WaiterId waiter, store::Record record, protocol::LeaseTerms terms) {
  const auto busy = means_.shelf.keep_open();
  const store::Entry entry = co_await means_.shelf.open(record);
  Pool::Placement placement{new_sandbox_id(), record.owner, settings_of(entry.record, true), {}, terms.wait};
  placement.from = co_await means_.loader.load(entry, terms.from_disk.value_or(false));
  if (!means_.leases.is_waiting(waiter)) throw Failure(Code::cancelled, "its caller has gone");
  co_return co_await means_.place(waiter, placement, record.title());
}

io::Future<> Branching::remove(Owner owner, std::string checkpoint) {
  const store::Record record = means_.shelf.find(owner, store::kCheckpoint, checkpoint);
  means_.leases.for_each([&](Lease& lease) {
    if (lease.parent == record.id) lease.parent = record.parent;
  });
  means_.loader.forget(record.id);
  return means_.shelf.erase(record.id);
}

}  // namespace sandpool::pool
