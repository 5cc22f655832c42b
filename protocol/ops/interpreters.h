// The ops on interpreters, which keep their state from one piece of code to the next. A session is one for bash.
#pragma once

#include <array>

#include "protocol/ops/commands.h"

namespace sandpool::protocol {

inline constexpr size_t kLargestCode = 1 * kMiB;
inline constexpr std::array<std::string_view, 3> kLanguages{"python", "bash", "javascript"};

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

/// With no name, it is the one that is named after its language. With neither, that is Python.
struct WhichInterpreter {
  std::optional<std::string> interpreter;
  std::optional<std::string> language;
  void fields(auto& v) {
    v.optional("interpreter", interpreter);
    v.optional("language", language);
  }
};

struct RunCodeRequest : RunCode, Delivery {
  uint64_t max_output = kDefaultMaxOutput;
  WhichInterpreter which;
  bool stream_results = false;
  void fields(auto& v) {
    RunCode::fields(v);
    Delivery::fields(v);
    v.optional("max_output", max_output);
    which.fields(v);
    v.optional("stream_results", stream_results);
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
  std::optional<std::string> json;
  std::optional<std::string> chart;
  std::optional<Bytes> pdf;
  std::optional<std::string> javascript;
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
    v.optional("json", json);
    v.optional("chart", chart);
    v.optional("pdf", pdf);
    v.optional("javascript", javascript);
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
  Usage usage;
  std::optional<uint64_t> execution_count;
  void fields(auto& v) {
    v.required("results", results);
    v.nullable("exception", exception);
    v.required("truncated", truncated);
    v.optional("timed_out", timed_out);
    v.optional("fresh", fresh);
    v.optional("state_lost", state_lost);
    usage.fields(v);
    v.optional("execution_count", execution_count);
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

struct StartInterpreter : Actor {
  WhichInterpreter which;
  StringMap env;
  void fields(auto& v) {
    which.fields(v);
    v.optional("env", env);
    Actor::fields(v);
  }
};

struct OfInterpreter {
  std::string interpreter;
  std::optional<std::string> user;
  void fields(auto& v) {
    v.required("interpreter", interpreter);
    v.optional("user", user);
  }
};

struct InterpreterInfo {
  std::string interpreter;
  std::string language;
  std::string user;
  std::optional<uint64_t> pid;  ///< None until it is first used, and after its end.
  bool busy = false;
  std::optional<std::string> cwd;  ///< If it was started with one of its own.
  void fields(auto& v) {
    v.required("interpreter", interpreter);
    v.required("language", language);
    v.required("user", user);
    v.nullable("pid", pid);
    v.required("busy", busy);
    v.optional("cwd", cwd);
  }
};

struct InterpreterList {
  std::vector<InterpreterInfo> interpreters;
  void fields(auto& v) { v.required("interpreters", interpreters); }
};

// clang-format off
using InterpreterOps = OpTable<
    Op<"run_code", InSandbox<RunCodeRequest>, CodeResult, kInGuest | kRunsCommand | kCodeOutput>,
    Op<"start_interpreter", InSandbox<StartInterpreter>, InterpreterInfo, kInGuest>,
    Op<"interpreters", InSandbox<Empty>, InterpreterList, kForwarded>,
    Op<"restart_interpreter", InSandbox<OfInterpreter>, Empty, kInGuest>,
    Op<"remove_interpreter", InSandbox<OfInterpreter>, Empty, kInGuest | kAlwaysTaken>>;
// clang-format on

}  // namespace sandpool::protocol
