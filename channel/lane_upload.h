// Gathers one call's input into the slots of the lane. While a call has bytes there, all its input goes that way, and
// other calls use the channel.
#pragma once

#include <deque>

#include "io/lane.h"
#include "protocol/guest.h"

namespace sandpool::channel {

class LaneUpload {
 public:
  /// Any of these may destroy the upload, except `announce`.
  struct Events {
    std::function<void(uint64_t call, protocol::guest::LanePiece)> announce;
    /// `write` may take more, or the call no longer has the lane.
    std::function<void(uint64_t call)> on_room;
    std::function<void(const Error&)> on_failure;
  };

  LaneUpload(io::Loop& loop, io::Lane& lane, Events events) : lane_(lane), events_(std::move(events)), linger_(loop) {}

  /// 0 if the lane is free.
  uint64_t owner() const { return pieces_.empty() ? 0 : owner_; }
  /// Returns how much it took. A slot that is not full goes `linger` after its first byte, or once the guest is ready.
  size_t write(uint64_t call, std::string_view data, Millis linger);
  /// No more is coming.
  void flush();
  /// The guest has used the oldest piece. Throws Failure if there is none.
  void on_freed();

 private:
  struct Piece {
    protocol::guest::LanePiece range;
    std::string staged{};  ///< Its last bytes, which wait for the write that is under way.
    size_t written = 0;
    bool closed = false;
    bool announced = false;
  };

  void write_staged();
  void announce_ready();

  io::Lane& lane_;
  Events events_;
  uint64_t owner_ = 0;
  std::deque<Piece> pieces_;
  io::Timer linger_;
  bool lingered_ = false;
  bool writing_ = false;
};

}  // namespace sandpool::channel
