// `trust`: the guest's programs accept the certificates of one more authority.
#include <fcntl.h>
#include <unistd.h>

#include "core/paths.h"
#include "guest/ops.h"

namespace sandpool::guest {
namespace {

using protocol::guest::kAuthorityFile;
using protocol::guest::kTrustedFile;

/// Where Fedora and SUSE keep theirs.
constexpr std::array kOtherTrustedFiles{"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"};

bool exists(const char* path) { return access(path, F_OK) == 0; }

void append_line(const char* path, const std::string& text) {
  write_all(open_file(path, O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK, 0644).get(), "\n" + text, path);
}

// The authority's own file comes last, as it shows that all is done. update-ca-certificates finds it too.
protocol::Empty trust(const protocol::guest::Trust& given) {
  if (exists(kAuthorityFile) && read_text(kAuthorityFile) == given.certificate) return {};
  for (const char* file : {kTrustedFile, kAuthorityFile}) make_folders(parent_path(file), 0755);
  for (const char* other : kOtherTrustedFiles) {
    if (!exists(other)) continue;
    if (!exists(kTrustedFile)) write_text(kTrustedFile, read_text(other));
    append_line(other, given.certificate);
  }
  append_line(kTrustedFile, given.certificate);
  write_text(kAuthorityFile, given.certificate);
  return {};
}

}  // namespace

void add_trust_op(Calls& calls) { calls.answer<protocol::guest::Trust>("trust", trust); }

}  // namespace sandpool::guest
