// An interpreter: a process that runs one piece of code at a time, and keeps its state in between.
#pragma once

#include "guest/channel/calls.h"
#include "guest/commands/process.h"

namespace sandpool::guest {

/// Its process starts with its first code, and again after an end. Its calls keep it alive.
class Interpreter : public std::enable_shared_from_this<Interpreter> {
 public:
  /// With the surroundings of the sandbox, and then those that the interpreter was started with.
  using Request = protocol::guest::ForInterpreter;

  Interpreter() = default;
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  virtual ~Interpreter() = default;

  /// The call's result is a `CodeOutcome`.
  virtual std::unique_ptr<Call> run_code(Call::Id id, Request request) = 0;
  /// Ends its process and all that this started. Code that is waiting runs in a new one.
  virtual void restart() = 0;
  /// Likewise, but code that is waiting never runs.
  virtual void close() = 0;
  /// Its machine has become a copy, so its random generators need new seeds.
  virtual void on_new_identity() = 0;

  /// Null if it has none now.
  virtual const Process* process() const = 0;
  virtual bool busy() const = 0;
};

/// Where the agent puts the scripts that it carries.
inline constexpr std::string_view kScriptFolder = "/run/sandpool/interpreters";

}  // namespace sandpool::guest
