// The part of the pool that takes a machine through its phases, and gives the CPU to those that callers wait for.
#include "core/ids.h"
#include "core/logs/log.h"
#include "machine/survivor.h"
#include "pool/pool.h"

namespace sandpool::pool {
namespace {

/// For this long after a miss, callers count as outrunning the refill. Priming then costs more than it saves, unless
/// it translates code that the caller's command would need anyway.
constexpr Millis kOutrunFor{1000};

machine::Script script_for(const templates::Template& of, bool from_fork_server) {
  const TemplateConfig& settings = *of.settings;
  // A tenant may have removed anything from the checkpoint behind a template of its own, and an image need have no
  // shell.
  if (!from_fork_server) return machine::prime_script(settings, of.owner || settings.source.has_files());
  // Its server has run the template's own commands. The usual ones make it copy the pages that any command changes.
  return machine::rehearsal_script(settings, settings.prime.empty() ? settings.prime : TemplateConfig().prime, false);
}

}  // namespace

void Pool::launch(size_t pool, SlotId slot, const std::string& name, const machine::LoadedSnapshot& from,
                  const vmm::Snapshot* fork_server, std::vector<vmm::VolumeFile> volumes) {
  // A sandbox that is rolled back has two machines for a moment.
  const std::string folder = cat(folder_, "/", state_.is_requested(slot) ? new_sandbox_id() : name);
  vmm::Runtime lasting = runtime();
  lasting.volumes = std::move(volumes);
  lasting.belongings = std::bind_front(machine::belongings_of, name, config_.batching, from.origin);
  const auto restore = [&](vmm::Vmm::OnExit on_exit) {
    return (fork_server != nullptr ? *fork_server : *from.snapshot).restore(lasting, folder, std::move(on_exit));
  };
  add_machine(pool, slot, name, restore, from.origin);
  yield_cpu(slot, !state_.is_requested(slot));
}

void Pool::add_machine(size_t pool, SlotId slot, const std::string& name, const machine::Machine::MakeVmm& make_vmm,
                       std::shared_ptr<const machine::Origin> origin) {
  const machine::Machine::Events events{[this, slot](const std::string& why) { lose(slot, why); },
                                        [this] { return disk_.look().full; }};
  slots_[slot] = {pool,
                  std::make_shared<machine::Machine>(loop_, name, config_.limits, make_vmm, events, std::move(origin)),
                  pools_[pool].of->settings};
}

io::Task<> Pool::start(SlotId slot, machine::Memory memory, std::function<io::Task<>()> before_processes) {
  Slot& starting = slots_.at(slot);
  starting.started = Clock::now();
  const machine::Machine::StartOptions options{
      config_.batching, memory, starting.settings->after_copy, {}, std::move(before_processes)};
  co_await starting.machine->start(options);
  log::debug("sandbox restored", {{"sandbox", starting.machine->name()}, {"ms", elapsed(starting.started).count()}});
  pools_[starting.pool].timings->restore.add(Clock::now() - starting.started);
  starting.machine->reset_reading();
  state_.started(slot);
  settle();
}

io::Task<> Pool::prime(SlotId slot) {
  Slot& priming = slots_.at(slot);
  const templates::Template& of = *pools_[priming.pool].of;
  const bool from_fork_server = priming.machine->vmm().from_fork_server();
  const bool translates = !from_fork_server && of.isolation == "emulated";
  if (translates || Clock::now() >= pools_[priming.pool].last_miss + kOutrunFor) {
    priming_cut_short_[slot] = false;
    co_await priming.machine->run(script_for(of, from_fork_server));
  }
  priming.machine->reset_reading();
  if (const auto cut_short = priming_cut_short_.extract(slot); cut_short && !cut_short.mapped())
    state_.measured(priming.pool, elapsed(priming.started), priming.machine->reading().usage.memory);
  yield_cpu(slot, false);  // now, so that a warm acquire need not
  state_.primed(slot);
  settle();
}

// A machine that fails has been lost already. If it is the daemon that failed, the slot would be taken for good.
io::Task<> Pool::or_lose(SlotId slot, io::Task<> step) {
  const Status status = co_await step.result();
  if (status.ok() || !slots_.contains(slot)) co_return;
  if (const Phase phase = state_.phase(slot); phase == Phase::starting || phase == Phase::priming)
    lose(slot, status.error().message);
}

io::Task<> Pool::stop(SlotId slot) {
  if (const auto found = slots_.find(slot); found != slots_.end()) {  // or else it was never launched
    Slot& stopping = found->second;
    add_traffic(pools_[stopping.pool].past_traffic, *stopping.machine);
    priming_cut_short_.erase(slot);
    yield_cpu(slot, !shutting_down_);
    co_await stopping.machine->stop(stopping.ending);
    slots_.erase(slot);
    yielding_.erase(slot);
  }
  state_.stopped(slot);
  machine_stopped_.notify_all(kOk);
  settle();
}

void Pool::lose(SlotId slot, const std::string& reason) {
  Slot& lost = slots_.at(slot);
  const std::string& name = lost.machine->name();
  const bool requested = state_.is_requested(slot);
  log::warning(requested ? "sandbox did not start" : "sandbox lost",
               {{"sandbox", name}, {"template", pools_[lost.pool].of->name()}, {"reason", reason}});
  lost.ending = {Code::sandbox_lost,
                 requested ? reason : cat("sandbox ", name, " is lost; acquire another. The cause: ", reason)};
  lost.machine->set_writes_volume(false);  // it gets no more time
  const bool was_leased = state_.is_leased(slot);
  state_.failed(slot, reason, Clock::now());
  if (was_leased && lost.on_lost) lost.on_lost(lost.ending);
  settle();
}

void Pool::yield_cpu(SlotId slot, bool yielding) {
  yielding = yielding && !anybody_waits();
  slots_.at(slot).machine->vmm().yield_cpu(yielding);
  yielding ? void(yielding_[slot] = Clock::now()) : void(yielding_.erase(slot));
}

bool Pool::anybody_waits() const {
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (state_.counts(pool).waiting > 0) return true;
  }
  return false;
}

// Starts and workers are shared by all pools, so a caller may be waiting behind any machine.
void Pool::hurry() {
  while (!yielding_.empty()) yield_cpu(SlotId{yielding_.begin()->first}, false);
  std::vector<uint32_t> promised(pools_.size());
  for (auto& [id, cut_short] : priming_cut_short_) {
    const Slot& slot = slots_.at(id);
    const PoolCounts& counts = state_.counts(slot.pool);
    if (counts.in(Phase::starting) + promised[slot.pool]++ >= counts.waiting) continue;
    slot.machine->cut_script_short();
    cut_short = true;
  }
}

}  // namespace sandpool::pool
