// What the daemon tells the jailer. Both come from the same build, so this is no stored format.
//
//   sandpool-jail N ARGV...
//
// Descriptors below N are the program's. N is a file with room for `Started` and then the spec. N + 1 is a pipe for the
// error of a step that fails. The jailer makes the program a child of its own parent: the daemon or the supervisor.
// For a program that makes processes, the jailer itself stays as the daemon's child. SIGTERM has it end them all.
#pragma once

#include <sys/types.h>

#include "core/error.h"
#include "protocol/fields.h"

namespace sandpool::jail {

/// The jail gives it to each file that machines share, unless the file has it already.
inline constexpr mode_t kSharedMode = 0444;

/// The kernel itself writes these ids, so no process can start unknown to the daemon.
struct Started {
  pid_t program = 0;
  pid_t first = 0;  ///< Of a fork server's PID namespace.
};

/// What a program may reach, apart from the files in its folder and those that it is passed.
struct Access {
  std::vector<std::string> executable;
  std::vector<std::string> readable;
  std::vector<std::string> devices;
  /// Files and sockets in its folder. They are kept in memory, where `Spec::room` bounds them.
  bool makes_files = false;
  /// Files, folders and links in its real folder, which becomes its uid's.
  bool works_in_folder = false;
  bool runs_own_files = false;
  bool makes_processes = false;
  bool uses_network = false;
  /// It is a fork server, whose clones are its siblings and get namespaces of their own.
  bool makes_clones = false;

  void fields(auto& v) {
    v.required("executable", executable);
    v.required("readable", readable);
    v.required("devices", devices);
    v.required("makes_files", makes_files);
    v.required("works_in_folder", works_in_folder);
    v.required("runs_own_files", runs_own_files);
    v.required("makes_processes", makes_processes);
    v.required("uses_network", uses_network);
    v.required("makes_clones", makes_clones);
  }
};

struct Spec {
  std::string program;                  ///< With none, the jailer only tries the steps.
  std::vector<std::string> task_lists;  ///< Of version 1 cgroups.
  std::string cgroup;                   ///< Of version 2.
  /// If it is not 0, the jailer only takes all files out of this jailed process's root.
  uint64_t root_to_empty = 0;

  /// Otherwise the rest does not apply.
  bool confine = false;
  bool namespaces = false;
  uint64_t first_uid = 0;  ///< If it is not 0, the process id is added to it. It needs `namespaces`.
  bool landlock = false;
  protocol::Bytes filter;
  Access access;
  uint64_t tasks = 0;
  uint64_t largest_file = 0;
  uint64_t room = 0;

  void fields(auto& v) {
    v.required("program", program);
    v.required("task_lists", task_lists);
    v.required("cgroup", cgroup);
    v.required("root_to_empty", root_to_empty);
    v.required("confine", confine);
    v.required("namespaces", namespaces);
    v.required("first_uid", first_uid);
    v.required("landlock", landlock);
    v.required("filter", filter);
    v.required("access", access);
    v.required("tasks", tasks);
    v.required("largest_file", largest_file);
    v.required("room", room);
  }
};

}  // namespace sandpool::jail
