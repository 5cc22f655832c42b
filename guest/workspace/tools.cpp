#include "guest/workspace/tools.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <memory>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/workspace/paths.h"
#include "protocol/guest.h"

namespace sandpool::guest::workspace {
namespace {

// It makes each file as its owner, since every system call is slow on gVisor. The guest has only itself to harm.
void unpack_entry(archive* in, archive_entry* entry) {
  const std::string path = cat("./", archive_entry_pathname(entry));
  const char* name = path.c_str();
  const mode_t type = archive_entry_filetype(entry);
  const mode_t mode = protocol::guest::mode_in_workspace(archive_entry_mode(entry));
  const char* twin = archive_entry_hardlink(entry);
  if (twin == nullptr && type != AE_IFREG && type != AE_IFDIR && type != AE_IFLNK) return;
  Fd file;
  const auto make = [&] {
    if (twin != nullptr) return link(cat("./", twin).c_str(), name);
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

void unpack(uid_t uid, gid_t gid) {
  make_folders(kBase, 0755);
  check(chown(kBase, uid, gid) < 0 || chdir(kBase) < 0 || setgid(gid) < 0 ? -1 : setuid(uid), "cannot enter", kBase);
  umask(0);
  const std::shared_ptr<archive> in(archive_read_new(), archive_read_free);
  archive_read_support_format_tar(in.get());
  archive_read_set_format_option(in.get(), "tar", "mac-ext", nullptr);
  int status = archive_read_open_fd(in.get(), STDIN_FILENO, 1 * kMiB);
  archive_entry* entry = nullptr;
  while (status >= ARCHIVE_WARN && (status = archive_read_next_header(in.get(), &entry)) != ARCHIVE_EOF) {
    if (status == ARCHIVE_OK || status == ARCHIVE_WARN) unpack_entry(in.get(), entry);
    if (status == ARCHIVE_RETRY) break;
  }
  if (status != ARCHIVE_EOF) throw Failure(Code::bad_request, "its archive is damaged; send a whole one");
}

}  // namespace

int run_tool(const std::vector<std::string>& arguments) {
  try {
    arguments.at(0) == "unpack" ? unpack(std::stoul(arguments.at(1)), std::stoul(arguments.at(2)))
                                : write_changes(arguments[0] == "diff-all");
    return 0;
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "%s\n", exception.what());
    return 1;
  }
}

}  // namespace sandpool::guest::workspace
