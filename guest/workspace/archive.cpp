#include "guest/workspace/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>

#include <memory>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/guest.h"

namespace sandpool::guest::workspace {
namespace {

// It makes each file as its owner, since every system call is slow on gVisor. The guest has only itself to harm.
void unpack_entry(const std::string& folder, archive* in, archive_entry* entry) {
  const std::string path = cat(folder, archive_entry_pathname(entry));
  const char* name = path.c_str();
  const mode_t type = archive_entry_filetype(entry);
  const mode_t mode = protocol::guest::mode_in_workspace(archive_entry_mode(entry));
  const char* twin = archive_entry_hardlink(entry);
  if (twin == nullptr && type != AE_IFREG && type != AE_IFDIR && type != AE_IFLNK) return;
  Fd file;
  const auto make = [&] {
    if (twin != nullptr) return link(cat(folder, twin).c_str(), name);
    if (type == AE_IFDIR) return mkdir(name, mode) == 0 || errno == EEXIST ? 0 : -1;
    if (type == AE_IFLNK) return symlink(archive_entry_symlink(entry), name);
    file.reset(open(name, O_WRONLY | O_CREAT | O_EXCL, mode));
    return file.get();
  };
  if (make() < 0) {
    errno == ENOENT ? void(make_folders(parent_path(path), 0755)) : void(unlink(name));
    check(make(), "cannot make", quote(path));
  }
  if (!file) return;
  if (archive_read_data_into_fd(in, file.get()) != ARCHIVE_OK)
    throw Failure(errno_error("cannot write " + quote(path), archive_errno(in)));
  const std::array<timespec, 2> times{{{archive_entry_mtime(entry), 0}, {archive_entry_mtime(entry), 0}}};
  futimens(file.get(), times.data());
}

}  // namespace

void unpack_into(const std::string& folder, const std::function<void(const std::string& path)>& on_entry) {
  const std::shared_ptr<archive> in(archive_read_new(), archive_read_free);
  archive_read_support_format_tar(in.get());
  archive_read_set_format_option(in.get(), "tar", "mac-ext", nullptr);
  int status = archive_read_open_fd(in.get(), STDIN_FILENO, 1 * kMiB);
  archive_entry* entry = nullptr;
  while (status >= ARCHIVE_WARN && (status = archive_read_next_header(in.get(), &entry)) != ARCHIVE_EOF) {
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) break;
    unpack_entry(folder, in.get(), entry);
    const std::string_view path = archive_entry_pathname(entry);
    if (on_entry) on_entry(std::string(path.substr(0, path.find_last_not_of('/') + 1)));
  }
  if (status != ARCHIVE_EOF) throw Failure(Code::bad_request, "its archive is damaged; send a whole one");
}

}  // namespace sandpool::guest::workspace
