// The ops for terminals, ports, watches and the interpreter.
#pragma once

#include "protocol/ops/commands.h"
#include "protocol/ops/files.h"

namespace sandpool::protocol {

inline constexpr size_t kLargestCode = 1 * kMiB;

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
    v.optional("argv", argv);
    v.optional("env", env);
    v.optional("timeout_ms", timeout);
    Actor::fields(v);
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
  bool operator==(const Change&) const = default;
  void fields(auto& v) {
    v.required("kind", kind);
    v.required("path", path);
    v.required("dir", dir);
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

struct RunCode : Actor {
  std::string code;
  StringMap env;
  std::optional<Millis> timeout;
  bool reset = false;
  void fields(auto& v) {
    v.required("code", code);
    v.optional("env", env);
    v.optional("timeout_ms", timeout);
    v.optional("reset", reset);
    Actor::fields(v);
  }
};

struct RunCodeRequest : RunCode, Delivery {
  uint64_t max_output = kDefaultMaxOutput;
  void fields(auto& v) {
    RunCode::fields(v);
    Delivery::fields(v);
    v.optional("max_output", max_output);
  }
};

/// One object, in each form that it offers.
struct Shown {
  std::string text;
  bool is_value = false;
  std::optional<Bytes> png;
  std::optional<Bytes> jpeg;
  std::optional<std::string> svg;
  std::optional<std::string> html;
  std::optional<std::string> markdown;
  std::optional<std::string> latex;
  std::optional<std::string> table;
  void fields(auto& v) {
    v.required("text", text);
    v.required("is_value", is_value);
    v.optional("png", png);
    v.optional("jpeg", jpeg);
    v.optional("svg", svg);
    v.optional("html", html);
    v.optional("markdown", markdown);
    v.optional("latex", latex);
    v.optional("table", table);
  }
};

struct Raised {
  std::string name;
  std::string message;
  std::string traceback;
  void fields(auto& v) {
    v.required("name", name);
    v.required("message", message);
    v.required("traceback", traceback);
  }
};

struct CodeOutcome {
  std::vector<Shown> results;
  std::optional<Raised> exception;
  bool truncated = false;
  bool timed_out = false;
  bool fresh = false;
  bool state_lost = false;
  void fields(auto& v) {
    v.required("results", results);
    v.nullable("exception", exception);
    v.required("truncated", truncated);
    v.optional("timed_out", timed_out);
    v.optional("fresh", fresh);
    v.optional("state_lost", state_lost);
  }
};

struct CodeResult : CodeOutcome {
  Bytes out;
  Bytes err;
  void fields(auto& v) {
    CodeOutcome::fields(v);
    v.required("stdout", out);
    v.required("stderr", err);
  }
};

// clang-format off
using InteractionOps = OpTable<
    Op<"terminal", InSandbox<OpenTerminal>, ProcessInfo, kInGuest | kRunsCommand>,
    Op<"resize", InSandbox<Resize>, Empty, kInGuest | kAlwaysTaken>,
    Op<"connect", InSandbox<ConnectRequest>, Carried, kInGuest | kDataOutput>,
    Op<"watch", InSandbox<StartWatch>, WatchId, kForwarded>,
    Op<"changes", InSandbox<AskChanges>, Changes, kForwarded>,
    Op<"unwatch", InSandbox<WatchId>, Empty, kForwarded | kAlwaysTaken>,
    Op<"run_code", InSandbox<RunCodeRequest>, CodeResult, kInGuest | kRunsCommand | kConsoleOutput>>;
// clang-format on

}  // namespace sandpool::protocol
