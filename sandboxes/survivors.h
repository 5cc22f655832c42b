// What has outlived the last daemon, read and set in order before anything is taken over or destroyed.
#pragma once

#include <set>

#include "machine/survivor.h"
#include "sandboxes/journal.h"

namespace sandpool::sandboxes {

struct SurvivingMachine {
  supervisor::Survivor process;
  vmm::VmmLabel vmm;
  machine::MachineLabel machine;
  JournalContents journal;
  std::optional<Error> fault;  ///< Then it is only fit to be destroyed, and has at most its name.
  store::Pin origin;           ///< Once the store is open, if its origin is there.
  store::Pin workspace;        ///< Likewise.
};

/// All of this blocks.
class Survivors {
 public:
  /// It changes nothing, so the daemon may still fail to start.
  explicit Survivors(supervisor::Supervisor& supervisor);

  /// Those of the machines, by their last part.
  std::set<std::string> folders() const;
  /// For the store, before it removes what its catalogue does not name.
  void pin_manifests(const store::Store::Pinner& pin);

  std::vector<SurvivingMachine> machines;
  /// Network helpers and the first processes of fork servers' namespaces, by their ids.
  std::map<pid_t, supervisor::Survivor> others;
};

}  // namespace sandpool::sandboxes
