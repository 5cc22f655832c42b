// `network`: the guest has an interface for as long as this call lasts, and the call's streams carry its frames.
#include <poll.h>
#include <unistd.h>

#include "core/scope_exit.h"
#include "core/text.h"
#include "guest/copies/hold.h"
#include "guest/network/connections.h"
#include "guest/network/datagrams.h"
#include "guest/network/interface.h"
#include "guest/network/name_server.h"
#include "guest/network/own_connections.h"
#include "guest/ops.h"
#include "protocol/ethernet.h"

namespace sandpool::guest {
namespace {

/// Only where the guest has no kernel of its own. They outlast each interface.
struct Sockets {
  Platform platform;
  Connections connections{};
  Datagrams datagrams{};

  void while_held(const Callback& task) const {
    const ScopeExit release([was_held = processes_are_held()] {
      if (!was_held) release_processes();
    });
    hold_processes(platform);
    task();
  }
};

class NetworkCall final : public Call {
 public:
  static inline NetworkCall* current = nullptr;
  /// The interface of a call whose daemon has ended. The next call takes it over, so connections go on.
  static inline std::optional<Poll> kept_tap;

  NetworkCall(Id id, protocol::Empty /*none*/, std::optional<Sockets>& sockets) : Call(id), sockets_(sockets) {}
  ~NetworkCall() override {
    if (current == this) current = nullptr;
  }

  void plug() {
    if (ended()) return;
    if (kept_tap) tap_.emplace(std::move(*kept_tap), [this] { on_room(); }).want(true, false);
    kept_tap.reset();
    if (!tap_) {
      tap_.emplace(make_interface(), [this] { on_room(); }).want(true, false);
      use_name_server(protocol::ethernet::kRouter);
    }
    // Also after an `unplug` that failed halfway.
    if (sockets_ && sockets_->datagrams.any_disconnected())
      sockets_->while_held([this] { sockets_->datagrams.reconnect(); });
  }

  /// With no route, a program fails at once instead of waiting for an answer.
  void unplug() { tap_.reset(); }

  /// The processes must be held, or they would make new ones. Returns whether none is left.
  bool reset_connections() {
    Connections& connections = sockets_.value().connections;
    const auto send = [this](std::string_view frame) {
      if (tap_) std::ignore = write(tap_->fd(), frame.data(), frame.size());
      read_frames(true);
    };
    const auto await_answers = [&] {
      for (pollfd ready{tap_ ? tap_->fd() : -1, POLLIN, 0}; tap_ && !connections.empty() && poll(&ready, 1, 5) > 0;)
        read_frames(true);
    };
    read_frames(true);
    for (int round = 0; round < 4 && tap_ && !connections.empty(); ++round) {
      if (round > 1) connections.cut_waits_short(send, await_answers);
      connections.send_resets(send);
      await_answers();
    }
    return !tap_ || (connections.empty() && !any_is_connecting());
  }

 private:
  /// A reset needs the router to answer for its hardware address.
  bool goes_on_while_held() const override { return sockets_.has_value(); }

  void on_start() override {
    current = this;
    plug();
    grant_input(protocol::guest::kMaxInputWindow);
  }

  void on_input(std::string_view data) override {
    input_.append(data);
    protocol::ethernet::take_packets(input_, [this](std::string_view frame) {
      std::string copy;
      if (sockets_) {
        if (const auto answer = sockets_->connections.on_inbound(copy = frame); answer && can_emit()) {
          std::string packet;
          protocol::ethernet::append_packet(packet, *answer);
          emit("data", packet);
        }
        frame = copy;
      }
      if (tap_) std::ignore = write(tap_->fd(), frame.data(), frame.size());
    });
    if ((taken_ += data.size()) >= protocol::guest::kMaxInputWindow / 2) grant_input(std::exchange(taken_, 0));
  }

  void on_room() override { read_frames(false); }

  /// With `regardless`, it reads even those that it has no room to pass on.
  void read_frames(bool regardless) {
    if (!tap_) return;
    std::string frames;
    while ((regardless || can_emit()) && frames.size() + 2 + frame_.size() <= protocol::guest::kMaxChunk) {
      const ssize_t got = read(tap_->fd(), frame_.data(), frame_.size());
      if (got < 0 && errno != EAGAIN) return unplug();  // root has deleted it
      if (got <= 0) break;
      const std::string_view frame(frame_.data(), got);
      if (sockets_) sockets_->connections.on_outbound(frame);
      protocol::ethernet::append_packet(frames, frame);
    }
    if (!frames.empty() && can_emit()) emit("data", frames);
    tap_->want(can_emit(), false);
  }

  void on_orphaned() override {
    if (tap_) kept_tap.emplace(std::move(*tap_), [] {}).want(false, false);
    unplug();
  }

  // Once this interface has gone, its connections could no longer answer.
  void on_cancel() override {
    if (sockets_ && !sockets_->connections.empty()) sockets_->while_held([this] { reset_connections(); });
    unplug();
    use_name_server(kRefusingNameServer);
    Call::on_cancel();
  }

  std::optional<Poll> tap_;
  std::optional<Sockets>& sockets_;
  ByteQueue input_;
  size_t taken_ = 0;
  std::string frame_ = std::string(protocol::ethernet::kMtu + protocol::ethernet::kHeader, '\0');
};

/// `unplug`: ends all use of the interface, and takes that down until the guest is resumed. Its processes are held.
class UnplugCall final : public Call {
 public:
  UnplugCall(Id id, protocol::Empty /*none*/, Sockets& sockets) : Call(id), sockets_(sockets) {}

 private:
  void on_start() override {
    NetworkCall* network = NetworkCall::current;
    if (!has_datagram_sockets_) {
      if (network != nullptr && !network->reset_connections()) return wait();
      has_datagram_sockets_ = sockets_.datagrams.disconnect();
      time_own_connections_out();
      if (network != nullptr) network->unplug();
    }
    if (!sockets_to_own_address().empty()) return wait();
    finish(protocol::to_map(protocol::guest::Unplugged{*has_datagram_sockets_}));
  }

  void wait() {
    if (Clock::now() > deadline_) throw Failure(Code::conflict, "one of its connections does not end");
    timer_.after(Millis(100), [this] { try_again(); });
  }

  void try_again() {
    try {
      if (!ended()) on_start();
    } catch (const std::exception& exception) {
      fail(to_error(exception));
    }
  }

  Sockets& sockets_;
  std::optional<bool> has_datagram_sockets_;  ///< Known once the interface is down.
  TimePoint deadline_ = Clock::now() + protocol::guest::kLongestUnplug;
  Timer timer_;
};

}  // namespace

void add_network_ops(Calls& calls, const Platform& platform) {
  start_refusing_name_server();
  static std::optional<Sockets> sockets;
  calls.open<protocol::Empty, NetworkCall>("network", sockets);
  if (!platform.own_kernel) calls.open<protocol::Empty, UnplugCall>("unplug", sockets.emplace(Sockets{platform}));
  calls.on_restored = [] {
    NetworkCall::kept_tap.reset();
    if (NetworkCall::current == nullptr) use_name_server(kRefusingNameServer);
  };
  calls.is_urgent = [](std::string_view op) { return op == "network" && NetworkCall::kept_tap; };
  calls.on_resumed = [] {
    if (NetworkCall::current != nullptr) NetworkCall::current->plug();
  };
}

}  // namespace sandpool::guest
