#include "sandboxes/recovery.h"

#include <filesystem>

#include "core/logs/audit.h"
#include "core/logs/log.h"
#include "core/paths.h"

namespace sandpool::sandboxes {

void Recovery::run(Survivors survivors) {
  for (const store::Record* record : store_.list(store::kSandbox)) stored_[record->id] = record;
  others_ = std::move(survivors.others);
  for (const auto& [pid, process] : others_) {
    if (process.kind == network::Helper::kKind || process.kind == network::Proxy::kKind)
      helpers_.emplace(process.needs, pid);
  }
  for (const auto& [id, survivor] : choose_machines(survivors.machines)) {
    try {
      take_over(*survivor);
    } catch (const std::exception& exception) {
      survivor->fault = to_error(exception);
    }
  }
  if (sandboxes_.count() > 0) log::info("sandboxes taken over", {{"count", sandboxes_.count()}});
  destroy_the_rest(survivors.machines);
  recover_stored();
  report_vanished();
}

// A sandbox has a second machine for a moment as it is rolled back or woken. Nobody has been told of that one yet.
std::map<std::string, SurvivingMachine*> Recovery::choose_machines(std::vector<SurvivingMachine>& machines) {
  std::map<std::string, SurvivingMachine*> chosen;
  std::set<std::string> left_out;
  for (SurvivingMachine& one : machines) {
    const JournalEntry& entry = one.journal.entry;
    if (one.fault || entry.ending) left_out.insert(one.machine.name);
    if (one.fault) continue;
    const Owner owner{static_cast<uint32_t>(entry.uid), entry.tenant.value_or("")};
    if (entry.ending && !endings_.find(owner, entry.id))
      endings_.add(entry.id, owner, {code_from_name(entry.ending_code.value_or("")), *entry.ending});
    if (stored_.contains(entry.id) && !entry.paused) continue;  // it never runs while the store has a copy
    SurvivingMachine*& best = chosen[entry.id];
    if (best == nullptr || best->journal.entry.written < entry.written) best = &one;
  }
  std::erase_if(chosen, [&](const auto& entry) { return left_out.contains(entry.first); });
  return chosen;
}

void Recovery::take_over(SurvivingMachine& survivor) {
  const JournalEntry& entry = survivor.journal.entry;
  const Owner owner{static_cast<uint32_t>(entry.uid), entry.tenant.value_or("")};
  const auto origin = origin_of(survivor);
  for (const store::Pin& manifest : {survivor.origin, survivor.workspace}) {
    if (manifest) store_.blocking().claim(owner, manifest);
  }
  const auto home = templates_.home_of(owner, survivor.journal.settings->name);
  vmm::SurvivingVmm vmm{survivor.process.pid, survivor.vmm, std::move(survivor.process.files),
                        family_of(survivor.process)};
  pool::Lease lease = pool_.take_over(*home, entry.id, origin, std::move(vmm));
  taken_processes_.insert(survivor.process.pid);
  taken_cgroups_.insert(survivor.vmm.cgroup.folders.begin(), survivor.vmm.cgroup.folders.end());
  lease.settings = survivor.journal.settings;
  // The pause of a detached sandbox has not happened until its copy is stored.
  const bool paused = entry.paused && (stored_.contains(entry.id) || !entry.terms.detached);
  const machine::Machine::Past past{survivor.machine.batching,
                                    paused,
                                    entry.resolved.has_value(),
                                    survivor.workspace,
                                    {helper_of<network::Helper>(survivor), helper_of<network::Proxy>(survivor)}};
  sandboxes_.add_recovered(
      Sandbox::take_over(sandboxes_.shared(), entry, std::move(lease), past, stored_.contains(entry.id)));
}

std::shared_ptr<const machine::Origin> Recovery::origin_of(const SurvivingMachine& survivor) {
  auto& origin = origins_[survivor.machine.origin];
  if (!origin)
    origin = loader_.take_over(machine::origin_of(survivor.machine, survivor.process.files, survivor.origin));
  return origin;
}

std::shared_ptr<void> Recovery::family_of(const supervisor::Survivor& clone) {
  const auto first = others_.find(clone.needs);
  if (first == others_.end()) return nullptr;
  auto& family = families_[clone.needs];
  if (family) return family;
  family = std::make_shared<jail::forks::Family>(jail_, first->second, supervisor_);
  taken_processes_.insert(clone.needs);
  taken_cgroups_.insert(family->cgroup().paths().folders.begin(), family->cgroup().paths().folders.end());
  return family;
}

// One that was started under other rules may have connections that the present ones forbid.
template <class Kind>
std::shared_ptr<Kind> Recovery::helper_of(const SurvivingMachine& survivor) {
  const protocol::Strings& rules = survivor.journal.entry.terms.network.value_or(survivor.journal.settings->network);
  for (auto [next, end] = helpers_.equal_range(survivor.process.pid); next != end; ++next) {
    const supervisor::Survivor& process = others_.at(next->second);
    const auto label = supervisor::from_label<network::HelperLabel>(process.label);
    if (process.kind != Kind::kKind || label.version != network::kHelpersVersion || label.rules != rules) continue;
    auto helper = sandboxes_.shared().network.take_over<Kind>(supervisor_, process);
    taken_processes_.insert(process.pid);
    taken_cgroups_.insert(helper->cgroup->paths().folders.begin(), helper->cgroup->paths().folders.end());
    return helper;
  }
  return nullptr;
}

// A PID namespace's first process ends only after all the others, so the machines go first.
void Recovery::destroy_the_rest(const std::vector<SurvivingMachine>& machines) {
  for (const SurvivingMachine& one : machines) {
    if (one.fault) {
      log::error("a sandbox's machine cannot be taken over, and is destroyed",
                 {{"sandbox", one.machine.name}, {"why", one.fault->message}});
      faults_[one.machine.name] = one.fault->message;
    }
    if (taken_processes_.contains(one.process.pid)) continue;
    end_process(one.process.pid);
    if (is_sandbox_id(base_name(one.vmm.folder)))
      const io::OwnedFolder gone(one.vmm.folder, io::OwnedFolder::Existing());
  }
  for (const auto& [pid, process] : others_) {
    if (!taken_processes_.contains(pid)) end_process(pid);
  }
  for (const std::string& start : jail_.cgroups_of(supervisor_.pid())) {
    std::error_code unreadable;
    for (const auto& entry : std::filesystem::directory_iterator(parent_path(start), unreadable)) {
      if (entry.path().string().starts_with(start) && !taken_cgroups_.contains(entry.path()))
        jail::remove_cgroup(entry.path());
    }
  }
}

// One whose takeover failed halfway may have been ended already.
void Recovery::end_process(pid_t pid) {
  io::contain([&] { supervisor_.take_over(pid).reset(); });
}

void Recovery::recover_stored() {
  for (const auto& [id, listed] : stored_) {
    if (sandboxes_.lookup(listed->owner, id)) continue;
    store::Record record = *listed;
    if (record.damaged) {  // it is kept, so that its owner hears of that and decides
      record.context.terms.detached = true;
      record.context.user = TemplateConfig().user;
      record.created_ms = wall_clock().count();
      record.expires_ms = (wall_clock() + kLongestDuration).count();
    }
    sandboxes_.add_recovered(Sandbox::recover(sandboxes_.shared(), record));
  }
}

void Recovery::report_vanished() {
  const std::map<std::string, Owner> unfinished = endings_.take_unfinished();
  for (const Sandboxes::Handle& sandbox : sandboxes_.all()) {
    if (!unfinished.contains(sandbox->id())) endings_.note_live(sandbox->id(), sandbox->info().owner);
  }
  for (const auto& [id, owner] : unfinished) {
    if (sandboxes_.lookup(owner, id) || endings_.find(owner, id)) continue;
    audit::record("lease_ended", owner, {{"sandbox", id}, {"how", "was found to be lost"}});
    const auto fault = faults_.find(id);
    const std::string why = fault != faults_.end()
                                ? fault->second
                                : "it ended while no daemon was running: the host restarted, the supervisor was "
                                  "killed, or no daemon came within limits.downtime";
    endings_.add(
        id, owner,
        with_time({Code::not_found, cat("sandbox ", id, " was found to be lost; acquire another. The cause: ", why)}));
  }
}

}  // namespace sandpool::sandboxes
