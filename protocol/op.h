// The form of a row in the table of ops, and the messages that ops of every subject share.
#pragma once

#include <algorithm>

#include "protocol/fields.h"

namespace sandpool::protocol {

/// How the daemon treats an op. A row has any number of these, joined with `|`.
enum OpTrait : unsigned {
  /// `cancel`, and the end of its connection, stop its handler. Any other op runs to its end once it has begun.
  kCancellable = 1U << 0,
  /// The sandbox's agent carries it out, so the sandbox is woken first.
  kInGuest = 1U << 1 | kCancellable,
  /// Likewise, and the daemon only passes it on, so its handler is in guest/ and there is none in server/.
  kForwarded = 1U << 2 | kInGuest,
  /// It only looks on, or lets open work end. It is taken even while the daemon stops or its connection is overloaded.
  kAlwaysTaken = 1U << 3,
  /// It is refused while the daemon is drained.
  kHandsOutSandbox = 1U << 4,
  /// Only root and the daemon's own user may send it, and not for a tenant.
  kOperatorOnly = 1U << 5,
  /// It changes nothing and shows nothing of any sandbox, so the audit log has it only when it is forbidden.
  kRoutine = 1U << 6,
  /// Its errors say whether the command may have started.
  kRunsCommand = 1U << 7,
  /// The Python SDK has no method for it, so its users send it with `Client.call`.
  kNotInSdk = 1U << 8,

  // What passes between the daemon and the agent. An agent that sends any other output is lost.
  kConsoleOutput = 1U << 9,                 ///< `stdout` and `stderr` events.
  kDataOutput = 1U << 10,                   ///< `data` events.
  kBulkInput = 1U << 11,                    ///< It starts with credit for input, and may use the lane.
  kFileTransfer = 1U << 12,                 ///< Only so many run at once in a sandbox.
  kCodeOutput = 1U << 13 | kConsoleOutput,  ///< Also `outcome` events.
};

/// What there is to know of a row at run time.
struct OpInfo {
  std::string_view name;
  unsigned traits = 0;

  constexpr bool has(OpTrait trait) const { return (traits & trait) == trait; }
};

/// A string literal as the argument of a template.
template <size_t Size>
struct OpName {
  constexpr OpName(const char (&name)[Size]) { std::copy_n(name, Size, text); }
  char text[Size]{};
};

/// One row: the op's name, the message types of its arguments and its result, and its traits.
template <OpName Name, class ArgumentsType, class ResultType, unsigned Traits = 0>
struct Op {
  using Arguments = ArgumentsType;
  using Result = ResultType;
  static constexpr OpInfo kInfo{{Name.text, sizeof Name.text - 1}, Traits};

  static void for_each(auto& visit) { visit(Op()); }
};

/// Of rows, or of other tables.
template <class... Rows>
struct OpTable : Rows... {
  static void for_each(auto& visit) { (Rows::for_each(visit), ...); }
};

/// Adds `sandbox` to the arguments of an op.
template <class Arguments>
struct InSandbox : Arguments {
  using Own = Arguments;

  std::string sandbox;
  void fields(auto& v) {
    v.required("sandbox", sandbox);
    Arguments::fields(v);
  }
};

/// Who acts, and where relative paths start. The daemon fills in the sandbox's defaults.
struct Actor {
  std::optional<std::string> user;
  std::optional<std::string> cwd;
  void fields(auto& v) {
    v.optional("user", user);
    v.optional("cwd", cwd);
  }
};

struct Delivery {
  bool stream = false;
  std::optional<uint64_t> window;
  void fields(auto& v) {
    v.optional("stream", stream);
    v.optional("window", window);
  }
};

struct Transferred {
  uint64_t size = 0;
  void fields(auto& v) { v.required("size", size); }
};

}  // namespace sandpool::protocol
