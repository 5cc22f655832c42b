#include "sandboxes/branching.h"

#include "core/logs/log.h"

namespace sandpool::sandboxes {

io::Future<machine::Saver::Captured> Branching::state_of(const Lease& lease) {
  if (!lease.saved) co_return co_await means_.capturer.capture(lease);
  const store::Record record = machine::record_of(lease, store::kSandbox, lease.id);
  const store::Entry entry = co_await means_.shelf.open(record);
  co_return machine::Saver::Captured{entry.manifest};
}

io::Future<Branching::Taken> Branching::checkpoint(Owner owner, protocol::InSandbox<protocol::TakeCheckpoint> request) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const Leases::Turn turn = co_await leases.turn(owner, request.sandbox, false);
  means_.shelf.require_room(owner, store::kCheckpoint, request.name.value_or(""));
  const machine::Saver::Captured captured = co_await state_of(leases.find(owner, request.sandbox));

  store::Entry entry{machine::record_of(leases.find(owner, request.sandbox), store::kCheckpoint, new_checkpoint_id()),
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
  means_.loader.prefetch(entry.record);
  co_return Taken{entry.record, captured.pause};
}

io::Future<std::string> Branching::restore(Owner owner, protocol::InSandbox<protocol::Restore> request) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const std::string& id = request.sandbox;
  const Leases::Turn turn = co_await leases.turn(owner, id, true);
  const store::Entry entry =
      co_await means_.shelf.open(means_.shelf.find(owner, store::kCheckpoint, request.checkpoint));
  const pool::Placement wanted{.replaces = leases.find(owner, id).slot};
  auto room = co_await means_.starter.rooms(means_.pool.new_waiter(), entry, request.wait, wanted);
  const templates::LoadedSnapshot from = co_await means_.loader.load(entry, request.from_disk);
  const auto settings = machine::settings_of(entry.record, false);
  auto starting = means_.starter.start(std::move(room.front()), id, settings, from, entry.record.title(),
                                       request.from_disk ? machine::Memory::own : machine::Memory::rolled_back);
  pool::Pool::Grant grant = co_await starting;
  auto swapping =
      means_.take_over(owner, id, std::move(grant),
                       {Code::interrupted, cat("sandbox ", id, " was rolled back to ", entry.record.title(),
                                               ", which ended this request; send it again if it is still wanted")});
  co_await swapping;
  Lease& lease = leases.find(owner, id);
  lease.parent = entry.record.id;
  co_return lease.isolation;
}

io::Future<protocol::Forked> Branching::fork(Owner owner, protocol::InSandbox<protocol::Fork> request) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const std::string& id = request.sandbox;
  Leases::Turn turn = co_await leases.turn(owner, id, false);
  const std::shared_ptr<const TemplateConfig> settings = leases.find(owner, id).settings;
  const std::string parent = leases.find(owner, id).parent;
  const pool::PoolCounts home = means_.pool.counts(means_.pool.home_of(owner, settings->name));
  if (request.count + (leases.find(owner, id).slot != 0 ? 1 : 0) > home.sizes.max) {
    throw Failure(Code::bad_request,
                  cat("template ", home.name, " has a max of ", home.sizes.max, ", which leaves no room for ",
                      request.count, " copies; fork fewer, or raise max"));
  }
  const std::vector<QuotaCounter::Permit> permits = leases.permits(owner, request.count);
  store::Entry entry{machine::record_of(leases.find(owner, id), store::kSandbox, id)};
  const machine::Saver::Captured captured = co_await state_of(leases.find(owner, id));
  entry.manifest = captured.manifest;
  turn = {};
  co_await means_.shelf.claim(owner, entry.manifest);

  const pool::Placement wanted{.count = static_cast<uint32_t>(request.count), .beside = leases.find(owner, id).slot};
  auto rooms = co_await means_.starter.rooms(means_.pool.new_waiter(), entry, request.wait, wanted);
  leases.find(owner, id);
  const templates::LoadedSnapshot from = co_await means_.loader.load(entry, false, false);
  std::vector<io::Future<pool::Pool::Grant>> starts;
  starts.reserve(rooms.size());
  for (pool::Pool::Grant& room : rooms)
    starts.push_back(means_.starter.start(std::move(room), new_sandbox_id(), settings, from, std::nullopt));
  std::vector<pool::Pool::Grant> grants;
  Status started = kOk;
  for (auto& start : starts) {
    try {
      grants.push_back(co_await start);
    } catch (const Failure& failure) {
      started = failure.error();
    }
  }
  started.value();

  for (const pool::Pool::Grant& grant : grants) means_.pool.leased(grant.slot());
  const Lease& original = leases.find(owner, id);
  protocol::Forked forked{.isolation = std::string(from.origin->backend->isolation())};
  for (pool::Pool::Grant& grant : grants) {
    Lease copy{.id = means_.pool.leased(grant.slot()).sandbox->id(),
               .owner = owner,
               .holder = original.holder,
               .terms = original.terms,
               .began = Clock::now(),
               .expires = original.expires,
               .parent = parent,
               .copy_of = id,
               .permit = permits.at(forked.sandboxes.size())};
    copy.terms.idempotency_key.reset();
    if (original.resolved) copy.resolved = std::make_shared<network::DnsHistory>(*original.resolved);
    leases.attach(copy, std::move(grant));
    forked.sandboxes.push_back(leases.add(std::move(copy)).id);
  }
  co_return forked;
}

Leases::Supply Branching::supply(const Owner& owner, const protocol::LeaseTerms& terms) {
  const store::Record record = means_.shelf.find(owner, store::kCheckpoint, terms.checkpoint.value());
  return {record.id, [this, record, terms](pool::WaiterId waiter) { return start_new(waiter, record, terms); }};
}

io::Future<pool::Pool::Grant> Branching::start_new(pool::WaiterId waiter, store::Record record,
                                                   protocol::LeaseTerms terms) {
  const auto busy = means_.shelf.keep_open();
  const auto require_caller = [&] {
    if (!means_.leases.is_waiting(waiter)) throw Failure(Code::cancelled, "its caller has gone");
  };
  const store::Entry entry = co_await means_.shelf.open(record);
  require_caller();
  auto room = co_await means_.starter.rooms(waiter, entry, terms.wait);
  const templates::LoadedSnapshot from = co_await means_.loader.load(entry, terms.from_disk.value_or(false));
  require_caller();
  auto starting = means_.starter.start(
      std::move(room.front()), new_sandbox_id(), machine::settings_of(entry.record, true), from, record.title(),
      terms.from_disk.value_or(false) ? machine::Memory::own : machine::Memory::copied);
  co_return co_await starting;
}

io::Future<> Branching::remove(const Owner& owner, const std::string& checkpoint) {
  const store::Record record = means_.shelf.find(owner, store::kCheckpoint, checkpoint);
  means_.leases.for_each([&](Lease& lease) {
    if (lease.parent == record.id) lease.parent = record.parent;
  });
  means_.loader.forget(record.id);
  return means_.shelf.erase(record.id);
}

}  // namespace sandpool::sandboxes
