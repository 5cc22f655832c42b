// The daemon's calls: dispatch, the calls that are still open, and each one's flow control.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "guest/boot/boot.h"
#include "guest/channel/lane.h"
#include "guest/channel/port.h"
#include "protocol/guest.h"

namespace sandpool::guest {

class Calls;

/// A call that outlasts its handler. It is destroyed soon after it ends, and hears nothing in between.
/// The virtual functions may throw Failure, which ends the call with that error.
class Call {
 public:
  struct Id {
    Calls& calls;
    uint64_t number;
  };

  explicit Call(Id id) : id_(id) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  virtual void on_start() {}
  virtual void on_input(std::string_view /*data*/) {}
  /// Input from the lane, which needs no credit. Returns how much it took; after 0, call `resume_bulk_input`.
  virtual size_t on_bulk_input(std::string_view data) { return data.size(); }
  virtual void on_input_end() {}
  /// `can_emit` may have become true.
  virtual void on_room() {}
  /// The machine has been restored or the daemon has ended, so the caller is gone. The call ends after this.
  virtual void on_orphaned() {}
  /// For one that has ended. It then still hears `on_orphaned`, if its last frame may not have reached the daemon.
  virtual bool matters_until_delivered() const { return false; }
  virtual void on_cancel() { fail({Code::cancelled, "the request was cancelled"}); }

  /// Otherwise its frames wait while the guest's processes are held.
  virtual bool goes_on_while_held() const { return false; }

  bool ended() const { return ended_; }
  bool can_emit() const;
  /// Where to put some of `waiting` bytes of output: more than `kMaxChunk` if the lane is free. Empty if it must wait.
  std::span<char> room(size_t waiting);
  /// At most `kMaxChunk` bytes if `can_emit`, or else the start of what `room` gave.
  void emit(std::string_view event, std::string_view data);
  bool has_lane() const;
  void resume_bulk_input();
  void grant_input(size_t bytes);
  void finish(protocol::Map result);
  void fail(const Error& error);

 private:
  friend class Calls;
  void end(const protocol::Map& last_frame);

  Id id_;
  int64_t credit_ = protocol::guest::kOutputWindow;
  bool ended_ = false;
};

class Calls {
 public:
  explicit Calls(Devices devices);

  void configure(const protocol::guest::Init& init);
  bool batching() const { return port_.batching(); }
  /// The machine has become a clone or a copy, and its commands are about to go on.
  Callback on_new_identity;
  /// The machine runs again after a pause or a checkpoint.
  Callback on_resumed;
  /// Comes first in a machine that has been restored.
  Callback on_restored;
  /// Whether that op is to run even while the guest's processes are held, beyond those that make snapshots.
  std::function<bool(std::string_view op)> is_urgent;
  /// Before any op's handler.
  std::function<void(std::string_view op)> on_op;

  /// An op that `handler(arguments)` answers at once.
  template <class Arguments, class Handler>
  void answer(const std::string& op, Handler handler) {
    handlers_[op] = [this, handler = std::move(handler)](uint64_t id, protocol::Map fields) {
      reply(id, protocol::to_map(handler(protocol::from_map<Arguments>(std::move(fields)))));
    };
  }

  /// An op that opens the call that `make(id, arguments)` returns.
  template <class Arguments, class Make>
  void open_with(const std::string& op, Make make) {
    handlers_[op] = [this, make = std::move(make)](uint64_t id, protocol::Map fields) {
      keep(id, make(Call::Id{*this, id}, protocol::from_map<Arguments>(std::move(fields))));
    };
  }

  /// An op that opens a `Kind(id, arguments, context...)`.
  template <class Arguments, class Kind, class... Context>
  void open(const std::string& op, Context&... context) {
    open_with<Arguments>(op, [&context...](Call::Id id, Arguments&& arguments) {
      return std::make_unique<Kind>(id, std::move(arguments), context...);
    });
  }

 private:
  friend class Call;

  void receive(protocol::Map frame);
  void dispatch(protocol::Map frame);
  void reply(uint64_t id, protocol::Map result);
  void keep(uint64_t id, std::unique_ptr<Call> call);
  void notify(uint64_t id, const std::function<void(Call&)>& event);
  void retire(uint64_t id);
  void take_arrivals();
  void offer_room();
  void forget_all();

  Port port_;
  Lane lane_;
  struct Arrival {
    uint64_t call;
    protocol::guest::LanePiece piece;
    std::optional<std::string_view> untaken{};  ///< Once it is loaded.
  };
  std::deque<Arrival> arrivals_;
  /// What came while the processes were held. The daemon's limits on calls and their credit bound it.
  std::deque<protocol::Map> postponed_;
  std::string chunk_ = std::string(protocol::guest::kMaxChunk, '\0');
  std::map<std::string, std::function<void(uint64_t, protocol::Map)>> handlers_;
  std::map<uint64_t, std::unique_ptr<Call>> open_;
  /// Calls that have ended, each with the position of its last frame's end.
  std::deque<std::pair<uint64_t, std::shared_ptr<Call>>> undelivered_;
  uint64_t last_offered_ = 0;
};

}  // namespace sandpool::guest
