// The ops that run commands, in the foreground and in the background. Clients and the agent use the same fields.
#pragma once

#include "protocol/ops/sandboxes.h"

namespace sandpool::protocol {

inline constexpr size_t kDefaultMaxOutput = 4 * kMiB;
/// Two collected streams must fit in one frame.
inline constexpr size_t kLargestMaxOutput = 7 * kMiB;
/// With the variables, it must fit in one of the agent's frames.
inline constexpr size_t kLargestScript = 3 * kMiB;

/// A program that runs `script` in bash if the image has that, and otherwise in sh. It is right as it stands, for the
/// agent in an old checkpoint. A newer agent knows it, starts the shell directly, and takes a script of any length.
inline Strings shell_argv(std::string script) {
  return {"/bin/sh", "-c", R"([ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0")", std::move(script)};
}
inline bool is_shell_argv(const Strings& argv) {
  return argv.size() == 4 && std::equal(argv.begin(), argv.end() - 1, shell_argv("").begin());
}

struct Command : Actor {
  Strings argv;
  StringMap env;
  std::optional<Millis> timeout;
  /// A script for the shell, in place of `argv`. The daemon turns it into a `shell_argv`.
  std::optional<std::string> command;
  void fields(auto& v) {
    v.optional("argv", argv);
    v.optional("command", command);
    v.optional("env", env);
    v.optional("timeout_ms", timeout);
    Actor::fields(v);
  }
};

/// A command whose stdin is a pipe, or else /dev/null.
struct NewProcess : Command {
  bool stdin_open = false;
  void fields(auto& v) {
    Command::fields(v);
    v.optional("stdin_open", stdin_open);
  }
};

struct Exec : NewProcess, Delivery {
  std::optional<Bytes> stdin_data;
  uint64_t max_output = kDefaultMaxOutput;
  void fields(auto& v) {
    NewProcess::fields(v);
    Delivery::fields(v);
    v.optional("stdin", stdin_data);
    v.optional("max_output", max_output);
  }
};

struct ExecRequest : Exec {
  std::optional<std::string> session;
  void fields(auto& v) {
    Exec::fields(v);
    v.optional("session", session);
  }
};

struct Run : LeaseTerms, Exec {
  void fields(auto& v) {
    LeaseTerms::fields(v);
    Exec::fields(v);
  }
};

/// What a command or some code used, and what it was refused. The agent in an old checkpoint measures nothing.
struct Usage {
  std::optional<Millis> duration;
  std::optional<Millis> cpu;
  std::optional<uint64_t> peak_memory_bytes;
  std::optional<Strings> network_refused;
  void fields(auto& v) {
    v.nullable("duration_ms", duration);
    v.nullable("cpu_ms", cpu);
    v.nullable("peak_memory_bytes", peak_memory_bytes);
    v.optional("network_refused", network_refused);
  }
};

struct ExitStatus {
  uint64_t exit_code = 0;
  std::optional<uint64_t> signal;
  bool timed_out = false;
  bool oom_killed = false;
  bool truncated = false;
  Usage usage;
  void fields(auto& v) {
    v.required("exit_code", exit_code);
    v.nullable("signal", signal);
    v.required("timed_out", timed_out);
    v.required("oom_killed", oom_killed);
    v.required("truncated", truncated);
    usage.fields(v);
  }
};

struct ExecResult : ExitStatus {
  Bytes out;
  Bytes err;
  void fields(auto& v) {
    ExitStatus::fields(v);
    v.required("stdout", out);
    v.required("stderr", err);
  }
};

struct RunResult : ExecResult {
  bool warm = false;
  std::string isolation;
  void fields(auto& v) {
    ExecResult::fields(v);
    v.required("warm", warm);
    v.required("isolation", isolation);
  }
};

/// A background process. A lossless one blocks rather than drop output that nobody has asked for yet.
struct Spawn : NewProcess {
  std::optional<bool> lossless;
  void fields(auto& v) {
    NewProcess::fields(v);
    v.optional("lossless", lossless);
  }
};

struct SpawnRequest : Command {
  std::optional<bool> lossless;
  void fields(auto& v) {
    Command::fields(v);
    v.optional("lossless", lossless);
  }
};

struct ProcessInfo {
  std::string process;
  uint64_t pid = 0;
  Strings argv;
  bool running = true;
  std::optional<uint64_t> exit_code;
  bool terminal = false;
  void fields(auto& v) {
    v.required("process", process);
    v.required("pid", pid);
    v.required("argv", argv);
    v.required("running", running);
    v.nullable("exit_code", exit_code);
    v.optional("terminal", terminal);
  }
};

struct ListedProcess : ProcessInfo {
  StringMap env;
  std::optional<std::string> cwd;
  void fields(auto& v) {
    ProcessInfo::fields(v);
    v.optional("env", env);
    v.optional("cwd", cwd);
  }
};

struct ProcessList {
  std::vector<ListedProcess> processes;
  void fields(auto& v) { v.required("processes", processes); }
};

struct Attach {
  std::string process;
  bool replay = true;
  void fields(auto& v) {
    v.required("process", process);
    v.optional("replay", replay);
  }
};

struct AttachRequest : Attach {
  std::optional<uint64_t> window;
  bool hang_up = false;
  void fields(auto& v) {
    Attach::fields(v);
    v.optional("hang_up", hang_up);
    v.optional("window", window);
  }
};

struct Wait {
  std::string process;
  std::optional<Millis> timeout;
  void fields(auto& v) {
    v.required("process", process);
    v.optional("timeout_ms", timeout);
  }
};

struct OfProcess {
  std::string process;
  void fields(auto& v) { v.required("process", process); }
};

struct LogsRequest : OfProcess, Delivery {
  void fields(auto& v) {
    OfProcess::fields(v);
    Delivery::fields(v);
  }
};

struct Retained {
  bool truncated = false;
  void fields(auto& v) { v.required("truncated", truncated); }
};

struct Logs : Retained {
  Bytes out;
  Bytes err;
  void fields(auto& v) {
    Retained::fields(v);
    v.required("stdout", out);
    v.required("stderr", err);
  }
};

struct Input {
  std::string process;
  bool eof = false;
  void fields(auto& v) {
    v.required("process", process);
    v.optional("eof", eof);
  }
};

struct InputRequest : Input {
  Bytes data;
  void fields(auto& v) {
    Input::fields(v);
    v.optional("data", data);
  }
};

struct Signal {
  std::string process;
  uint64_t signal = 15;
  void fields(auto& v) {
    v.required("process", process);
    v.optional("signal", signal);
  }
};

// clang-format off
using CommandOps = OpTable<
    Op<"exec", InSandbox<ExecRequest>, ExecResult, kInGuest | kRunsCommand | kConsoleOutput | kBulkInput>,
    Op<"run", Run, RunResult, kCancellable | kHandsOutSandbox | kRunsCommand>,
    Op<"spawn", InSandbox<SpawnRequest>, ProcessInfo, kInGuest | kRunsCommand>,
    Op<"processes", InSandbox<Empty>, ProcessList, kInGuest>,
    Op<"attach", InSandbox<AttachRequest>, ExecResult, kInGuest | kConsoleOutput>,
    Op<"wait", InSandbox<Wait>, ExecResult, kInGuest | kConsoleOutput>,
    Op<"logs", InSandbox<LogsRequest>, Logs, kInGuest | kConsoleOutput>,
    Op<"input", InSandbox<InputRequest>, Transferred, kInGuest | kAlwaysTaken>,
    Op<"signal", InSandbox<Signal>, Empty, kForwarded | kAlwaysTaken>>;
// clang-format on

}  // namespace sandpool::protocol
