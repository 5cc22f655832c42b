// What one kind of program may do in its jail. All else is refused.
#pragma once

#include "vmm/jail/plan.h"

namespace sandpool::vmm::jail {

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
  /// On sockets that it has.
  Policy& allow_accepting();
  /// And Unix sockets to listen on, all in its folder. It can still connect to nothing.
  Policy& allow_own_files();
  /// The calls, but not the device.
  Policy& allow_kvm();

  /// Without links in it.
  const std::string& program() const { return program_; }
  const Access& access() const { return access_; }
  /// For seccomp. A call that is not allowed fails with ENOSYS, so a library that tries a newer one falls back.
  std::string compile() const;

 private:
  struct Test {
    unsigned argument;
    uint64_t mask;
    uint64_t value;
  };
  struct Rule {
    int call;
    std::vector<Test> tests;
  };

  std::string program_;
  Access access_;
  std::vector<Rule> rules_;
};

}  // namespace sandpool::vmm::jail
