// The arguments and results of ops that the agent carries out. Clients and the guest use the same fields.
#pragma once

#include "protocol/fields.h"

namespace sandpool::protocol {

/// Who acts, and where relative paths start. The daemon fills in the lease's defaults.
struct Actor {
  std::optional<std::string> user;
  std::optional<std::string> cwd;
  void fields(auto& v) {
    v.optional("user", user);
    v.optional("cwd", cwd);
  }
};

struct Command : Actor {
  Strings argv;
  StringMap env;
  std::optional<Millis> timeout;
  void fields(auto& v) {
    v.required("argv", argv);
    v.optional("env", env);
    v.optional("timeout_ms", timeout);
    Actor::fields(v);
  }
};

/// A command whose stdin is a pipe, or else /dev/null.
struct Launch : Command {
  bool stdin_open = false;
  void fields(auto& v) {
    Command::fields(v);
    v.optional("stdin_open", stdin_open);
  }
};

/// A background process. A lossless one blocks rather than drop output that nobody has asked for yet.
struct Spawn : Launch {
  std::optional<bool> lossless;
  void fields(auto& v) {
    Launch::fields(v);
    v.optional("lossless", lossless);
  }
};

struct ExitStatus {
  uint64_t exit_code = 0;
  std::optional<uint64_t> signal;
  bool timed_out = false;
  bool oom_killed = false;
  bool truncated = false;
  void fields(auto& v) {
    v.required("exit_code", exit_code);
    v.nullable("signal", signal);
    v.required("timed_out", timed_out);
    v.required("oom_killed", oom_killed);
    v.required("truncated", truncated);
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

struct ProcessList {
  std::vector<ProcessInfo> processes;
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

struct Wait {
  std::string process;
  std::optional<Millis> timeout;
  void fields(auto& v) {
    v.required("process", process);
    v.optional("timeout_ms", timeout);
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

struct Signal {
  std::string process;
  uint64_t signal = 15;
  void fields(auto& v) {
    v.required("process", process);
    v.optional("signal", signal);
  }
};

struct PathOp : Actor {
  std::string path;
  void fields(auto& v) {
    v.required("path", path);
    Actor::fields(v);
  }
};

/// `write_file` and `mkdir`.
struct Create : PathOp {
  std::optional<uint64_t> mode;
  bool parents = true;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("mode", mode);
    v.optional("parents", parents);
  }
};

struct ReadFile : PathOp {
  uint64_t offset = 0;
  std::optional<uint64_t> length;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("offset", offset);
    v.optional("length", length);
  }
};

struct Stat : PathOp {
  bool follow = true;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("follow", follow);
  }
};

struct ListDir : PathOp {
  std::string start_after;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("start_after", start_after);
  }
};

struct Move : PathOp {
  std::string to;
  void fields(auto& v) {
    PathOp::fields(v);
    v.required("to", to);
  }
};

struct Remove : PathOp {
  bool recursive = false;
  void fields(auto& v) {
    PathOp::fields(v);
    v.optional("recursive", recursive);
  }
};

struct Symlink : PathOp {
  std::string target;
  void fields(auto& v) {
    PathOp::fields(v);
    v.required("target", target);
  }
};

struct Transferred {
  uint64_t size = 0;
  void fields(auto& v) { v.required("size", size); }
};

struct FileInfo {
  std::string name;
  std::string type;
  uint64_t size = 0;
  uint64_t mode = 0;
  uint64_t uid = 0;
  uint64_t gid = 0;
  int64_t mtime_ms = 0;
  std::optional<std::string> target;
  void fields(auto& v) {
    v.required("name", name);
    v.required("type", type);
    v.required("size", size);
    v.required("mode", mode);
    v.required("uid", uid);
    v.required("gid", gid);
    v.required("mtime_ms", mtime_ms);
    v.optional("target", target);
  }
};

struct Listing {
  std::vector<FileInfo> entries;
  bool more = false;
  void fields(auto& v) {
    v.required("entries", entries);
    v.required("more", more);
  }
};

}  // namespace sandpool::protocol
