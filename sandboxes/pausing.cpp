// The part of a sandbox that pauses, moves to disk and wakes.
#include "core/logs/log.h"
#include "sandboxes/sandbox.h"

namespace sandpool::sandboxes {

using Purpose = machine::Saver::Purpose;

io::Task<bool> Sandbox::pause() {
  const auto inside = co_await operations_.enter();
  const Turn turn = co_await take_turn(Calls::wait);
  if (state_ == State::running) note_use();
  const io::Task<> halted = info_.terms.detached ? halt_and_store(Purpose::checkpoint) : halt();
  co_await halted;
  co_return info_.terms.detached;
}

io::Task<> Sandbox::halt() {
  if (state_ != State::running) co_return;
  const std::shared_ptr<machine::Machine> machine = lease_->machine;
  co_await machine->flush_volumes().result();  // it may end without waking
  co_await machine->rest();
  Status held = co_await machine->hold_processes().result();  // it may be saved or copied while it is paused
  if (!shared_.stopping) held.value();  // at a stop it would be lost; its agent makes up for this when it starts again
  co_await machine->pause();
  change(Event::paused);
}

io::Task<> Sandbox::store_copy(Purpose purpose) {
  co_await halt();
  const machine::Saver::Saved saved = co_await capture(purpose);
  change(Event::stored);
  const store::Record record = own_record();
  Result<store::Record> stored = co_await shared_.store.put(record, saved.manifest).result();
  if (!stored.ok()) change(Event::copy_gone);
  stored.value();
  failed_trial_ = saved.failed_trial;
}

io::Task<> Sandbox::halt_and_store(Purpose purpose) {
  if (has_copy(state_)) co_return;
  // Before the guest is asked to write its files out, which would hold it up until there is room.
  shared_.saver.require_room(purpose);
  const bool stays_paused = state_ == State::paused || purpose == Purpose::rescue;
  Status stored = co_await store_copy(purpose).result();
  const protocol::Resume as_it_was;
  if (!stored.ok() && !stays_paused) co_await resume_in_turn(as_it_was);
  stored.value();
}

io::Task<> Sandbox::move_to_disk(Purpose purpose, std::function<bool()> is_due) {
  const auto inside = co_await operations_.enter();
  const Turn turn = co_await take_turn(Calls::wait);
  if (!is_due()) co_return;
  Status stored = co_await halt_and_store(purpose).result();
  if (!stored.ok()) {
    last_failed_move_ = Clock::now();
    log::error("cannot move a sandbox to disk", {{"sandbox", id()}, {"error", stored.error().message}});
    throw Failure(stored.error());
  }
  change(Event::unloaded);
  // A sandbox with open requests moves only when the daemon stops.
  drop_machine({Code::shutting_down,
                cat("the daemon is shutting down, and sandbox ", id(),
                    " has moved to disk; once it is back, `processes` lists the commands that were running")});
  log::info("sandbox moved to disk", {{"sandbox", id()}});
}

io::Task<> Sandbox::wake(std::optional<protocol::Resume> how) {
  const auto inside = co_await operations_.enter();
  const TimePoint asked = Clock::now();
  const Turn turn = co_await take_turn(Calls::wait);
  refuse_if_stopping();
  // Requests that waited for the same wake share its failure, rather than each try again.
  if (!how && state_ != State::running && failed_wake_ && failed_wake_->first >= asked)
    throw Failure(failed_wake_->second);
  const protocol::Resume chosen = how.value_or(protocol::Resume());
  Status woken = co_await resume_in_turn(chosen).result();
  if (!woken.ok()) failed_wake_.emplace(Clock::now(), woken.error());
  woken.value();
  note_use();
}

io::Task<> Sandbox::resume_in_turn(protocol::Resume how) {
  if (state_ == State::on_disk) {
    const store::Record copy = own_record();
    const store::Entry entry = co_await shared_.store.open(copy);
    const Provisioner::FromSaved source{entry, info_.settings, machine::Memory::own, how.from_disk};
    const Error no_old_machine;
    co_await replace_machine(source, how.wait, no_old_machine);
    co_return log::info("sandbox woken", {{"sandbox", id()}});
  }
  if (state_ == State::saved) {
    co_await shared_.store.erase(id());
    change(Event::copy_gone);
  }
  require_live();
  if (state_ == State::running) co_return;
  co_await lease_->machine->resume();
  change(Event::resumed);
}

io::Task<> Sandbox::set_network(protocol::Strings rules, std::optional<protocol::HeaderRules> headers) {
  const auto inside = co_await operations_.enter();
  const Turn turn = co_await take_turn(Calls::wait);
  refuse_if_stopping();
  if (!headers) headers = info_.terms.headers;
  if (network::needs_authority(rules, secrets(), headers)) co_await shared_.secrets.make_authority(info_.owner);
  const protocol::Resume as_it_was;
  co_await resume_in_turn(as_it_was);
  info_.terms.headers = std::move(headers);
  connect_network(lease_.value(), rules);
  info_.terms.network = std::move(rules);
  update_journal();
}

void Sandbox::refuse_if_stopping() const {
  if (shared_.stopping) throw Failure(Code::shutting_down, "the daemon is shutting down; try again once it is back");
}

}  // namespace sandpool::sandboxes
