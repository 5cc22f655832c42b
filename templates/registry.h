// The templates that have pools: their names and owners, and getting each version's snapshot, again if that fails.
#pragma once

#include <deque>

#include "channel/channel.h"
#include "core/latencies.h"
#include "core/lifetime.h"
#include "io/task.h"
#include "templates/fork_server_manager.h"

namespace sandpool::templates {

struct Timings {
  Latencies acquire;
  Latencies restore;
  Latencies exec;
};

struct Definition {
  std::shared_ptr<const TemplateConfig> settings;  ///< Its `backend` is the one chosen.
  std::string isolation;
  std::string_view kind = "configured";  ///< Or `promoted` or `built`.
};

/// What a template should be, and how to get it.
struct Version : Definition {
  using Cancelled = std::shared_ptr<const std::atomic<bool>>;

  std::function<io::Future<LoadedSnapshot>(size_t index, Cancelled)> obtain;
};

/// Its `Definition` is the one that serves, if any does.
struct Template : Definition {
  std::optional<Owner> owner;  ///< Of one that a client has made.
  bool retired = false;
  std::optional<LoadedSnapshot> built;
  std::unique_ptr<ForkServerManager> forks;  ///< For `built`.
  std::unique_ptr<ForkServerManager> next_forks;
  /// It takes over once it is ready. There is none if that has happened.
  std::optional<Version> next;
  std::shared_ptr<std::atomic<bool>> building;  ///< Setting it cancels the build.
  std::string step;
  std::optional<Error> failure;
  Millis retry_delay{0};
  std::unique_ptr<io::Timer> retry;
  Timings timings;
  TimePoint last_miss;
  channel::Channel::Counters past_traffic;

  bool visible_to(const Owner& caller) const { return !retired && (!owner || *owner == caller); }
};

class Registry {
 public:
  /// `on_outcome` is told whenever a template is built or has failed. Machines on trial get folders under `folder`.
  Registry(io::Loop& loop, const Config& config, std::string folder, std::function<void(size_t index)> on_outcome);
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry() { stop(); }

  Version from_config(const TemplateConfig& settings, const std::shared_ptr<const vmm::Backend>& backend);
  /// `index` is a retired one's, or the next.
  void add(size_t index, Version version, std::optional<Owner> owner);
  /// Does nothing if only the counts of sandboxes differ from those of a configured version that is there already.
  void replace(size_t index, Version version);
  void retire(size_t index);
  /// Interrupts the builds.
  void stop();

  /// An owner's own come first.
  std::optional<size_t> lookup(const Owner& owner, std::string_view name) const;
  std::optional<size_t> configured(std::string_view name) const;
  size_t first_configured() const;
  /// Throws `not_found`.
  size_t find(const Owner& owner, std::string_view name) const;
  bool building() const;
  /// A caller has found no warm sandbox of it.
  void note_miss(size_t index);

  size_t size() const { return all_.size(); }
  Template& operator[](size_t index) { return all_.at(index); }
  const Template& operator[](size_t index) const { return all_.at(index); }

 private:
  static void hurry(Template& source);
  void build(size_t index);
  void stop_building(Template& source);
  void stop_forks(std::unique_ptr<ForkServerManager>& forks);
  void drop_snapshot(Template& source);
  void on_built(size_t index, Result<LoadedSnapshot> result);

  io::Loop& loop_;
  const Config& config_;
  std::string folder_;
  std::function<void(size_t)> on_outcome_;
  bool stopping_ = false;
  std::deque<Template> all_;  // leases point into it
  Lifetime lifetime_;
  io::Workers builders_;
};

}  // namespace sandpool::templates
