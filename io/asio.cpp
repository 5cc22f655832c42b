// Asio's own implementation, compiled once.
#include <utility>

#ifdef ASIO_HAS_IO_URING
#include <liburing.h>

namespace {

// Asio 1.22 gives its cancellations no user data, and liburing leaves in an entry what its last use put there. Once the
// ring had wrapped round, a cancellation's result would complete some other operation.
io_uring_sqe* get_cleared_sqe(io_uring* ring) {
  io_uring_sqe* entry = io_uring_get_sqe(ring);
  if (entry != nullptr) io_uring_sqe_set_data(entry, nullptr);
  return entry;
}

}  // namespace

#define io_uring_get_sqe get_cleared_sqe
#endif

#include <asio/impl/src.hpp>
