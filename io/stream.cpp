#include "io/stream.h"

#include <sys/socket.h>

#include <utility>

#include <asio/io_context.hpp>
#include <asio/local/stream_protocol.hpp>
#include <asio/post.hpp>

namespace sandpool::io {
namespace {
// The ring holds a buffer for every idle connection, so buffers start small and grow for the busy ones.
constexpr size_t kSmallestRead = 4 * kKiB;
constexpr size_t kLargestRead = 256 * kKiB;
constexpr size_t kLargestDirectWrite = 512;
constexpr size_t kKeptCapacity = 2 * kMiB;
}  // namespace

class Stream::State : public std::enable_shared_from_this<State> {
 public:
  State(Loop& loop, Fd socket, Events events)
      : socket_(loop.context(), asio::local::stream_protocol(), socket.release()), events_(std::move(events)) {}

  void read() {
    if (closed_ || ended_ || paused_ || reading_) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(input_), [self = shared_from_this()](std::error_code error, size_t size) {
      self->on_read(error, size);
    });
  }

  std::string& output() {
    if (broken_) next_.clear();
    if (!std::exchange(flush_due_, true) && !writing_) {
      asio::post(socket_.get_executor(), [self = shared_from_this()] { self->write(); });
    }
    return next_;
  }

  size_t backlog() const { return broken_ ? 0 : current_.size() - written_ + next_.size(); }

  void pause(bool paused) {
    paused_ = paused;
    read();
  }

  void refuse_input() { ::shutdown(socket_.native_handle(), SHUT_RD); }

  // Shutting down completes what is in the ring. The last handler then closes the socket.
  void close() {
    closed_ = true;
    ::shutdown(socket_.native_handle(), SHUT_RDWR);
  }

 private:
  void on_read(std::error_code error, size_t size) {
    if (closed_) return;
    if (error) {
      ended_ = true;
      return events_.on_end();
    }
    events_.on_data({input_.data(), size});
    if (size == input_.size() && size < kLargestRead) input_.resize(size * 4);
    reading_ = false;
    read();
  }

  void write() {
    if (closed_ || broken_ || writing_) return;
    if (written_ == current_.size()) {
      if (events_.gather) events_.gather(next_);
      flush_due_ = false;
      current_.clear();
      if (current_.capacity() > kKeptCapacity) current_.shrink_to_fit();
      current_.swap(next_);
      written_ = 0;
      if (current_.empty()) return;
    }
    writing_ = true;
    const asio::const_buffer rest = asio::buffer(current_) + written_;
    // A short reply does not wait for the loop's next visit to the ring. Errors are left for the ring to report.
    if (rest.size() <= kLargestDirectWrite) {
      if (const ssize_t size = ::send(socket_.native_handle(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
          size > 0)
        return asio::post(socket_.get_executor(), [self = shared_from_this(), size] { self->on_write({}, size); });
    }
    socket_.async_write_some(
        rest, [self = shared_from_this()](std::error_code error, size_t size) { self->on_write(error, size); });
  }

  void on_write(std::error_code error, size_t size) {
    if (closed_) return;
    if (error) return fail();
    written_ += size;
    if (events_.on_written) events_.on_written();
    writing_ = false;
    write();
  }

  void fail() {
    broken_ = true;
    events_.on_broken();
  }

  asio::basic_stream_socket<asio::local::stream_protocol, asio::io_context::executor_type> socket_;
  Events events_;
  std::string input_ = std::string(kSmallestRead, '\0');
  std::string current_;
  std::string next_;
  size_t written_ = 0;
  bool reading_ = false;
  bool writing_ = false;
  bool flush_due_ = false;
  bool paused_ = false;
  bool ended_ = false;
  bool broken_ = false;
  bool closed_ = false;
};

Stream::Stream(Loop& loop, Fd socket, Events events)
    : state_(std::make_shared<State>(loop, std::move(socket), std::move(events))) {
  state_->read();
}

Stream::~Stream() { state_->close(); }
std::string& Stream::output() { return state_->output(); }
size_t Stream::backlog() const { return state_->backlog(); }
void Stream::refuse_input() { state_->refuse_input(); }
void Stream::pause_reading(bool paused) { state_->pause(paused); }

}  // namespace sandpool::io
