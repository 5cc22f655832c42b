#include "sandboxes/survivors.h"

#include "core/paths.h"

namespace sandpool::sandboxes {

Survivors::Survivors(supervisor::Supervisor& supervisor) {
  for (supervisor::Survivor& process : supervisor.survivors()) {
    if (process.kind != vmm::kVmmKind) {
      others[process.pid] = std::move(process);
      continue;
    }
    SurvivingMachine& one = machines.emplace_back(SurvivingMachine{std::move(process)});
    try {
      one.vmm = supervisor::from_label<vmm::VmmLabel>(one.process.label);
      one.machine = supervisor::from_label<machine::MachineLabel>(one.vmm.owners.data);
      one.journal = read_journal(*one.process.files.at(std::string(supervisor::kJournalFile)));
      if (one.journal.entry.id != one.machine.name) throw Failure(Code::corrupt, "its journal is another sandbox's");
    } catch (const std::exception& exception) {
      one.fault = to_error(exception);
    }
  }
}

std::set<std::string> Survivors::folders() const {
  std::set<std::string> names;
  for (const SurvivingMachine& one : machines) names.insert(base_name(one.vmm.folder));
  return names;
}

void Survivors::pin_manifests(const store::Store::Pinner& pin) {
  std::map<std::string, store::Pin> origins;
  for (SurvivingMachine& one : machines) {
    if (one.fault) continue;
    try {
      if (!origins.contains(one.machine.origin)) {
        auto manifest = machine::manifest_in(one.process.files);
        origins[one.machine.origin] = manifest ? pin(std::move(*manifest)) : nullptr;
      }
      one.origin = origins[one.machine.origin];
      if (const auto& bytes = one.journal.entry.workspace) one.workspace = pin(store::decode_manifest(bytes->data));
    } catch (const Failure& failure) {
      one.fault = failure.error();
    }
  }
}

}  // namespace sandpool::sandboxes
