// A stand-in for a disk, from the kernel's device mapper. All of this throws Failure.
#pragma once

#include <cstdint>
#include <string>

namespace sandpool::guest {

class MappedDisk {
 public:
  /// A `patient` one makes a request that the host has failed wait and try again, rather than lose a write. It covers
  /// the first `bytes` of the disk, or with 0 all of it.
  MappedDisk(std::string name, const std::string& disk, bool patient, uint64_t bytes = 0);

  const std::string& path() const { return path_; }
  /// From now on each request fails, and none reaches the disk. It goes when nothing has it open.
  void cut() const;

 private:
  std::string name_;
  std::string path_;
  uint64_t sectors_;
};

}  // namespace sandpool::guest
