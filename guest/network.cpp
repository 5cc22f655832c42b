// `network`: the guest has an interface for as long as this call lasts, and the call's streams carry its frames.
#include <unistd.h>

#include "core/text.h"
#include "guest/closings.h"
#include "guest/interface.h"
#include "guest/ops.h"
#include "protocol/ethernet.h"

namespace sandpool::guest {
namespace {

constexpr const char* kResolverSettings = "/run/sandpool/resolv.conf";

class NetworkCall final : public Call {
 public:
  static inline NetworkCall* current = nullptr;

  NetworkCall(Id id, protocol::Empty /*none*/, const Surroundings& surroundings) : Call(id) {
    if (!surroundings.own_kernel) closings_.emplace();
  }
  ~NetworkCall() override {
    if (current == this) current = nullptr;
  }

  void plug() {
    if (tap_ || ended()) return;
    tap_.emplace(make_interface(), [this] { on_room(); }).want(true, false);
    write_text(kResolverSettings, cat("nameserver ", protocol::ethernet::kGateway, "\n"));
  }

  /// With no route, a program fails at once instead of waiting for an answer.
  void unplug() { tap_.reset(); }
  bool is_closing() const { return closings_ && closings_->under_way(); }

 private:
  void on_start() override {
    current = this;
    plug();
    grant_input(protocol::guest::kMaxInputWindow);
  }

  void on_input(std::string_view data) override {
    input_.append(data);
    protocol::ethernet::take_packets(input_, [this](std::string_view frame) {
      std::string copy;
      if (closings_) {
        closings_->on_inbound(copy = frame);
        frame = copy;
      }
      if (tap_) std::ignore = write(tap_->fd(), frame.data(), frame.size());
    });
    if ((taken_ += data.size()) >= protocol::guest::kMaxInputWindow / 2) grant_input(std::exchange(taken_, 0));
  }

  void on_room() override {
    if (!tap_) return;
    std::string frames;
    while (can_emit() && frames.size() + 2 + frame_.size() <= protocol::guest::kMaxChunk) {
      const ssize_t got = read(tap_->fd(), frame_.data(), frame_.size());
      if (got < 0 && errno != EAGAIN) return unplug();  // root has deleted it
      if (got <= 0) break;
      const std::string_view frame(frame_.data(), got);
      if (closings_) closings_->on_outbound(frame);
      protocol::ethernet::append_packet(frames, frame);
    }
    if (!frames.empty()) emit("data", frames);
    tap_->want(can_emit(), false);
  }

  void on_orphaned() override { unplug(); }

  void on_cancel() override {
    unplug();
    Call::on_cancel();
  }

  std::optional<Poll> tap_;
  std::optional<Closings> closings_;
  ByteQueue input_;
  size_t taken_ = 0;
  std::string frame_ = std::string(protocol::ethernet::kMtu + protocol::ethernet::kHeader, '\0');
};

/// `unplug`: takes the interface down until the guest is resumed, if no connection is left.
class UnplugCall final : public Call {
 public:
  UnplugCall(Id id, protocol::Empty /*none*/) : Call(id) {}

 private:
  // A first wait lets the interface hear of what has just been closed.
  void on_start() override {
    timer_.after(Millis(2), [this] {
      if (ended()) return;
      NetworkCall* network = NetworkCall::current;
      if (network != nullptr && network->is_closing() && Clock::now() < deadline_) return on_start();
      if (network != nullptr && !interface_in_use()) network->unplug();
      interface_in_use() ? fail({Code::conflict, "it has connections open"}) : finish({});
    });
  }

  TimePoint deadline_ = Clock::now() + std::chrono::seconds(2);
  Timer timer_;
};

}  // namespace

void add_network_ops(Calls& calls, const Surroundings& surroundings) {
  write_text(kResolverSettings, "");
  std::ignore = symlink(kResolverSettings, "/etc/resolv.conf");  // a disk that is booted again has it
  calls.open<protocol::Empty, NetworkCall>("network", surroundings);
  calls.open<protocol::Empty, UnplugCall>("unplug");
  calls.on_resumed = [] {
    if (NetworkCall::current != nullptr) NetworkCall::current->plug();
  };
}

}  // namespace sandpool::guest
