// The part of a sandbox that takes checkpoints, goes back to them, and forks.
#include "core/logs/log.h"
#include "core/scope_exit.h"
#include "sandboxes/sandbox.h"
#include "store/settings.h"

namespace sandpool::sandboxes {

io::Task<Sandbox::Checkpoint> Sandbox::checkpoint(protocol::TakeCheckpoint naming) {
  const auto inside = co_await operations_.enter();
  const Turn turn = co_await take_turn(Calls::pass);
  const std::string name = naming.name.value_or("");
  shared_.store.require_room(info_.owner, store::kCheckpoint, name);
  const machine::Saver::Saved saved = co_await capture();

  store::Record record = new_record(store::kCheckpoint, new_checkpoint_id());
  record.name = name;
  record.labels = naming.labels;
  record.bytes = saved.manifest->added_bytes;
  record = co_await shared_.store.put(record, saved.manifest);
  set_parent(record.id);
  log::info("checkpoint taken",
            {{"checkpoint", record.id}, {"sandbox", id()}, {"bytes", record.bytes}, {"pause_us", saved.pause.count()}});
  shared_.provisioner.prefetch(record);
  co_return Checkpoint{record, saved.pause};
}

// A sandbox that has a copy in the store has not changed since that was made.
io::Task<machine::Saver::Saved> Sandbox::capture(machine::Saver::Purpose purpose) {
  if (!has_copy(state_)) {
    const machine::Saver::Options options{info_.owner, info_.parent, state_ == State::paused, purpose};
    co_return co_await shared_.saver.save(lease_->machine, options);
  }
  const store::Record copy = own_record();
  const store::Entry entry = co_await shared_.store.open(copy);
  co_return machine::Saver::Saved{entry.manifest};
}

io::Task<> Sandbox::restore(protocol::Restore request) {
  const auto inside = co_await operations_.enter();
  const Turn turn = co_await take_turn(Calls::wait);
  const store::Entry entry =
      co_await shared_.store.open(shared_.store.find(info_.owner, store::kCheckpoint, request.checkpoint));
  const Provisioner::FromSaved source{entry, store::settings_of(entry.record, false), machine::Memory::rolled_back,
                                      request.from_disk};
  const Error rolled_back{Code::interrupted, cat("sandbox ", id(), " was rolled back to ", entry.record.title(),
                                                 ", which ended this request; send it again if it is still wanted")};
  if (lacks_authority(shared_.secrets, info_.owner, info_.terms, *source.settings))
    co_await shared_.secrets.make_authority(info_.owner);
  co_await replace_machine(source, request.wait, rolled_back);
  set_parent(entry.record.id);
}

// Its copy goes before anybody hears that it runs, so that a crash cannot bring back its past. The new machine is
// in the journal before that, so that a crash cannot leave it with neither.
io::Task<> Sandbox::replace_machine(Provisioner::FromSaved source, std::optional<Millis> wait, Error why) {
  source.name = id();
  source.slot_request.replaces = lease_ ? lease_->slot() : 0;
  source.replaced_memory = lease_ ? info_.size.memory : 0;
  source.own_volumes = info_.volumes;
  bool is_adopted = false;
  bool has_made_way = false;
  source.make_way = [&] {
    has_made_way = lease_ && lease_->machine->writes_volume();
    return has_made_way ? stop_writing(why) : io::Task<>::ready(kOk);
  };
  const ScopeExit give_up([&] {
    if (has_made_way && !is_adopted)
      io::contain([&] { end("was lost, as its restore failed after it had given up its volumes"); });
  });
  Provisioner::Order order{.owner = info_.owner, .source = std::move(source), .wait = wait, .user = info_.terms.user};
  order.volumes = info_.settings->volumes;
  std::vector<pool::Lease> leases = co_await shared_.provisioner.provision(order);
  require_live();
  const std::shared_ptr<Fd> journal = leases.front().machine->vmm().journal();
  const ScopeExit forget([&] {
    if (!is_adopted) clear_journal(*journal);
  });
  write_journal(leases.front(), false);
  const bool had_copy = has_copy(state_);
  if (had_copy) co_await shared_.store.erase(id());
  require_live();
  try {
    adopt(std::move(leases.front()), why);
  } catch (const Failure&) {
    if (had_copy) change(Event::copy_gone);
    throw;
  }
  is_adopted = true;
  change(had_copy ? Event::woken : Event::rolled_back);
}

// The machine must end, or the next daemon after a crash could let it go on with a volume that has changed. A guest
// that does not answer is why many restores are asked for, and what it has synced is safe.
io::Task<> Sandbox::stop_writing(Error why) {
  const std::shared_ptr<machine::Machine> machine = lease_->machine;
  lease_->end(why);
  co_await machine->until_stopped();
  if (machine->last_flush().ok()) co_return;
  log::warning("a sandbox did not write its volumes out",
               {{"sandbox", id()}, {"error", machine->last_flush().error().message}});
}

io::Task<std::vector<std::shared_ptr<Sandbox>>> Sandbox::fork(protocol::Fork request) {
  const auto inside = co_await operations_.enter();
  const auto self = shared_from_this();
  Turn turn = co_await take_turn(Calls::pass);
  for (const MountedVolume& mount : info_.settings->volumes) {
    if (mount.read_only) continue;
    throw Failure(Code::conflict, cat("sandbox ", id(), " may write to volume ", mount.volume,
                                      ", which has one writer at a "
                                      "time; take a checkpoint, and acquire that with other volumes"));
  }
  shared_.provisioner.require_room_for_copies(info_.owner, info_.settings->name, request.count, lease_ ? 1 : 0);
  const std::vector<io::Permit> quota = shared_.quota.take_many(info_.owner, request.count);
  const std::string parent = info_.parent;
  Provisioner::FromSaved source{{own_record()}, info_.settings};
  source.entry.manifest = (co_await capture()).manifest;
  turn.reset();  // the copies start while the original goes on

  co_await shared_.store.claim(info_.owner, source.entry.manifest);
  source.slot_request = {.count = static_cast<uint32_t>(request.count), .beside = lease_ ? lease_->slot() : 0};
  const Provisioner::Order order{
      .owner = info_.owner, .source = std::move(source), .wait = request.wait, .user = info_.terms.user};
  std::vector<pool::Lease> leases = co_await shared_.provisioner.provision(order);
  require_live();

  std::vector<std::shared_ptr<Sandbox>> copies;
  for (pool::Lease& lease : leases) {
    Info copy{.owner = info_.owner,
              .holder = info_.holder,
              .terms = info_.terms,
              .began = Clock::now(),
              .expires = info_.expires,
              .parent = parent,
              .copy_of = id(),
              .quota = quota.at(copies.size()),
              .dns = info_.dns ? std::make_shared<network::DnsHistory>(*info_.dns) : nullptr};
    copy.terms.idempotency_key.reset();
    copy.terms.name.reset();
    copies.push_back(create(shared_, std::move(copy), std::move(lease)));
  }
  co_return copies;
}

}  // namespace sandpool::sandboxes
