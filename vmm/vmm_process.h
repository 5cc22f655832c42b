// What all back ends' machines share: a folder and a process, from their launch on a worker to their removal on one.
#pragma once

#include "core/lifetime.h"
#include "io/child.h"
#include "io/files.h"
#include "vmm/guest_memory.h"
#include "vmm/vmm.h"

namespace sandpool::vmm {

class VmmProcess : public Vmm {
 public:
  struct Started {
    std::shared_ptr<void> support;  ///< It is kept for longer than the child.
    std::unique_ptr<io::Child> child;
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
    /// In place of the jail's own start.
    std::function<Started(const io::Launch&, const jail::Cgroup&)> start;

    /// Returns the process's descriptor for it.
    Fd make_lane();
    /// Likewise, for `dump` or `discard`.
    static Fd make_output(std::shared_ptr<Fd>& kept, std::string_view name);
  };
  /// Runs on a worker, and puts the machine's files in its folder.
  using Prepare = std::function<ProcessSpec(const io::OwnedFolder&)>;

  void start() override;
  void yield_cpu(bool yielding) override;
  Fd take_lane() override { return std::move(recipe().lane); }
  void connect(std::function<void(Result<Fd>)> done) override;
  void pause(io::Task done) override { change_to(true, std::move(done)); }
  void resume(io::Task done) override { change_to(false, std::move(done)); }
  void insert_workspace(io::Workers& workers, const std::string& image, std::function<void(Status)> done) override;
  store::PartReader read_ahead() override;
  void freeze(std::function<void(Result<store::PartReader>)> done) override;
  void stop(io::Task done) override;
  std::string last_words() override;
  int pid() const override { return pid_; }

 protected:
  /// `name` is the VMM's, for errors.
  VmmProcess(Runtime runtime, std::string_view name, std::string folder, Events events);

  /// Once. `on_launched` follows, and then `run` when the machine has been started. Both may throw Failure.
  void launch(Prepare prepare);
  virtual void on_launched() {}
  virtual void run() = 0;
  /// May throw Failure.
  virtual Fd open_channel() = 0;
  virtual void set_paused(bool paused, std::function<void(Status)> done) = 0;
  /// Has the VMM open `kWorkspaceFile` again.
  virtual void reopen_workspace(std::function<void(Status)> done) = 0;
  /// While it is paused: has the VMM write down all but the guest's memory and disk, and gives a reader for that.
  virtual void dump(std::function<void(Result<store::PartReader>)> done) = 0;
  /// The machine is stopping: let go of all that is connected to the process.
  virtual void disconnect() {}
  /// Whether the process has others below it.
  virtual bool has_family() const { return false; }
  /// Signals the guest's end. Returns whether the process now ends by itself, with nothing left below it.
  virtual bool end_guest() { return false; }

  /// Later, and at most once.
  void report_running();
  void fail(const std::string& what);
  void fail_for_memory();
  /// Runs `task` on the loop, unless the machine is stopped first.
  void later(io::Task task);
  /// Runs `job` on a worker. From now on the process may end.
  void finish_saving(io::Task job, std::function<void(Status)> done);

  /// Likewise, but the process must go on.
  void on_worker(io::Task job, std::function<void(Status)> done) {
    on(runtime_.saves, std::move(job), std::move(done));
  }
  void on(io::Workers& workers, io::Task job, std::function<void(Status)> done);

  /// The machine goes on as if its process had ended, and says nothing of that.
  Started give_process_away();

  bool live() const { return pid_ != 0 && !stopping_; }
  bool paused() const { return paused_; }
  /// The folder as the process sees it, where the files are that it has made. Only while it is live.
  std::string inside() const;
  /// Whether Linux has killed any of its processes at its cgroup's limit.
  bool ran_out_of_memory() const;
  /// Only while it is live.
  ProcessSpec& recipe();
  const std::string& folder() const { return folder_; }
  io::Loop& loop() const { return runtime_.loop; }

 private:
  struct Process;

  void change_to(bool paused, io::Task done);
  void take_over(const Status& status);
  void attempt(void (VmmProcess::*step)());
  void watch();
  void read_console();
  void tear_down();

  Runtime runtime_;
  std::string_view name_;
  std::string folder_;
  Events events_;
  std::shared_ptr<Process> process_;  // a worker's alone during the launch and the teardown
  bool launching_ = false;
  bool paused_ = false;
  bool started_ = false;
  bool stopping_ = false;
  bool yielding_ = false;
  int pid_ = 0;
  std::optional<io::Watch> console_;
  std::optional<io::Watch> exit_;
  std::string console_tail_;
  std::shared_ptr<PageAddresses> inherited_ = std::make_shared<PageAddresses>();  // as `read_ahead` found them
  io::Task on_stopped_;
  Lifetime lifetime_;
};

}  // namespace sandpool::vmm
