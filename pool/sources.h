// The templates that have pools: their names and owners, and getting their snapshots, again if that fails.
#pragma once

#include <deque>

#include "core/latencies.h"
#include "core/lifetime.h"
#include "io/channel.h"
#include "io/future.h"
#include "pool/templates.h"

namespace sandpool::pool {

struct Timings {
  Latencies acquire;
  Latencies restore;
  Latencies exec;
};

struct Source {
  using Obtain = std::function<io::Future<Template>(size_t index)>;

  std::shared_ptr<const TemplateConfig> settings;  ///< Its `backend` is the one chosen.
  std::string isolation;
  std::optional<Owner> owner;  ///< Of one that was promoted from a checkpoint.
  Obtain obtain;               ///< Null once it is retired.

  std::optional<Template> built;
  bool building = false;
  std::string step;
  std::optional<Error> failure;
  Millis retry_delay = std::chrono::seconds(5);
  std::unique_ptr<io::Timer> retry;
  Timings timings;
  io::Channel::Counters past_traffic;

  bool visible_to(const Owner& caller) const { return obtain && (!owner || *owner == caller); }
};

class Sources {
 public:
  /// `on_outcome` is told whenever a template is built or has failed.
  Sources(io::Loop& loop, const Config& config, std::function<void(size_t index)> on_outcome);
  Sources(const Sources&) = delete;
  Sources& operator=(const Sources&) = delete;
  ~Sources() { stopping_ = true; }

  /// For a configured template.
  Source from_config(const TemplateConfig& settings, const std::shared_ptr<const vmm::Backend>& backend);
  /// `index` is a retired one's, or the next.
  void add(size_t index, Source source);
  void retire(size_t index);
  /// Interrupts the builds.
  void stop();

  /// An owner's own come first.
  std::optional<size_t> lookup(const Owner& owner, std::string_view name) const;
  /// Throws `not_found`.
  size_t find(const Owner& owner, std::string_view name) const;
  bool building() const;

  size_t size() const { return all_.size(); }
  Source& operator[](size_t index) { return all_.at(index); }
  const Source& operator[](size_t index) const { return all_.at(index); }

 private:
  void build(size_t index);
  void on_built(size_t index, Result<Template> result);

  io::Loop& loop_;
  const Config& config_;
  std::function<void(size_t)> on_outcome_;
  std::atomic<bool> stopping_ = false;
  std::deque<Source> all_;  // leases point into it
  Lifetime lifetime_;
  io::Workers builders_;
};

}  // namespace sandpool::pool
