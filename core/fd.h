// A descriptor with one owner, and blocking helpers for small files.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace sandpool {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1);

 private:
  int fd_ = -1;
};

struct Pipe {
  Fd read;
  Fd write;
};

/// Call first in `main`. A closed stdin, stdout or stderr would be taken by the next file opened, and then used.
void fill_standard_fds();

// All of these throw Failure, and open descriptors close-on-exec.
Fd open_file(const std::string& path, int flags, mode_t mode = 0600);
Pipe make_pipe();
void set_nonblocking(int fd);
void write_all(int fd, std::string_view data, std::string_view name);
/// All of `data`, at `offset`.
void write_at(const Fd& file, uint64_t offset, std::string_view data, std::string_view name);
/// Fills `into`, unless the file ends first. Returns what was read.
std::string_view read_at(const Fd& file, uint64_t offset, std::span<char> into, std::string_view name);
uint64_t size_of(const Fd& file);
/// Waits until a file, or a folder's list of names, is on the disk.
void flush_to_disk(const std::string& path);
// Both refuse more than 16 MiB.
std::string read_text(const std::string& path);
std::string read_rest(int fd, std::string_view name);
void write_text(const std::string& path, std::string_view text, mode_t mode = 0644);
/// After a crash the file has its old text or the new. It is written as `path` + ".new" first.
void replace_file(const std::string& path, std::string_view text, mode_t mode);

}  // namespace sandpool
