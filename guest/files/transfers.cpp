// `write_file` and `read_file`, a chunk at a time, so that a file's size costs no memory.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "core/ids.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/files/attributes.h"
#include "guest/files/files.h"
#include "guest/ops.h"
#include "guest/users.h"

namespace sandpool::guest {
namespace {

namespace wire = protocol::guest;

/// From this size on, a piece of a file goes between the lane and the disk without a copy in the page cache.
constexpr size_t kDirectFrom = 1 * kMiB;

/// A pipe or a device could block the agent, or never end.
void require_regular(const struct stat& status, const std::string& path) {
  if (S_ISDIR(status.st_mode))
    throw Failure({Code::bad_request, cat(quote(path), " is a folder; name a file"), "EISDIR"});
  if (!S_ISREG(status.st_mode)) {
    throw Failure(Code::bad_request, cat(quote(path), " is not a regular file; use a command to read or write it"));
  }
}

std::string follow_links(std::string path) {
  for (int depth = 0; depth < 40; ++depth) {
    const std::string target = link_target(path);
    if (target.empty()) return path;
    path = resolve_path(parent_path(path), target);
  }
  throw Failure(errno_error(cat("cannot write ", quote(path)), ELOOP));
}

/// Writes beside the file and renames at the end, so a write that fails or is abandoned leaves the old file whole.
class WriteCall final : public Call {
 public:
  WriteCall(Id id, protocol::NewFile request)
      : Call(id), request_(std::move(request)), mode_(checked_mode(request_.mode)) {
    const ActingAs actor(request_);
    path_ = follow_links(actor.resolve(request_.path));
    if (path_.ends_with('/'))
      throw Failure({Code::bad_request, cat(quote(path_), " ends in a slash; name a file"), "EISDIR"});
    if (struct stat old{}; stat(path_.c_str(), &old) == 0) {
      require_regular(old, path_);
      if (!actor.is_root()) check(faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS), "cannot write", quote(path_));
      if (actor.is_root()) owner_ = {old.st_uid, old.st_gid};
      mode_ = mode_.value_or(old.st_mode & ALLPERMS);
    } else if (errno != ENOENT) {
      check(-1, "cannot write", quote(path_));
    }
    const std::string temporary = cat(parent_path(path_), "/.sandpool-", hex(random_bytes(8)));
    const auto create = [&] {
      return open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode_ ? 0600 : 0644);
    };
    int fd = create();
    if (fd < 0 && errno == ENOENT && request_.parents) {
      make_folders(parent_path(path_), 0755);
      fd = create();
      if (fd < 0 && errno == ENOENT)
        throw Failure(Code::unsupported, cat("files cannot be made or replaced in ", quote(parent_path(path_)),
                                             "; use a command to write there"));
    }
    file_ = Fd(check(fd, "cannot write", quote(path_)));
    temporary_ = temporary;
  }

  ~WriteCall() override { remove_temporary(); }

 private:
  void append(std::string_view data) {
    try {
      write_all(file_.get(), data, quote(path_));
    } catch (const Failure&) {
      remove_temporary();  // the space is free again by the time the caller hears
      throw;
    }
    size_ += data.size();
  }

  size_t on_bulk_input(std::string_view data) override {
    const bool direct = data.size() >= kDirectFrom && size_ % kBlock == 0 && bypass_cache(file_.get(), true);
    if (direct) data.remove_suffix(data.size() % kBlock);
    append(data);
    if (direct) bypass_cache(file_.get(), false);
    granted_ += data.size();
    return data.size();
  }

  void on_input(std::string_view data) override {
    append(data);
    const size_t outstanding = granted_ - size_;
    if (size_ < wire::kInputWindow / 2 || outstanding > wire::kMaxInputWindow / 2) return;
    granted_ += wire::kMaxInputWindow - outstanding;
    grant_input(wire::kMaxInputWindow - outstanding);
  }

  void on_input_end() override {
    const ActingAs actor(request_);
    if (request_.attributes) set_attributes(file_, *request_.attributes, path_);
    if (owner_) check(fchown(file_.get(), owner_->first, owner_->second), "cannot keep the owner of", quote(path_));
    if (mode_) check(fchmod(file_.get(), *mode_), "cannot set the mode of", quote(path_));
    check(rename(temporary_.c_str(), path_.c_str()), "cannot write", quote(path_));
    temporary_.clear();
    file_.reset();  // a file that is open for writing cannot be run
    finish(protocol::to_map(protocol::Transferred{size_}));
  }

  void remove_temporary() {
    file_.reset();
    if (!temporary_.empty()) unlink(std::exchange(temporary_, {}).c_str());
  }

  protocol::NewFile request_;
  std::optional<mode_t> mode_;
  std::optional<std::pair<uid_t, gid_t>> owner_;
  std::string path_;
  std::string temporary_;
  Fd file_;
  uint64_t size_ = 0;
  uint64_t granted_ = wire::kInputWindow;
};

class ReadCall final : public Call {
 public:
  ReadCall(Id id, const wire::Read& request)
      : Call(id),
        offset_(request.offset),
        left_(request.length.value_or(UINT64_MAX)),
        limit_(request.limit.value_or(UINT64_MAX)) {
    const ActingAs actor(request);
    path_ = actor.resolve(request.path);
    struct stat status {};
    check(stat(path_.c_str(), &status), "cannot read", quote(path_));
    require_regular(status, path_);
    file_ = Fd(check(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC), "cannot read", quote(path_)));
    actor.require_own_variables(file_, path_);
    const auto size = static_cast<uint64_t>(status.st_size);
    expected_ = std::min(left_, size - std::min(size, offset_));
    if (expected_ > limit_) too_large();
    if (offset_ > INT64_MAX / 2) left_ = 0;
  }

 private:
  void on_start() override { on_room(); }

  // Files in /proc claim a size of 0, so the size only guides how much to ask for.
  void on_room() override {
    while (can_emit()) {
      const uint64_t likely = std::min(left_, expected_ > size_ ? expected_ - size_ : 4 * kKiB);
      const std::span<char> buffer = room(likely);
      if (buffer.empty() && likely > 0) return;
      const size_t got = buffer.empty() ? 0 : read_into(buffer);
      if (got == 0) return finish(protocol::to_map(protocol::Transferred{size_}));
      size_ += got;
      left_ -= got;
      if (size_ > limit_) too_large();
      emit("data", {buffer.data(), got});
    }
  }

  size_t read_into(std::span<char> buffer) {
    const auto at = static_cast<off_t>(offset_ + size_);
    ssize_t got = -1;
    if (buffer.size() == wire::kLaneSlot && at % kBlock == 0 && bypass_cache(file_.get(), true)) {
      got = pread(file_.get(), buffer.data(), buffer.size(), at);
      bypass_cache(file_.get(), false);
    }
    if (got < 0) got = pread(file_.get(), buffer.data(), buffer.size(), at);
    return got >= 0 ? got : check(got, "cannot read", quote(path_));
  }

  [[noreturn]] void too_large() const {
    throw Failure(Code::too_large, cat(quote(path_), " holds more than the ", format_size(limit_),
                                       " that fit in one reply; set `stream`, or read it by `offset` and `length`"));
  }

  std::string path_;
  Fd file_;
  uint64_t offset_;
  uint64_t left_;
  uint64_t limit_;
  uint64_t expected_ = 0;
  uint64_t size_ = 0;
};

}  // namespace

void add_transfer_ops(Calls& calls) {
  calls.open<protocol::NewFile, WriteCall>("write_file");
  calls.open<wire::Read, ReadCall>("read_file");
}

}  // namespace sandpool::guest
