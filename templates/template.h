// One template as the daemon knows it: the version that serves, and the one that is on its way.
#pragma once

#include "templates/fork_server_manager.h"

namespace sandpool::templates {

struct Definition {
  std::shared_ptr<const TemplateConfig> settings;  ///< Its `backend` is the one chosen.
  std::string isolation;
  std::string_view kind = "configured";  ///< Or `promoted`, `built` or `image`.
  std::string image;                     ///< For the last.
  bool sleeps = false;                   ///< It is unloaded after `limits.sleep_after` with no caller.
};

/// What a template should be, and how to get its snapshot.
struct Version : Definition {
  using OnStep = std::function<void(const std::string& step)>;

  /// `replaces` says that an older version is serving.
  std::function<io::Task<machine::LoadedSnapshot>(bool replaces, OnStep)> obtain;
};

/// Its `Definition` is the one that serves, if any does. Only the registry changes it.
struct Template : Definition {
  std::optional<Owner> owner;    ///< Of one that a client has made.
  uint32_t max = settings->max;  ///< Of the newest version, even before that serves.
  bool retired = false;
  std::optional<machine::LoadedSnapshot> loaded;
  std::shared_ptr<ForkServerManager> forks;  ///< For `loaded`.

  /// It takes over once it is ready. There is none if that has happened.
  std::optional<Definition> next;
  std::shared_ptr<ForkServerManager> next_forks;
  std::optional<io::Task<>> update;  ///< Gets `next`, and tries again until it has it.
  bool building = false;             ///< Otherwise that is over, or waits for its next try.
  std::string step;
  std::optional<Error> failure;
  bool has_callers = false;

  /// For one that sleeps: loads it again. It is set only while it is asleep.
  std::function<void()> wake;
  mutable TimePoint last_used = Clock::now();

  const std::string& name() const { return settings->name; }
  bool visible_to(const Owner& caller) const { return !retired && (!owner || *owner == caller); }

  /// A caller has found no warm machine. A reserve can wait for the first fork server, but a caller should not.
  void note_caller() {
    has_callers = true;
    last_used = Clock::now();
    if (wake) std::exchange(wake, nullptr)();
    if (!loaded && next_forks) next_forks->stop_waiting();
  }
};

}  // namespace sandpool::templates
