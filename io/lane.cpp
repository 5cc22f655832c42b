#include "io/lane.h"

#include <unistd.h>

#include <utility>

#include <asio/basic_random_access_file.hpp>
#include <asio/buffer.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>

namespace sandpool::io {
namespace {

// A file in memory moves all or nothing, unless memory has run out.
Error incomplete(std::error_code error) { return errno_error("cannot use its lane", error ? error.value() : ENOMEM); }

#ifdef ASIO_HAS_IO_URING
using LaneFile = asio::basic_random_access_file<asio::io_context::executor_type>;
#else
/// epoll takes no files. One in memory never waits for a disk, so the loop makes the copy itself.
class LaneFile {
 public:
  LaneFile(asio::io_context& context, int file) : context_(context), file_(file) {}
  int native_handle() const { return file_.get(); }

  void async_write_some_at(uint64_t offset, asio::const_buffer bytes, auto done) {
    report(pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)), std::move(done));
  }

  void async_read_some_at(uint64_t offset, asio::mutable_buffer bytes, auto done) {
    report(pread(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)), std::move(done));
  }

 private:
  void report(ssize_t size, auto done) {
    const std::error_code error(size < 0 ? errno : 0, std::system_category());
    asio::post(context_, [done = std::move(done), error, size] { done(error, size); });
  }

  asio::io_context& context_;
  Fd file_;
};
#endif

}  // namespace

struct Lane::State {
  LaneFile file;
  bool closed = false;
};

Lane::Lane(Loop& loop, Fd file) : state_(std::make_shared<State>(State{{loop.context(), file.release()}})) {}
Lane::~Lane() { state_->closed = true; }

int Lane::fd() const { return state_->file.native_handle(); }

void Lane::write(uint64_t offset, std::string data, std::function<void(Status)> done) {
  const auto bytes = std::make_shared<std::string>(std::move(data));
  state_->file.async_write_some_at(offset, asio::buffer(*bytes),
                                   [state = state_, bytes, done = std::move(done)](std::error_code error, size_t size) {
                                     if (!state->closed) size == bytes->size() ? done(kOk) : done(incomplete(error));
                                   });
}

void Lane::read(uint64_t offset, size_t size, std::function<void(Result<std::string>)> done) {
  const auto bytes = std::make_shared<std::string>(size, '\0');
  state_->file.async_read_some_at(offset, asio::buffer(*bytes),
                                  [state = state_, bytes, done = std::move(done)](std::error_code error, size_t got) {
                                    if (!state->closed)
                                      got == bytes->size() ? done(std::move(*bytes)) : done(incomplete(error));
                                  });
}

}  // namespace sandpool::io
