// All templates, by name and owner. It gets each new version's snapshot, and tries again if that fails.
#pragma once

#include "templates/template.h"
#include "vmm/backends.h"

namespace sandpool::templates {

class Registry {
 public:
  /// Whoever keeps machines of the templates.
  class Observer {
   public:
    virtual void on_added(std::shared_ptr<Template> added) = 0;
    /// The counts of the new version apply at once.
    virtual void on_resized(const Template& resized, const Definition& wanted) = 0;
    /// Machines are to come from its present snapshot and fork server, and no longer from any earlier one.
    virtual void on_ready(const Template& ready) = 0;
    /// It is to have no machines but the leased ones, until it is ready again.
    virtual void on_asleep(const Template& asleep) = 0;
    virtual void on_failed(const Template& failed) = 0;
    virtual void on_retired(const Template& retired) = 0;
    /// Whether it has a sandbox, or a caller who waits for one.
    virtual bool is_in_use(const Template& one) const = 0;
    virtual bool has_waiters(const Template& one) const = 0;
    /// The retired ones that still have machines.
    virtual size_t count_retired() const = 0;

   protected:
    ~Observer() = default;
  };

  /// Machines on trial get folders under `folder`.
  Registry(io::Loop& loop, const Config& config, supervisor::Supervisor& supervisor, std::string folder);

  /// It must come before any template is added.
  void set_observer(Observer& observer) { observer_ = &observer; }
  /// Takes up the templates that the configuration has now. `backends` has one for each.
  void configure(const vmm::Choices& backends);
  const vmm::Choices& backends() const { return backends_; }

  void add(Version version, std::optional<Owner> owner = {}, bool asleep = false);
  /// The old version serves until the new one is ready. A configured one is kept if only its counts differ.
  void replace(const std::shared_ptr<Template>& old, Version version);
  /// Its sandboxes go on.
  void retire(const std::shared_ptr<Template>& old);
  size_t count_retired() const { return observer_->count_retired(); }
  bool is_in_use(const Template& one) const { return observer_->is_in_use(one); }

  /// Wakes it if it is asleep. Throws if it fails, is deleted, or takes longer than `limit`.
  io::Task<> until_loaded(std::shared_ptr<const Template> wanted, Millis limit) const;

  /// An owner's own comes first. Null if there is none.
  std::shared_ptr<Template> lookup(const Owner& owner, std::string_view name) const;
  /// Throws `not_found`.
  std::shared_ptr<Template> find(const Owner& owner, std::string_view name) const;
  /// Where a sandbox from saved state counts: under its own template, or under the first if that has gone.
  std::shared_ptr<Template> home_of(const Owner& owner, std::string_view name) const;
  const std::vector<std::shared_ptr<Template>>& all() const { return all_; }

  /// Interrupts the builds, and ends the fork servers.
  void stop();
  /// Likewise, and waits for that.
  io::Task<> close();

 private:
  std::shared_ptr<Template> configured(std::string_view name) const;
  Version configured_version(const TemplateConfig& settings, const std::shared_ptr<const vmm::Backend>& backend);
  io::Task<> update(std::shared_ptr<Template> updated, Version version);
  io::Task<machine::LoadedSnapshot> build(std::shared_ptr<Template> updated, const Version& version);
  void cancel_update(Template& one);
  io::Task<> stop_forks(std::shared_ptr<ForkServerManager> forks);
  void drop_snapshot(Template& one);
  void put_to_sleep(const std::shared_ptr<Template>& one, Version version);
  io::Task<> sleep_when_idle(std::shared_ptr<Template> one, Version version);
  io::Task<machine::LoadedSnapshot> prepare(std::shared_ptr<TemplateConfig> settings,
                                            std::shared_ptr<const vmm::Backend> backend, bool replaces,
                                            Version::OnStep on_step);

  io::Loop& loop_;
  const Config& config_;
  supervisor::Supervisor& supervisor_;
  std::string folder_;
  Observer* observer_ = nullptr;
  vmm::Choices backends_;
  std::vector<std::shared_ptr<Template>> all_;
  std::map<std::pair<std::optional<Owner>, std::string>, std::shared_ptr<Template>> by_name_;
  mutable io::Condition<> changed_{loop_};
  io::Workers builders_;
  io::Gate tasks_;  // after the workers, so that their jobs are told to stop before they are waited for
};

}  // namespace sandpool::templates
