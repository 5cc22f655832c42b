#include "guest/files/remove.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>
#include <vector>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"

namespace sandpool::guest {
namespace {

class Removal {
 public:
  explicit Removal(const std::string& path) : name_(quote(path)) {}

  void empty(const std::string& path) {
    descend(AT_FDCWD, path);
    while (levels_.size() > 1 || !levels_.back().folders.empty()) {
      levels_.back().folders.empty() ? climb() : descend(folder_.get(), std::string(levels_.back().folders.back()));
    }
  }

 private:
  struct Level {
    ino_t inode;
    std::vector<std::string> folders;  ///< Those that are not empty yet. Any deeper level is in the last.
  };

  int must(int result) const { return check(result, "cannot remove all of", name_); }

  ino_t enter(int from, const char* name) {
    folder_ = Fd(must(openat(from, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)));
    struct stat status {};
    must(fstat(folder_.get(), &status));
    return status.st_ino;
  }

  void descend(int from, const std::string& name) {
    Level& level = levels_.emplace_back(Level{enter(from, name.c_str())});
    Fd copy(must(fcntl(folder_.get(), F_DUPFD_CLOEXEC, 0)));
    const std::unique_ptr<DIR, int (*)(DIR*)> listing(fdopendir(copy.get()), closedir);
    if (!listing) must(-1);
    copy.release();
    while (const dirent* entry = readdir(listing.get())) {
      if (const std::string_view found = entry->d_name; found == "." || found == "..") continue;
      int result = unlinkat(folder_.get(), entry->d_name, 0);
      if (result < 0 && errno == EISDIR) result = unlinkat(folder_.get(), entry->d_name, AT_REMOVEDIR);
      if (result == 0 || errno == ENOENT) continue;
      if (errno != ENOTEMPTY) must(-1);  // a mount point is EBUSY
      level.folders.emplace_back(entry->d_name);
    }
  }

  void climb() {
    levels_.pop_back();
    if (enter(folder_.get(), "..") != levels_.back().inode)
      throw Failure(Code::conflict, cat("a folder in ", name_, " was moved while it was being removed; try again"));
    must(unlinkat(folder_.get(), levels_.back().folders.back().c_str(), AT_REMOVEDIR));
    levels_.back().folders.pop_back();
  }

  std::string name_;
  Fd folder_;
  std::vector<Level> levels_;
};

}  // namespace

void remove_tree(const std::string& path) {
  Removal(path).empty(path);
  check(rmdir(path.c_str()), "cannot remove", quote(path));
}

}  // namespace sandpool::guest
