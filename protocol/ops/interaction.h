// The ops for terminals, ports and watches.
#pragma once

#include "protocol/ops/commands.h"
#include "protocol/ops/files.h"

namespace sandpool::protocol {

struct TerminalSize {
  uint64_t rows = 24;
  uint64_t columns = 80;
  void fields(auto& v) {
    v.optional("rows", rows);
    v.optional("columns", columns);
  }
};

/// With no `argv`, it runs the user's login shell.
struct OpenTerminal : Command, TerminalSize {
  std::optional<bool> lossless;
  void fields(auto& v) {
    v.optional("lossless", lossless);
    Command::fields(v);
    TerminalSize::fields(v);
  }
};

struct Resize : TerminalSize {
  std::string process;
  void fields(auto& v) {
    v.required("process", process);
    v.required("rows", rows);
    v.required("columns", columns);
  }
};

struct Connect {
  uint64_t port = 0;
  void fields(auto& v) { v.required("port", port); }
};

struct ConnectRequest : Connect {
  std::optional<uint64_t> window;
  void fields(auto& v) {
    Connect::fields(v);
    v.optional("window", window);
  }
};

struct Carried {
  uint64_t sent = 0;
  uint64_t received = 0;
  void fields(auto& v) {
    v.required("sent", sent);
    v.required("received", received);
  }
};

struct StartWatch : PathOp {
  bool recursive = false;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("recursive", recursive);
  }
};

struct WatchId {
  std::string watch;
  void fields(auto& v) { v.required("watch", watch); }
};

struct AskChanges : WatchId {
  std::optional<uint64_t> from;
  std::optional<Millis> wait;
  void fields(auto& v) {
    WatchId::fields(v);
    v.optional("from", from);
    v.optional("wait_ms", wait);
  }
};

struct Change {
  std::string kind;
  std::string path;
  bool dir = false;
  std::optional<std::string> cause;
  bool operator==(const Change&) const = default;
  void fields(auto& v) {
    v.required("kind", kind);
    v.required("path", path);
    v.required("dir", dir);
    v.optional("cause", cause);
  }
};

struct Changes {
  std::vector<Change> changes;
  uint64_t next = 0;
  void fields(auto& v) {
    v.required("changes", changes);
    v.required("next", next);
  }
};

// clang-format off
using InteractionOps = OpTable<
    Op<"terminal", InSandbox<OpenTerminal>, ProcessInfo, kInGuest | kRunsCommand>,
    Op<"resize", InSandbox<Resize>, Empty, kInGuest | kAlwaysTaken>,
    Op<"connect", InSandbox<ConnectRequest>, Carried, kInGuest | kDataOutput>,
    Op<"watch", InSandbox<StartWatch>, WatchId, kForwarded>,
    Op<"changes", InSandbox<AskChanges>, Changes, kForwarded>,
    Op<"unwatch", InSandbox<WatchId>, Empty, kForwarded | kAlwaysTaken>>;
// clang-format on

}  // namespace sandpool::protocol
