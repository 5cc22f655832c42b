// What all back ends' VMMs share: a folder and a process, from their launch on a worker to their removal on one.
#pragma once

#include "io/child.h"
#include "io/files.h"
#include "io/gate.h"
#include "vmm/guest_memory.h"
#include "vmm/vmm.h"

namespace sandpool::vmm {

class VmmProcess : public Vmm {
 public:
  struct Started {
    std::shared_ptr<void> support;  ///< It is kept for longer than the child.
    std::unique_ptr<io::Child> child;
    pid_t needs = 0;  ///< The process behind `support`, if there is one.
  };

  struct ProcessSpec {
    std::vector<std::string> argv;
    jail::Confinement confinement;  ///< Only a benchmark's peer has no jail.
    std::vector<std::string> env;
    /// The process's descriptors, by number. Where stdout and stderr are left out, they are the console.
    std::map<int, Fd> files;
    /// The daemon's ends, of those that the back end has.
    Fd control;
    Fd channel;
    /// From `Prepare`: what the lane starts with, if anything. After `make_lane`: the lane.
    Fd lane;
    MappedFile memory;
    Fd root;  ///< For the clones of a fork server, whose own descriptor could lead anywhere by then.
    /// Files in memory that the VMM writes to. Its own descriptors for them could lead anywhere by now.
    std::shared_ptr<Fd> dump;
    std::shared_ptr<Fd> discard;
    /// Those that a later daemon needs, beyond the console, the lane and the two above.
    supervisor::Files kept;
    bool from_fork_server = false;
    /// In place of the jail's own start.
    std::function<Started(const io::Invocation&, const jail::Cgroup&)> start;

    /// Returns the process's descriptor for it.
    Fd make_lane();
    /// Likewise, for `dump` or `discard`.
    static Fd make_output(std::shared_ptr<Fd>& kept, std::string_view name);
  };
  /// Runs on a worker, and puts the machine's files in its folder.
  using Prepare = std::function<ProcessSpec(const io::OwnedFolder&)>;

  io::Task<> start() override;
  void yield_cpu(bool yielding) override;
  Fd take_lane() override { return std::move(process_spec().lane); }
  Fd connect() override;
  io::Task<> pause() override { return change_to(true); }
  io::Task<> resume() override { return change_to(false); }
  io::Task<> insert_workspace(io::Workers& workers, std::string image) override;
  void limit_cpu(uint64_t percent) override;
  std::string scratch_file() const override;
  store::PartReader read_ahead() override;
  io::Task<store::PartReader> freeze() override;
  io::Task<> stop() override;
  std::string last_words() override;
  std::shared_ptr<Fd> journal() const override { return journal_; }
  std::span<char> journal_page() const override { return {journal_page_.get(), journal_page_ ? kPageSize : 0}; }
  int child_pid() const override { return pid_; }
  int pid() const override { return pid_; }

 protected:
  /// `name` is the VMM's, for errors.
  VmmProcess(Runtime runtime, std::string_view name, std::string folder, OnExit on_exit);

  /// Once. `on_launched` follows, and then `run` when the VMM has been started. Both may throw Failure.
  void launch(Prepare prepare) { launch_ = launch_on_worker(std::move(prepare)); }
  virtual void on_launched() {}
  /// In place of `launch`. The spec gets the files that were `kept`. `on_launched` does not follow, nor does `run`.
  void take_over(SurvivingVmm survivor);
  /// In place of `run`, after that: it ends what the last daemon left half done, and the guest runs.
  virtual io::Task<> rejoin() = 0;
  /// Ends when the guest is running.
  virtual io::Task<> run() = 0;
  /// May throw Failure.
  virtual Fd open_channel() = 0;
  virtual io::Task<> set_paused(bool paused) = 0;
  /// Has the VMM open `kWorkspaceFile` again.
  virtual io::Task<> reopen_workspace() = 0;
  /// While it is paused: has the VMM write down all but the guest's memory and disk, and gives a reader for that.
  virtual io::Task<store::PartReader> dump() = 0;
  /// The VMM is stopping: let go of all that is connected to the process.
  virtual void disconnect() {}
  /// Whether the process has others below it.
  virtual bool has_family() const { return false; }
  /// Signals the guest's end. Returns whether the process now ends by itself, with nothing left below it.
  virtual bool end_guest() { return false; }

  /// Reports its exit in a later turn of the loop, so that an event of a connection to the VMM may call it.
  void fail(const std::string& what);
  void fail_for_memory();
  /// From now on, the end of the process is no failure.
  void allow_exit() { exit_.reset(); }
  io::Workers& save_workers() const { return runtime_.saves; }

  /// This object goes on as if its process had ended, and says nothing of that.
  Started give_process_away();

  bool live() const { return pid_ != 0 && !stopping_; }
  bool paused() const { return paused_; }
  /// The folder as the process sees it, where the files are that it has made. Only while it is live.
  std::string inside() const;
  /// Whether Linux has killed any of its processes at its cgroup's limit.
  bool ran_out_of_memory() const;
  /// Only while it is live.
  ProcessSpec& process_spec();
  const std::string& folder() const { return folder_; }
  io::Loop& loop() const { return runtime_.loop; }

 private:
  struct Process;

  io::Task<> launch_on_worker(Prepare prepare);
  io::Task<> change_to(bool paused);
  void watch();
  GuestMemory guest_memory();
  io::Task<> report_end();
  void read_console();
  void report_exit(const std::string& what);
  std::string with_last_words(const std::string& what);

  Runtime runtime_;
  std::string_view name_;
  std::string folder_;
  OnExit on_exit_;
  std::shared_ptr<Process> process_;  // a worker's alone during the launch and the teardown
  std::optional<io::Task<>> launch_;
  std::shared_ptr<Fd> journal_;
  std::shared_ptr<char> journal_page_;
  bool taken_over_ = false;
  bool paused_ = false;
  bool stopping_ = false;
  bool yielding_ = false;
  int pid_ = 0;
  std::optional<io::Watch> console_;
  std::optional<io::Watch> exit_;
  std::string console_tail_;
  std::shared_ptr<PageAddresses> inherited_ = std::make_shared<PageAddresses>();  // as `read_ahead` found them
  bool failing_ = false;
  io::Timer failure_;
  io::Gate tasks_;
};

}  // namespace sandpool::vmm
