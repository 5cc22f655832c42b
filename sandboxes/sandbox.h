// One sandbox, from its acquire to its end: its state, its machine if it has one, its terms, and all that is done to
// it.
#pragma once

#include "config/quotas.h"
#include "machine/saver.h"
#include "network/secrets.h"
#include "protocol/ops/checkpoints.h"
#include "sandboxes/journal.h"
#include "sandboxes/life.h"
#include "sandboxes/provisioner.h"

namespace sandpool::sandboxes {

/// Stands for the connection that a sandbox ends with.
using HolderId = uint64_t;
/// Its connection ended with an earlier daemon, and it waits for its owner to reclaim it.
inline constexpr HolderId kNoHolder = 0;

/// Whoever works with a sandbox keeps a handle to it, and never looks its id up again. Its operations take turns, in
/// the order of their arrival. Its end takes no turn: it cancels them all.
class Sandbox : public std::enable_shared_from_this<Sandbox> {
 public:
  static constexpr size_t kMostWaiting = 8192;

  /// What all sandboxes of a daemon share.
  struct Shared {
    io::Loop& loop;
    Provisioner& provisioner;
    machine::Saver& saver;
    store::AsyncStore& store;
    network::HostNetwork& network;
    network::Secrets& secrets;
    supervisor::Supervisor& supervisor;
    QuotaCounter quota;
    /// `how` completes "sandbox X ...".
    std::function<void(Sandbox&, std::string_view how)> on_ended;
    io::Semaphore rejoins;
    JournalWriter journal;
    /// The daemon is saving its sandboxes, so none may wake.
    bool stopping = false;
  };

  struct Info {
    std::string id;
    Owner owner;
    HolderId holder = kNoHolder;
    protocol::Acquire terms;
    bool one_shot = false;  ///< It belongs to one `run`, and is never handed to another request.
    bool warm = false;
    TimePoint began;
    TimePoint expires;
    std::string parent;   ///< The checkpoint that it last took or came from.
    std::string copy_of;  ///< The sandbox that it was forked from, for the audit log.
    io::Permit quota;
    /// The names that its guest has looked up. They outlast its machine, whose programs may remember them.
    std::shared_ptr<network::DnsHistory> dns;
    // These follow its machine.
    std::shared_ptr<const TemplateConfig> settings;
    std::string isolation;
    Size size;                                   ///< All 0 until it has had a machine of this daemon's.
    std::vector<workspaces::VolumeUse> volumes;  ///< It keeps them while it is on disk.
    std::vector<protocol::Preview> previews;
  };

  struct Checkpoint {
    store::Record record;
    std::chrono::microseconds pause{0};
  };

  /// One that is running, and has the name of its machine. Throws Failure if that has died.
  static std::shared_ptr<Sandbox> create(Shared& shared, Info info, pool::Lease lease);
  /// One that an earlier daemon left on disk.
  static std::shared_ptr<Sandbox> recover(Shared& shared, const store::Record& record);
  /// One that has outlived an earlier daemon. Requests to its guest wait until that has answered.
  static std::shared_ptr<Sandbox> take_over(Shared& shared, const JournalEntry& entry, pool::Lease lease,
                                            machine::Machine::Past past, bool has_copy);
  /// Only for those three.
  Sandbox(Shared& shared, Info info, State state);

  const Info& info() const { return info_; }
  const std::string& id() const { return info_.id; }
  State state() const { return state_; }
  /// Throws the error that says how it ended, if it has.
  void require_live() const;
  const std::optional<Error>& ending() const { return operations_.closed(); }
  bool was_lost() const { return was_lost_; }
  /// It has ended only for this daemon.
  bool is_left_on_disk() const { return is_left_on_disk_; }

  /// Null while it is on disk, and after its end. So are its timings.
  machine::Machine* machine() const { return lease_ ? lease_->machine.get() : nullptr; }
  std::shared_ptr<pool::Timings> timings() const { return lease_ ? lease_->timings : nullptr; }
  /// Otherwise a request to its guest must `wake` it first.
  bool takes_calls() const { return state_ == State::running && call_blockers_ == 0; }
  bool blocks_calls() const { return call_blockers_ > 0; }
  /// Fills in what a request leaves out: first from its terms, then from its template.
  void apply_defaults(protocol::Actor& actor) const;
  void apply_defaults(protocol::Command& command) const;
  const protocol::Strings& rules() const {
    return info_.terms.network ? *info_.terms.network : info_.settings->network;
  }
  const protocol::Strings& secrets() const {
    return info_.terms.secrets ? *info_.terms.secrets : info_.settings->secrets;
  }
  /// Since this daemon has had it.
  network::Traffic traffic() const { return traffic_ ? *traffic_ : network::Traffic(); }
  /// Null unless it has had a network.
  const std::shared_ptr<network::RefusalLog>& refusals() const { return refusals_; }

  void note_use() { last_used_ = Clock::now(); }
  TimePoint last_used() const { return last_used_; }
  TimePoint last_failed_move() const { return last_failed_move_; }

