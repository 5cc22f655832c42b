// `watch`, `changes` and `unwatch`: numbered changes to the files in a folder, which clients come and ask for.
#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/text.h"
#include "guest/ops.h"
#include "guest/users.h"
#include "protocol/ops/interaction.h"

namespace sandpool::guest {
namespace {

constexpr size_t kMostWatches = 32;
constexpr size_t kMostFolders = 8192;
constexpr size_t kKeptChanges = 4096;
/// With the longest paths, they still fit in a frame.
constexpr size_t kChangesInAReply = 512;
constexpr uint32_t kEvents = IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF;

ino_t inode_at(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

class Watch {
 public:
  explicit Watch(const protocol::StartWatch& request)
      : request_(request),
        events_(Fd(check(inotify_init1(IN_NONBLOCK | IN_CLOEXEC), "cannot watch files")), [this] { read_events(); }) {
    const ActingAs actor(request_);
    root_ = actor.resolve(request.path);
    check(faccessat(AT_FDCWD, root_.c_str(), R_OK, AT_EACCESS), "cannot watch the folder",
          quote(root_));  // not every kernel asks
    root_handle_ = check(inotify_add_watch(events_.fd(), root_.c_str(), kEvents | IN_ONLYDIR),
                         "cannot watch the folder", quote(root_));
    root_inode_ = inode_at(root_);
    folders_[root_handle_] = "";
    if (request.recursive && !descend("", false)) {
      throw Failure(Code::too_large, cat(quote(root_), " holds more than the ", folders_.size(),
                                         " folders that can be watched; watch a smaller one"));
    }
    events_.want(true, false);
  }

  bool has_news(std::optional<uint64_t> from) const { return from.value_or(asked_) != end(); }

  protocol::Changes take(std::optional<uint64_t> from) {
    const uint64_t wanted = from.value_or(asked_);
    if (wanted > end()) throw Failure(Code::bad_request, cat("field 'from' is at most ", end(), "; give a `next`"));
    protocol::Changes result;
    if (wanted < first_) result.changes.push_back({"missed", ".", true});
    for (result.next = std::max(wanted, first_); result.next < end() && result.changes.size() < kChangesInAReply;)
      result.changes.push_back(changes_[result.next++ - first_]);
    asked_ = std::max(asked_, result.next);
    return result;
  }

  void read_events() {
    alignas(inotify_event) std::array<char, 16 * kKiB> buffer{};
    const ssize_t got = read(events_.fd(), buffer.data(), buffer.size());
    for (ssize_t at = 0; at < got;) {
      const auto* event = reinterpret_cast<const inotify_event*>(&buffer.at(at));
      at += static_cast<ssize_t>(sizeof *event + event->len);
      try {
        handle(*event);
      } catch (const Failure&) {
        note("missed", ".", true);
      }
    }
    for (const auto& waiter : std::map(waiters)) waiter.second();
  }

  std::map<const void*, Callback> waiters;
  TimePoint last_used = Clock::now();

 private:
  uint64_t end() const { return first_ + changes_.size(); }

  void note(const char* kind, const std::string& path, bool dir, std::optional<std::string> cause = {}) {
    protocol::Change change{kind, path, dir, std::move(cause)};
    if (end() > std::max(asked_, first_) && changes_.back() == change) return;
    changes_.push_back(std::move(change));
    if (changes_.size() <= kKeptChanges) return;
    changes_.pop_front();
    ++first_;
  }

  void handle(const inotify_event& event) {
    if ((event.mask & IN_Q_OVERFLOW) != 0) return note("missed", ".", true);
    const auto folder = folders_.find(event.wd);
    if (folder == folders_.end()) return;
    if ((event.mask & IN_IGNORED) != 0) return void(folders_.erase(folder));
    if (event.len == 0) {  // a folder's parent tells of it, but the root has none
      if (event.wd == root_handle_ && (event.mask & (IN_DELETE_SELF | IN_MOVE_SELF)) != 0) {
        note("removed", ".", true);
        leave("");
      } else if (event.wd == root_handle_ && (event.mask & IN_ATTRIB) != 0) {
        note("attributes", ".", true);
      }
      return;
    }
    const std::string_view name = static_cast<const char*>(event.name);
    if (name.starts_with(".sandpool-")) return void(draft_cookie_ = event.cookie);  // `write_file` renames it
    const std::string path = cat(folder->second, name);
    const bool dir = (event.mask & IN_ISDIR) != 0;
    if ((event.mask & IN_MODIFY) != 0) note("written", path, dir);
    if ((event.mask & IN_ATTRIB) != 0) note("attributes", path, dir);
    const char* cause = (event.mask & IN_MOVE) == 0 ? "direct" : event.cookie == draft_cookie_ ? "write_file" : "move";
    if ((event.mask & (IN_DELETE | IN_MOVED_FROM)) != 0) note("removed", path, dir, cause);
    if ((event.mask & IN_MOVED_FROM) != 0 && dir) leave(path + "/");
    if ((event.mask & (IN_CREATE | IN_MOVED_TO)) == 0) return;
    note("created", path, dir, cause);
    if (!dir || !request_.recursive) return;
    const ActingAs actor(request_);
    // With a folder above it renamed, the root's path no longer leads there.
    if (inode_at(root_) != root_inode_ || !enter(path + "/") || !descend(path + "/", true)) note("missed", path, true);
  }

  /// Returns false at a limit. A folder that has gone, or that the user may not read, is passed over.
  bool enter(const std::string& prefix) {
    if (folders_.size() >= kMostFolders) return false;
    const std::string path = cat(root_, "/", prefix.substr(0, prefix.size() - 1));
    if (faccessat(AT_FDCWD, path.c_str(), R_OK, AT_EACCESS) < 0) return errno != ENAMETOOLONG;
    const int handle = inotify_add_watch(events_.fd(), path.c_str(), kEvents | IN_ONLYDIR | IN_DONT_FOLLOW);
    if (handle >= 0) folders_[handle] = prefix;
    return handle >= 0 || (errno != ENOSPC && errno != ENOMEM);
  }

  /// What came into a new folder before it was watched has no event of its own.
  bool descend(const std::string& top, bool announce) {
    for (std::vector<std::string> left{top}; !left.empty();) {
      const std::string prefix = std::move(left.back());
      left.pop_back();
      std::error_code gone;
      for (std::filesystem::directory_iterator entry(cat(root_, "/", prefix), gone), last; entry != last;
           entry.increment(gone)) {
        const std::string path = prefix + entry->path().filename().string();
        const bool dir = !entry->is_symlink(gone) && entry->is_directory(gone);
        if (announce) note("created", path, dir);
        if (dir && !enter(left.emplace_back(path + "/"))) return false;
      }
    }
    return true;
  }

  void leave(const std::string& prefix) {
    std::erase_if(folders_, [&](const auto& folder) {
      if (!folder.second.starts_with(prefix)) return false;
      inotify_rm_watch(events_.fd(), folder.first);
      return true;
    });
  }

  protocol::StartWatch request_;
  Poll events_;
  std::string root_;
  int root_handle_ = -1;
  ino_t root_inode_ = 0;
  std::map<int, std::string> folders_;  ///< Each is empty, or ends in a slash.
  std::deque<protocol::Change> changes_;
  uint32_t draft_cookie_ = 0;
  uint64_t first_ = 0;
  uint64_t asked_ = 0;
};

class Watches {
 public:
  std::string add(const protocol::StartWatch& request) {
    const auto use = [](const auto& entry) {
      return std::pair(!entry.second->waiters.empty(), entry.second->last_used);
    };
    const auto stalest = std::ranges::min_element(all_, {}, use);
    const bool full = all_.size() == kMostWatches;
    if (full && use(*stalest).first)
      throw Failure(Code::overloaded, cat("the sandbox has ", kMostWatches, " watches in use; unwatch one first"));
    auto watch = std::make_shared<Watch>(request);
    if (full) all_.erase(stalest);
    return all_.emplace(cat("w-", ++made_), std::move(watch)).first->first;
  }

  std::shared_ptr<Watch> find(const std::string& id) const {
    const auto found = all_.find(id);
    if (found == all_.end()) throw Failure(Code::not_found, cat("the sandbox has no watch ", quote(id), "; make one"));
    found->second->last_used = Clock::now();
    return found->second;
  }

  void remove(const std::string& id) {
    const std::shared_ptr<Watch> watch = find(id);
    all_.erase(id);
    for (const auto& waiter : std::map(watch->waiters)) waiter.second();
  }

 private:
  std::map<std::string, std::shared_ptr<Watch>> all_;
  uint64_t made_ = 0;
};

class ChangesCall final : public Call {
 public:
  ChangesCall(Id id, protocol::AskChanges request, Watches& watches)
      : Call(id), request_(std::move(request)), watches_(watches), watch_(watches.find(request_.watch)) {}
  ~ChangesCall() override { watch_->waiters.erase(this); }

 private:
  void on_start() override {
    watch_->read_events();  // so that it tells of all that was done before it was asked
    watch_->waiters[this] = [this] { answer(false); };
    if (request_.wait) timer_.after(*request_.wait, [this] { answer(true); });
    answer(request_.wait == Millis(0));
  }

  void answer(bool even_with_none) {
    try {
      if (ended()) return;
      watches_.find(request_.watch);
      if (even_with_none || watch_->has_news(request_.from)) finish(protocol::to_map(watch_->take(request_.from)));
    } catch (const Failure& failure) {
      fail(failure.error());
    }
  }

  protocol::AskChanges request_;
  Watches& watches_;
  std::shared_ptr<Watch> watch_;
  Timer timer_;
};

}  // namespace

void add_watch_ops(Calls& calls) {
  static Watches watches;
  calls.answer<protocol::StartWatch>(
      "watch", [](const protocol::StartWatch& request) { return protocol::WatchId{watches.add(request)}; });
  calls.open<protocol::AskChanges, ChangesCall>("changes", watches);
  calls.answer<protocol::WatchId>("unwatch", [](const protocol::WatchId& request) {
    watches.remove(request.watch);
    return protocol::Empty{};
  });
}

}  // namespace sandpool::guest
