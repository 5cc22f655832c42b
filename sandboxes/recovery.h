// A daemon's start: it takes over each sandbox that the last one left running or on disk, and destroys the rest.
#pragma once

#include "jail/forks/family.h"
#include "sandboxes/sandboxes.h"
#include "sandboxes/survivors.h"

namespace sandpool::sandboxes {

/// It blocks, but waits for no guest. Each sandbox meets its guest again in a turn of its own.
class Recovery {
 public:
  Recovery(Sandboxes& sandboxes, Endings& endings, const templates::Registry& templates, pool::Pool& pool,
           machine::Loader& loader, store::AsyncStore& store, const jail::Jail& jail,
           supervisor::Supervisor& supervisor)
      : sandboxes_(sandboxes),
        endings_(endings),
        templates_(templates),
        pool_(pool),
        loader_(loader),
        store_(store),
        jail_(jail),
        supervisor_(supervisor) {}

  /// Once, before any new machine has been launched.
  void run(Survivors survivors);

 private:
  /// By id, the machine that each sandbox is to go on with.
  std::map<std::string, SurvivingMachine*> choose_machines(std::vector<SurvivingMachine>& machines);
  void take_over(SurvivingMachine& survivor);
  std::shared_ptr<const machine::Origin> origin_of(const SurvivingMachine& survivor);
  std::shared_ptr<void> family_of(const supervisor::Survivor& clone);
  template <class Kind>
  std::shared_ptr<Kind> helper_of(const SurvivingMachine& survivor);
  void end_process(pid_t pid);
  void recover_stored();
  void destroy_the_rest(const std::vector<SurvivingMachine>& machines);
  void report_vanished();

  Sandboxes& sandboxes_;
  Endings& endings_;
  const templates::Registry& templates_;
  pool::Pool& pool_;
  machine::Loader& loader_;
  store::AsyncStore& store_;
  const jail::Jail& jail_;
  supervisor::Supervisor& supervisor_;

  std::map<std::string, const store::Record*> stored_;
  std::map<pid_t, supervisor::Survivor> others_;
  std::multimap<pid_t, pid_t> helpers_;  ///< By their machines' processes.
  std::map<std::string, std::shared_ptr<const machine::Origin>> origins_;
  std::map<pid_t, std::shared_ptr<jail::forks::Family>> families_;
  std::set<pid_t> taken_processes_;
  std::set<std::string> taken_cgroups_;
  std::map<std::string, std::string> faults_;  ///< By id, why a sandbox's machine was given up.
};

}  // namespace sandpool::sandboxes
