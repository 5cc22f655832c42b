#include "core/logs/audit.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/units.h"

namespace sandpool::audit {
namespace {

constexpr Millis kWriteEvery{100};
constexpr size_t kMostQueued = 16 * kMiB;
constexpr std::string_view kRemedy = "; make its folder, or choose another audit_log";

std::string line_for(std::string_view event, const std::vector<log::Field>& fields) {
  return log::as_json({{"version", 1}, {"time_ms", wall_clock().count()}, {"event", event}}, fields) + "\n";
}

class Writer {
 public:
  explicit Writer(std::string path) : path_(std::move(path)) {
    open();
    thread_ = std::thread([this] { serve(); });
  }

  ~Writer() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    thread_.join();
  }

  void add(const std::string& line) {
    const std::lock_guard lock(mutex_);
    queued_.size() < kMostQueued ? void(queued_ += line) : void(++lost_);
  }

  void flush() {
    const std::lock_guard writing(writing_);
    std::unique_lock lock(mutex_);
    if (lost_ > 0 && unwritten_.empty()) queued_ += line_for("lost", {{"lines", std::exchange(lost_, 0)}});
    if (unwritten_.empty()) unwritten_.swap(queued_);
    lock.unlock();
    if (!unwritten_.empty()) write_out();
  }

 private:
  Fd open() const { return open_file(path_, O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK); }

  void serve() {
    for (bool last = false; !last;) {
      std::unique_lock lock(mutex_);
      last = stop_.wait_for(lock, kWriteEvery, [this] { return stopping_; });
      lock.unlock();
      flush();
    }
  }

  // It is opened each time, so that renaming it rotates it. What does not fit on the disk is kept for the next time.
  void write_out() {
    try {
      const Fd file = open();
      while (!unwritten_.empty())
        unwritten_.erase(0, check(write(file.get(), unwritten_.data(), unwritten_.size()), "cannot write", path_));
      failing_ = false;
    } catch (const Failure& failure) {
      if (!std::exchange(failing_, true)) log::error("the audit log is held up", {{"error", failure.what()}});
    }
  }

  std::string path_;
  std::mutex writing_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::string queued_;
  uint64_t lost_ = 0;
  std::string unwritten_;
  bool failing_ = false;
  std::thread thread_;
};

std::unique_ptr<Writer> writer;

}  // namespace

void start(const std::string& path) {
  try {
    writer = std::make_unique<Writer>(path);
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat(failure.what(), kRemedy));
  }
}

void require_writable(const std::string& path) {
  if (access(path.c_str(), W_OK) == 0 || (errno == ENOENT && access(parent_path(path).c_str(), W_OK | X_OK) == 0))
    return;
  const Error error = errno_error(cat("cannot write ", path), errno);
  throw Failure(error.code, cat(error.message, kRemedy));
}

void flush() {
  if (writer) writer->flush();
}

void stop() { writer.reset(); }
bool enabled() { return writer != nullptr; }

void record(std::string_view event, const Owner& owner, const std::vector<log::Field>& fields) {
  if (!writer) return;
  std::vector<log::Field> all{{"uid", owner.uid}};
  if (!owner.tenant.empty()) all.emplace_back("tenant", owner.tenant);
  all.insert(all.end(), fields.begin(), fields.end());
  writer->add(line_for(event, all));
}

}  // namespace sandpool::audit
