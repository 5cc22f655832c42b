// What a daemon asks of its supervisor. The two may come from different releases, so any change needs a new version.
//
// Each request is a frame with an `op`, and is answered before the next is sent. Descriptors travel with a frame.
#pragma once

#include "protocol/fields.h"

namespace sandpool::supervisor {

inline constexpr uint64_t kVersion = 1;

/// In the state folder.
inline constexpr std::string_view kSocketName = "supervisor";
/// Likewise. A daemon holds a lock on this folder, and the janitor empties it if none does.
inline constexpr std::string_view kMachinesFolder = "sandboxes";

/// The program's own descriptors: the socket that it listens on, and the state folder.
inline constexpr int kListenerFd = 3;
inline constexpr int kStateFolderFd = 4;

/// A process outlives its daemon only if it has a file of this name that is not blank, or one that does `needs` it.
/// A file is blank unless its first byte is there and is not 0.
inline constexpr std::string_view kJournalFile = "journal";

/// `hello` comes first, with a descriptor of the state folder to show that its sender can open that.
struct Hello {
  uint64_t version = kVersion;
  uint64_t pid = 0;  ///< The sender's.
  void fields(auto& v) {
    v.required("version", version);
    v.required("pid", pid);
  }
};

struct Welcome {
  uint64_t pid = 0;
  uint64_t janitor = 0;
  std::vector<uint64_t> survivors;
  void fields(auto& v) {
    v.required("pid", pid);
    v.required("janitor", janitor);
    v.required("survivors", survivors);
  }
};

/// For `configure`. Any descriptors that come with it stay open until the supervisor ends.
struct Settings {
  Millis patience{};          ///< How long to wait for the next daemon.
  protocol::Strings cgroups;  ///< The janitor removes those whose paths start with one of these.
  void fields(auto& v) {
    v.required("patience_ms", patience);
    v.required("cgroups", cgroups);
  }
};

/// For `start`, with the program's descriptors from 0 on. The result is a `Process`.
struct Start {
  protocol::Strings argv;
  protocol::Strings env;
  std::string folder;
  bool own_session = false;
  bool huge_pages = false;
  void fields(auto& v) {
    v.required("argv", argv);
    v.required("env", env);
    v.required("folder", folder);
    v.required("own_session", own_session);
    v.required("huge_pages", huge_pages);
  }
};

/// For `claim`, `describe`, `open_memory` and `end`.
struct Process {
  uint64_t pid = 0;
  void fields(auto& v) { v.required("pid", pid); }
};

/// For `keep`, and the result of `describe`. A descriptor comes for each of the `names`.
struct Holding : Process {
  std::string kind;
  protocol::Bytes label;
  uint64_t needs = 0;
  protocol::Strings names;
  void fields(auto& v) {
    Process::fields(v);
    v.required("kind", kind);
    v.required("label", label);
    v.required("needs", needs);
    v.required("names", names);
  }
};

/// The result of `end`.
struct Ended {
  uint64_t status = 0;  ///< As from wait(2).
  uint64_t cpu_us = 0;  ///< Of the supervisor and all its children that have ended.
  void fields(auto& v) {
    v.required("status", status);
    v.required("cpu_us", cpu_us);
  }
};

}  // namespace sandpool::supervisor
