// One client request, from its frame to its reply.
#pragma once

#include <list>
#include <memory>

#include "core/ids.h"
#include "protocol/replies.h"
#include "server/audit_entry.h"

namespace sandpool::server {

class Connection;

/// The work of a request that cannot be answered at once.
class Operation {
 public:
  virtual ~Operation() = default;
  /// The client asks it to end. It must still answer the request.
  virtual void cancel() = 0;
  /// There may be new input, or room for output.
  virtual void proceed() {}
  /// The request has been answered or its client has gone: let go of everything. It is destroyed later.
  virtual void close() = 0;
};

class Request : public std::enable_shared_from_this<Request> {
 public:
  Request(Connection& connection, uint64_t id, std::string op, Owner owner, protocol::Map arguments, size_t footprint);

  Connection& connection() const { return connection_; }
  uint64_t id() const { return id_; }
  const std::string& op() const { return op_; }
  const Owner& owner() const { return owner_; }
  bool ended() const { return ended_; }
  TimePoint arrived() const { return arrived_; }

  /// The sandbox that it names, if it does so properly. Empty after `parse`, unless this was called before.
  const std::string& sandbox();
  /// Once only. Throws `bad_request`.
  template <class Arguments>
  Arguments parse() {
    return protocol::from_map<Arguments>(std::move(arguments_));
  }

  void reply(protocol::Map result);
  void fail(Error error);
  /// Runs a step of this request's work. Any exception ends this request, and nothing else.
  template <class Step>
  void attempt(const Step& step) {
    try {
      step();
    } catch (const std::exception& exception) {
      fail_with(exception);
    }
  }
  void fail_with(const std::exception& exception);
  /// Ends it with no answer, as its client has gone.
  void abandon();
  void emit(std::string_view event, std::string data);
  /// From here on, an error says that the command may have started.
  void mark_started() { may_have_started_ = true; }

  /// Call this before the operation can answer.
  template <class Kind, class... Parts>
  Kind& start(Parts&&... parts) {
    operation_ = std::make_unique<Kind>(*this, std::forward<Parts>(parts)...);
    return static_cast<Kind&>(*operation_);
  }
  bool has_operation() const { return operation_ != nullptr; }
  void cancel();
  void proceed();

  // Input is the request's own `stdin` or `data`, then that of each `send`, which is answered as it is taken.
  /// Only the first call counts.
  void open_input(std::string first, bool more_follows);
  /// Throws if this request takes no more. The data is held back until `sender` gives it.
  void add_input(Request& sender, std::string data, bool last);
  /// For a `send`, once it may run.
  void give_input();
  /// A `send` was refused. Rather than go on with a gap in its input, the request fails.
  void lose_input();
  std::string_view input() const;
  void take_input(size_t bytes);
  bool input_finished() const { return input_ended_ && input_.empty(); }
  /// Whether it depends on a `send` that has not come yet.
  bool awaits_input() const { return !input_ended_ && input_.empty(); }

  /// Output credit from `credit` requests. It may arrive before the request has started.
  void add_credit(uint64_t bytes);
  uint64_t take_credit() { return std::exchange(credit_, 0); }

 private:
  struct Chunk {
    std::string data;
    size_t taken = 0;
    std::shared_ptr<Request> sender;
  };

  void end(bool succeeded, const protocol::Map* frame);
  void release_frame(size_t bytes);

  Connection& connection_;
  uint64_t id_;
  std::string op_;
  Owner owner_;
  protocol::Map arguments_;
  std::string sandbox_;
  size_t held_;
  TimePoint arrived_ = Clock::now();
  std::unique_ptr<AuditEntry> audit_;
  std::unique_ptr<Operation> operation_;
  std::list<Chunk> input_;
  std::weak_ptr<Request> target_;  ///< of a `send`
  bool given_ = false;
  bool input_lost_ = false;
  uint64_t credit_ = 0;
  bool input_opened_ = false;
  bool input_ended_ = false;
  bool may_have_started_ = false;
  bool ended_ = false;
};

}  // namespace sandpool::server
