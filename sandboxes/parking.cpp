#include "sandboxes/parking.h"

#include "core/logs/log.h"

namespace sandpool::sandboxes {
namespace {

using Purpose = store::ManifestWriter::Purpose;

constexpr Millis kTick{500};
constexpr Millis kBetweenRescues{5000};
constexpr size_t kMostMoving = 2;

uint64_t to_wall_clock(TimePoint time) { return (wall_clock() + elapsed(Clock::now(), time)).count(); }
TimePoint from_wall_clock(uint64_t time_ms) { return Clock::now() + (Millis(time_ms) - wall_clock()); }

store::Record sandbox_record(const Lease& lease) {
  store::Record record = machine::record_of(lease, store::kSandbox, lease.id);
  record.created_ms = to_wall_clock(lease.began);
  record.expires_ms = to_wall_clock(lease.expires);
  record.backend = lease.settings->backend;
  record.isolation = lease.isolation;
  return record;
}

}  // namespace

Parking::Parking(const Means& means) : means_(means), ticker_(means.loop) {
  means_.leases.on_saved_ended([this](const std::string& id) { means_.shelf.erase(id); });
  for (const store::Record* listed : means_.shelf.list(store::kSandbox)) {
    store::Record record = *listed;
    if (record.damaged) {  // it is kept, so that its owner hears of that and decides
      record.context.terms.detached = true;
      record.context.user = TemplateConfig().user;
      record.created_ms = wall_clock().count();
      record.expires_ms = (wall_clock() + kLongestDuration).count();
    }
    if (!record.context.terms.detached) {
      means_.shelf.erase(record.id);
      continue;
    }
    means_.leases.add({.id = record.id,
                       .owner = record.owner,
                       .settings = machine::settings_of(record, false),
                       .terms = record.context.terms,
                       .began = from_wall_clock(record.created_ms),
                       .expires = from_wall_clock(record.expires_ms),
                       .isolation = record.isolation,
                       .parent = record.parent,
                       .paused = true,
                       .saved = true});
  }
  tick();
}

io::Future<> Parking::halt(Owner owner, std::string id) {
  const Lease& lease = means_.leases.find(owner, id);
  if (lease.paused) co_return kOk;
  const pool::SlotId slot = lease.slot;
  co_await means_.pool.leased(slot).sandbox->rest();
  try {
    co_await means_.pool.leased(slot).sandbox->hold();  // it may be saved or copied while it is paused
  } catch (const Failure&) {
    if (!stopping_) throw;  // or it would be lost; its agent makes up for this when it starts again
  }
  co_await means_.pool.leased(slot).sandbox->pause();
  means_.leases.find(owner, id).paused = true;
  co_return kOk;
}

io::Future<> Parking::save(Owner owner, std::string id, Purpose purpose) {
  Leases& leases = means_.leases;
  const machine::Saver::Captured captured = co_await means_.capturer.capture(leases.find(owner, id), purpose);
  const store::Record record = sandbox_record(leases.find(owner, id));
  leases.find(owner, id).saved = true;  // already, so that its end or a new time to live follows this into the store
  try {
    co_await means_.shelf.put(record, captured.manifest);
  } catch (const Failure& failure) {
    Lease& lease = leases.find(owner, id);
    lease.saved = false;
    if (stopping_) losses_[id] = failure.what();
    if (lease.slot == 0) leases.end(id, "was lost while it was being saved");
    throw;
  }
  if (captured.failed_trial)
    losses_[id] =
        "it is stored, but did not start in a trial; on gVisor, a socket in a multicast group has that effect";
  co_return kOk;
}

io::Future<> Parking::halt_and_save(Owner owner, std::string id, Purpose purpose) {
  const Lease& lease = means_.leases.find(owner, id);
  if (lease.saved) co_return kOk;
  // Before the guest is asked to write its files out, which would hold it up until there is room.
  if (purpose != Purpose::rescue) means_.pool.disk().require_room("the sandbox was not saved");
  const bool stays_paused = lease.paused || purpose == Purpose::rescue;
  Status saved = kOk;
  try {
    co_await halt(owner, id);
    co_await save(owner, id, purpose);
  } catch (const Failure& failure) {
    saved = failure.error();
  }
  const protocol::Resume as_it_was;
  if (!saved.ok() && !stays_paused) co_await go_on(owner, id, as_it_was);
  co_return saved.value();
}

// What is in the store goes before anybody hears that the sandbox runs, so that a crash cannot bring back its past.
io::Future<> Parking::go_on(Owner owner, std::string id, protocol::Resume how) {
  Leases& leases = means_.leases;
  if (!leases.find(owner, id).paused) co_return kOk;
  if (const pool::SlotId slot = leases.find(owner, id).slot; slot != 0) {
    if (leases.find(owner, id).saved) co_await means_.shelf.erase(id);
    leases.find(owner, id).saved = false;
    if (leases.find(owner, id).slot == 0) leases.end(id, "was lost while it was being resumed");
    co_await means_.pool.leased(slot).sandbox->resume();
    leases.find(owner, id).paused = false;
    co_return kOk;
  }
  const store::Record record = sandbox_record(leases.find(owner, id));
  const store::Entry entry = co_await means_.shelf.open(record);
  auto room = co_await means_.starter.rooms(means_.pool.new_waiter(), entry, how.wait);
  const templates::LoadedSnapshot from = co_await means_.loader.load(entry, how.from_disk, false);
  auto starting = means_.starter.start(std::move(room.front()), id, leases.find(owner, id).settings, from,
                                       record.title(), machine::Memory::own);
  pool::Pool::Grant grant = co_await starting;
  auto waking = means_.take_over(owner, id, std::move(grant), {});
  co_await waking;
  log::info("sandbox woken", {{"sandbox", id}});
  co_return kOk;
}

io::Future<bool> Parking::pause(Owner owner, std::string id) {
  const auto busy = means_.shelf.keep_open();
  const Leases::Turn turn = co_await means_.leases.turn(owner, id, true);
  Lease& lease = means_.leases.find(owner, id);
  if (!lease.paused) lease.last_used = Clock::now();
  const bool saves = lease.terms.detached;
  if (saves) {
    co_await halt_and_save(owner, id, Purpose::checkpoint);
  } else {
    co_await halt(owner, id);
  }
  co_return saves;
}

io::Future<> Parking::wake(Owner owner, std::string id, std::optional<protocol::Resume> how) {
  const auto busy = means_.shelf.keep_open();
  const TimePoint asked = Clock::now();
  const Leases::Turn turn = co_await means_.leases.turn(owner, id, true);
  if (stopping_) throw Failure(Code::shutting_down, "the daemon is shutting down; try again once it is back");
  // Requests that waited for the same wake share its failure, rather than each try again.
  if (const Lease& lease = means_.leases.find(owner, id);
      !how && lease.paused && lease.failed_wake && lease.failed_wake->first >= asked)
    throw Failure(lease.failed_wake->second);
  const protocol::Resume chosen = how.value_or(protocol::Resume());
  try {
    co_await go_on(owner, id, chosen);
  } catch (const Failure& failure) {
    means_.leases.find(owner, id).failed_wake =
        std::make_unique<std::pair<TimePoint, Error>>(Clock::now(), failure.error());
    throw;
  }
  means_.leases.find(owner, id).last_used = Clock::now();
  co_return kOk;
}

io::Future<> Parking::release(Owner owner, std::string id) {
  Lease* lease = means_.leases.lookup(owner, id);
  const bool saved = lease != nullptr && std::exchange(lease->saved, false);
  means_.leases.release(owner, id);
  if (saved) co_await means_.shelf.erase(id);
  co_return kOk;
}

io::Future<> Parking::set_ttl(Owner owner, std::string id, Millis ttl) {
  means_.leases.set_ttl(owner, id, ttl);
  co_return co_await store_terms(means_.leases.find(owner, id));
}

io::Future<> Parking::set_labels(Owner owner, std::string id, protocol::StringMap labels) {
  means_.leases.find(owner, id).terms.labels = std::move(labels);
  co_return co_await store_terms(means_.leases.find(owner, id));
}

io::Future<> Parking::store_terms(const Lease& lease) {
  if (!lease.saved) co_return kOk;
  const store::Record record = sandbox_record(lease);
  co_return co_await means_.shelf.update(record);
}

io::Future<> Parking::set_network(Owner owner, std::string id, protocol::Strings rules) {
  const auto busy = means_.shelf.keep_open();
  const Leases::Turn turn = co_await means_.leases.turn(owner, id, true);
  if (stopping_) throw Failure(Code::shutting_down, "the daemon is shutting down; try again once it is back");
  const protocol::Resume as_it_was;
  co_await go_on(owner, id, as_it_was);
  means_.leases.set_network(means_.leases.find(owner, id), std::move(rules));
  co_return kOk;
}

// A request that is open lives in the daemon too, so its sandbox stays in memory.
bool Parking::is_due(const Lease& lease) const {
  const auto after = lease.paused ? means_.config.parking.paused_after : means_.config.parking.idle_after;
  return after && lease.slot != 0 && elapsed(lease.last_used) >= *after && Clock::now() >= lease.stays_until &&
         !lease.agent->busy();
}

void Parking::tick() {
  ticker_.after(kTick, [this] { tick(); });
  means_.pool.set_shared_memory(means_.loader.tidy());
  std::vector<std::pair<Owner, std::string>> due;
  means_.leases.for_each([&](Lease& lease) {
    if (const pool::Pool::Slot* slot = lease.paused ? nullptr : &means_.pool.leased(lease.slot);
        slot != nullptr && (slot->sandbox->used_network() || lease.agent->busy() || slot->reading.cores > kBusyCores))
      lease.last_used = Clock::now();
    if (!stopping_ && moving_ + due.size() < kMostMoving && lease.hold.expired() && is_due(lease))
      due.emplace_back(lease.owner, lease.id);
  });
  for (const auto& [owner, id] : due) {
    ++moving_;
    park(owner, id, false).then([this](const Status& /*it is logged*/) { --moving_; });
  }
}

io::Future<> Parking::park(Owner owner, std::string id, bool stopping) {
  const auto busy = means_.shelf.keep_open();
  Leases& leases = means_.leases;
  const Leases::Turn turn = co_await leases.turn(owner, id, true);
  if (!stopping && !is_due(leases.find(owner, id))) co_return kOk;
  try {
    co_await halt_and_save(owner, id, stopping ? Purpose::rescue : Purpose::checkpoint);
  } catch (const Failure& failure) {
    leases.find(owner, id).stays_until = Clock::now() + kRetryAfter;
    log::error("cannot move a sandbox to disk", {{"sandbox", id}, {"error", failure.what()}});
    throw;
  }
  leases.detach(leases.find(owner, id),
                {Code::shutting_down,
                 cat("the daemon is shutting down, and sandbox ", id,
                     " has moved to disk; once it is back, `processes` lists the commands that were running")});
  log::info("sandbox moved to disk", {{"sandbox", id}});
  co_return kOk;
}

std::vector<std::pair<Owner, std::string>> Parking::detached(bool only_in_memory) const {
  std::vector<std::pair<Owner, std::string>> found;
  means_.leases.for_each([&](const Lease& lease) {
    if (lease.terms.detached && (lease.slot != 0 || !only_in_memory)) found.emplace_back(lease.owner, lease.id);
  });
  return found;
}

bool Parking::any_unsaved() const {
  bool found = false;
  means_.leases.for_each([&](const Lease& lease) { found = found || (lease.terms.detached && !lease.saved); });
  return found;
}

io::Future<> Parking::let_machines_stop() {
  while (means_.pool.is_stopping_any()) co_await io::sleep(means_.loop, Millis(10));
  co_return kOk;
}

// On gVisor, a connection that has been closed can be in the way for a minute, where the agent cannot see it.
io::Future<> Parking::park_patiently(Owner owner, std::string id, TimePoint deadline) {
  while (true) {
    try {
      co_return co_await park(owner, id, true);
    } catch (const Failure& failure) {
      if (failure.error().code != Code::conflict || Clock::now() > deadline) throw;
    }
    co_await io::sleep(means_.loop, kBetweenRescues);
  }
}

io::Future<> Parking::await_room(uint64_t free_bytes) {
  co_await let_machines_stop();
  for (; Clock::now() < room_deadline_; co_await io::sleep(means_.loop, kTick)) {
    if (const machine::DiskSpace disk = means_.pool.disk().look(); !disk.full && disk.free_bytes >= free_bytes) break;
    if (std::exchange(awaits_room_, true)) continue;
    log::error("waiting for room to save detached sandboxes; free some space, or signal again to give them up",
               {{"folder", means_.config.state_dir},
                {"sandboxes", detached(true).size()},
                {"at_most", format_duration(elapsed(Clock::now(), room_deadline_))}});
  }
  awaits_room_ = false;
  co_return kOk;
}

void Parking::stop_waiting_for_room() {
  if (awaits_room_) room_deadline_ = Clock::now();
}

// All are tried at once, and those that fail again one by one: each machine that ends gives back its disk's space.
io::Future<Parking::Losses> Parking::put_away() {
  stopping_ = true;
  if (!means_.config.parking.on_stop) co_return losses_;
  const auto note = [&](const std::string& id, const Error& error) {
    const bool has_ended = std::ranges::count(detached(false), id, &std::pair<Owner, std::string>::second) == 0;
    // One that was released, or whose time was up, is no loss.
    if (error.code != Code::not_found || !has_ended) losses_[id] = error.message;
  };
  means_.leases.end_attached();
  room_deadline_ = Clock::now() + means_.config.parking.wait_for_room;
  // A guest that waits for the disk could not be paused.
  if (means_.pool.disk().look().full && any_unsaved()) co_await await_room(0);
  std::vector<std::pair<std::string, io::Future<>>> moves;
  for (const auto& [owner, id] : detached(false)) moves.emplace_back(id, park(owner, id, true));
  for (auto& move : moves) {
    try {
      co_await move.second;
    } catch (const Failure& failure) {
      note(move.first, failure.error());
    }
  }
  for (bool short_of_room = true; std::exchange(short_of_room, false);) {
    const machine::DiskSpace before = means_.pool.disk().look();
    const TimePoint patience_ends = Clock::now() + protocol::guest::kLongestUnplug;
    const bool is_last_try = Clock::now() >= room_deadline_;
    for (const auto& left : detached(true)) {
      co_await let_machines_stop();
      losses_.erase(left.second);
      try {
        co_await park_patiently(left.first, left.second, patience_ends);
      } catch (const Failure& failure) {
        note(left.second, failure.error());
        if (failure.error().code == Code::no_space && !is_last_try) {
          short_of_room = true;
        } else {
          means_.leases.end(left.second, "could not be saved when the daemon shut down");
        }
      }
    }
    if (short_of_room) co_await await_room(before.full ? 0 : before.free_bytes + machine::kLeastFreeDisk);
  }
  co_return losses_;
}

}  // namespace sandpool::sandboxes
