// One client request, from its frame to its reply.
#pragma once

#include <list>
#include <memory>

#include "core/ids.h"
#include "protocol/ops/daemon.h"
#include "protocol/replies.h"
#include "sandboxes/sandbox.h"
#include "server/audit_entry.h"

namespace sandpool::server {

class Connection;
class Request;

/// One op of the table, as the daemon serves it.
struct Route {
  protocol::OpInfo op;
  /// Parses the request's arguments, and calls the op's handler.
  std::function<io::Task<protocol::Map>(Request&)> serve;
  protocol::OpStats stats;
};

/// Moves a request's input and output while its handler waits. It is one of that handler's variables.
class Pump {
 public:
  Pump(const Pump&) = delete;
  Pump& operator=(const Pump&) = delete;

  /// There may be new input, or room for output.
  virtual void proceed() = 0;
  /// The request has ended, and its connection may go: let go of everything.
  virtual void close() = 0;
  /// The client has sent `cancel`. Unless this deals with that, and says so, the handler is cancelled.
  virtual bool take_cancel() { return false; }

 protected:
  /// Throws Failure if the request has ended.
  explicit Pump(Request& request);
  ~Pump();

  Request& request_;
};

class Request : public std::enable_shared_from_this<Request> {
 public:
  /// `route` is null if there is no such op.
  Request(Connection& connection, uint64_t id, std::string op, Route* route, Owner owner, protocol::Map arguments,
          size_t footprint);

  /// Only until the request has ended.
  Connection& connection() const { return connection_; }
  uint64_t id() const { return id_; }
  const std::string& op() const { return op_; }
  const Route& route() const { return *route_; }
  const Owner& owner() const { return owner_; }
  /// Root or the daemon's own user, acting for no tenant.
  bool is_from_operator() const;
  bool ended() const { return ended_; }
  TimePoint arrived() const { return arrived_; }

  /// Null if it is missing or is no text. Only before `parse`.
  const std::string* text_field(std::string_view name);
  /// The id in the field `sandbox`, likewise.
  const std::string* sandbox_id() { return text_field("sandbox"); }
  /// If that field has a name or an abbreviation, it gets the whole id.
  void set_sandbox(Result<std::shared_ptr<sandboxes::Sandbox>> found);
  /// The one that it names, which it keeps from its start. Throws if the caller had none with that id.
  const std::shared_ptr<sandboxes::Sandbox>& sandbox() { return sandbox_.value().value(); }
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

  /// The task that is to answer it.
  void set_task(const io::Task<>& task);
  void cancel();
  void proceed();

  // Input is the request's own `stdin` or `data`, then that of each `send`, which is answered as it is taken.
  /// Only the first call counts.
  void open_input(std::string first, bool more_follows);
  /// Throws if this request takes no more. The data is held back until `sender` gives it.
  void add_input(Request& sender, std::string data, bool last);
  /// For a `send`, once it may run. It is answered when its data has been taken.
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
  friend class Pump;

  struct Chunk {
    std::string data;
    size_t taken = 0;
    std::shared_ptr<Request> sender;
  };

  void end(bool succeeded, const protocol::Map* frame);
  void cancel_task() const;
  void release_frame(size_t bytes);

  Connection& connection_;
  uint64_t id_;
  std::string op_;
  Route* route_;
  Owner owner_;
  protocol::Map arguments_;
  std::optional<Result<std::shared_ptr<sandboxes::Sandbox>>> sandbox_;
  size_t held_;
  TimePoint arrived_ = Clock::now();
  std::unique_ptr<AuditEntry> audit_;
  std::optional<io::Task<>> task_;
  Pump* pump_ = nullptr;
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