  // These take no turn. Each takes effect at once, and a task ends when the store knows of it.
  void set_holder(HolderId holder) { info_.holder = holder; }
  void set_parent(std::string checkpoint);
  io::Task<> set_expiry(TimePoint expires);
  io::Task<> set_labels(protocol::StringMap labels);
  io::Task<> set_previews(std::vector<protocol::Preview> previews);
  /// Does nothing if it has ended already. `how` completes "sandbox X ...".
  void end(std::string_view how, Event event = Event::released);
  /// Ends when its volumes have all that it wrote.
  io::Task<> release(std::string how = "was released");

  // checkpoints.cpp
  io::Task<Checkpoint> checkpoint(protocol::TakeCheckpoint naming);
  /// If it fails, the sandbox is as it was.
  io::Task<> restore(protocol::Restore request);
  /// All of the copies, or none. They are not yet among the daemon's sandboxes.
  io::Task<std::vector<std::shared_ptr<Sandbox>>> fork(protocol::Fork request);

  // pausing.cpp
  /// Gives whether it is detached, and so has been saved too. If that fails, the sandbox is as it was.
  io::Task<bool> pause();
  /// Does nothing but wait for its turn if it is running. `how` is for an explicit `resume`.
  io::Task<> wake(std::optional<protocol::Resume> how = {});
  /// Likewise, but it goes on waking if the caller gives up.
  io::Task<> wake_regardless() { return operations_.shield(wake()); }
  /// It wakes first, and its connections are cut.
  io::Task<> set_network(protocol::Strings rules, std::optional<protocol::HeaderRules> headers);
  /// Saves it and gives up its machine, if `is_due` still holds in its turn.
  io::Task<> move_to_disk(machine::Saver::Purpose purpose, std::function<bool()> is_due);
  /// Its copy was stored in a rescue, although that did not start in a trial.
  bool failed_trial() const { return failed_trial_; }

 private:
  /// Whether requests to the guest wait, from when a turn is asked for until its end.
  enum class Calls { pass, wait };
  /// The right to change the sandbox's machine. It keeps the sandbox too.
  using Turn = std::shared_ptr<void>;

  io::Task<Turn> take_turn(Calls calls);
  /// Follows the table. Throws if the sandbox has ended.
  void change(Event event);
  void finish(Event event, std::string_view how, const Error& for_later_requests, const Error& for_open_calls);
  void on_machine_lost(const Error& error);
  /// Destroys any machine that it had with `why`. Throws Failure if the new one has died.
  void adopt(pool::Lease lease, const Error& why = {});
  /// Takes the lease, and what follows from its machine.
  void hold(pool::Lease lease);
  /// Those that it had with an earlier daemon.
  void take_volumes_again();
  void drop_machine(const Error& why);
  void connect_network(const pool::Lease& lease, const protocol::Strings& rules,
                       network::SurvivingHelpers survived = {});
  /// What any entry that is made of it starts as.
  store::Record new_record(std::string_view kind, std::string id) const;
  /// The entry for its copy.
  store::Record own_record() const;
  /// Its journal, and the entry for its copy.
  io::Task<> update_records();

  // journalling.cpp
  /// `is_first` promises that the machine's journal is blank.
  void write_journal(const pool::Lease& lease, bool paused, bool is_first = false);
  void update_journal();
  io::Task<> rejoin(machine::Machine::Past past);

  // The caller has its turn.
  io::Task<machine::Saver::Saved> capture(machine::Saver::Purpose purpose = machine::Saver::Purpose::checkpoint);
  io::Task<> replace_machine(Provisioner::FromSaved source, std::optional<Millis> wait, Error why);
  /// Ends its machine, which must then be replaced.
  io::Task<> stop_writing(Error why);
  io::Task<> halt();
  io::Task<> store_copy(machine::Saver::Purpose purpose);
  io::Task<> halt_and_store(machine::Saver::Purpose purpose);
  io::Task<> resume_in_turn(protocol::Resume how);
  void refuse_if_stopping() const;

  Shared& shared_;
  Info info_;
  State state_;
  std::optional<pool::Lease> lease_;
  std::shared_ptr<network::RefusalLog> refusals_;
  std::shared_ptr<network::Traffic> traffic_;
  bool trusts_proxy_ = false;
  size_t call_blockers_ = 0;
  bool was_lost_ = false;
  bool is_left_on_disk_ = false;
  bool failed_trial_ = false;
  TimePoint last_used_;
  TimePoint last_failed_move_;
  std::optional<std::pair<TimePoint, Error>> failed_wake_;
  std::optional<io::Task<>> erasure_;  ///< Of its copy, at its end.
  std::optional<io::Task<io::Permit>> awaited_rejoin_;
  io::Semaphore turns_;
  io::Gate operations_;
};

/// Whether a sandbox with those terms needs its owner's authority, which is still to be made.
bool lacks_authority(const network::Secrets& secrets, const Owner& owner, const protocol::Acquire& terms,
                     const TemplateConfig& settings);

}  // namespace sandpool::sandboxes
