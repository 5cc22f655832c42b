// What one kind of program may do in its jail. All else is refused.
#pragma once

#include "jail/spec.h"

namespace sandpool::jail {

class Policy {
 public:
  /// It starts with what any program needs to load, allocate memory, use the descriptors that it has, and end.
  Policy();

  /// With its loader and libraries. Throws Failure for a script, or if a library is missing.
  Policy& allow_program(const std::string& path);
  /// A file or a folder.
  Policy& allow_reading(const std::string& path);
  Policy& allow_device(const std::string& path);
  /// Names, with spaces between them.
  Policy& allow_calls(std::string_view names);
  /// Only with that argument, counted from 0, as one of `values` under `mask`.
  Policy& allow_call(std::string_view name, unsigned argument, std::initializer_list<uint64_t> values,
                     uint64_t mask = UINT32_MAX);

  /// But no processes.
  Policy& allow_threads();
  /// Reading, writing and trimming the disk images that it can open.
  Policy& allow_disk_images();
  /// Zeroing a range without a change of size, which escapes the limit on a file's size. The filter bounds it instead.
  Policy& allow_zeroing_in_place();
  /// On sockets that it has.
  Policy& allow_accepting();
  /// And Unix sockets to listen on, all in its folder. It can still connect to nothing.
  Policy& allow_own_files();
  /// The calls, but not the device.
  Policy& allow_kvm();

  /// With pipes and signals between them, but no new namespaces. None outlives the first.
  Policy& allow_processes();
  /// The namespaces that a fork server needs, but not its calls.
  Policy& allow_clones();
  /// Running all that is installed in /usr, /bin and the like.
  Policy& allow_system_programs();
  /// Files, folders and links in its folder, which must start empty. They are on the disk, and outlast it.
  Policy& allow_work_folder();
  /// Those in its work folder.
  Policy& allow_running_own_files();
  /// TCP and UDP as a client in the host's network, with name lookup and TLS. No Unix socket can be reached.
  Policy& allow_network();
  /// Those of these files and folders that the host has. Names, with spaces between them.
  Policy& allow_reading_any_of(std::string_view paths);

  /// Without links in it.
  const std::string& program() const { return program_; }
  const Access& access() const { return access_; }
  /// For seccomp. A call that is not allowed fails with ENOSYS, so a library that tries a newer one falls back.
  std::string compile(uint64_t largest_file = 0) const;

 private:
  struct Test {
    unsigned argument;
    uint64_t mask;
    uint64_t value;
  };
  struct Rule {
    int call;
    std::vector<Test> tests;
    int error = 0;  ///< Unless it is 0, the call fails with it.
  };

  std::string program_;
  Access access_;
  std::vector<Rule> rules_;
  bool zeroes_in_place_ = false;
};

}  // namespace sandpool::jail
