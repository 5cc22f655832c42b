#include "core/fd.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"

namespace sandpool {

void Fd::reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

void fill_standard_fds() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

Fd open_file(const std::string& path, int flags, mode_t mode) {
  return Fd(check(open(path.c_str(), flags | O_CLOEXEC, mode), "cannot open", path));
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  check(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

void set_nonblocking(int fd) { check(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), "cannot set O_NONBLOCK"); }

void write_all(int fd, std::string_view data, std::string_view name) {
  while (!data.empty()) {
    const ssize_t done = write(fd, data.data(), data.size());
    if (done < 0 && errno == EAGAIN) {  // an inherited descriptor may be non-blocking
      pollfd writable{fd, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (done >= 0 || errno != EINTR) {
      data.remove_prefix(check(done, "cannot write", name));
    }
  }
}

void write_at(const Fd& file, uint64_t offset, std::string_view data, std::string_view name) {
  for (size_t done = 0; done < data.size();) {
    done += check(
        TEMP_FAILURE_RETRY(pwrite(file.get(), &data[done], data.size() - done, static_cast<off_t>(offset + done))),
        "cannot write", name);
  }
}

std::string_view read_at(const Fd& file, uint64_t offset, std::span<char> into, std::string_view name) {
  size_t done = 0;
  for (size_t got = 1; got > 0 && done < into.size(); done += got) {
    got =
        check(TEMP_FAILURE_RETRY(pread(file.get(), &into[done], into.size() - done, static_cast<off_t>(offset + done))),
              "cannot read", name);
  }
  return {into.data(), done};
}

uint64_t size_of(const Fd& file) {
  struct stat status {};
  check(fstat(file.get(), &status), "cannot find a file's size");
  return status.st_size;
}

void flush_to_disk(const std::string& path) { check(fsync(open_file(path, O_RDONLY).get()), "cannot write", path); }

std::string read_text(const std::string& path) { return read_rest(open_file(path, O_RDONLY).get(), path); }

std::string read_rest(int fd, std::string_view name) {
  std::string text;
  std::array<char, 4096> buffer{};
  while (const ssize_t got = check(read(fd, buffer.data(), buffer.size()), "cannot read", name)) {
    text.append(buffer.data(), got);
    if (text.size() > 16 * kMiB) throw Failure(Code::too_large, cat(name, " is larger than 16 MiB"));
  }
  return text;
}

void write_text(const std::string& path, std::string_view text, mode_t mode) {
  write_all(open_file(path, O_WRONLY | O_CREAT | O_TRUNC, mode).get(), text, path);
}

void replace_file(const std::string& path, std::string_view text, mode_t mode) {
  const std::string next = path + ".new";
  write_text(next, text, mode);
  flush_to_disk(next);
  check(rename(next.c_str(), path.c_str()), "cannot write", path);
  flush_to_disk(parent_path(path));
}

}  // namespace sandpool
