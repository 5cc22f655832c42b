// sandpool-unpack: an archive on stdin, and its records on stdout. It opens no file, and starts no thread or process.
#include <iconv.h>
#include <unistd.h>

#include <algorithm>

#include "core/fd.h"
#include "store/unpack/unpack.h"

// libarchive asks for this at a pax header, and the C library's would look for modules on the disk. Names are ASCII.
extern "C" iconv_t iconv_open(const char* /*to*/, const char* /*from*/) {
  errno = EINVAL;
  return reinterpret_cast<iconv_t>(-1);  // NOLINT(performance-no-int-to-ptr)
}

int main() {
  const auto from = [](std::span<char> into) -> size_t {
    return std::max<ssize_t>(TEMP_FAILURE_RETRY(read(STDIN_FILENO, into.data(), into.size())), 0);
  };
  const auto to = [](std::string_view record) { sandpool::write_all(STDOUT_FILENO, record, "a record"); };
  try {
    return sandpool::store::unpack(from, to) ? 0 : 1;
  } catch (const std::exception&) {
    return 1;  // its reader has gone
  }
}
