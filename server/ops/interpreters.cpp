// The handlers of protocol/ops/interpreters.h.
#include "server/interpreters.h"

#include "protocol/frames.h"
#include "server/checks.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;

/// With the largest results, two collected streams still fit in one frame.
constexpr size_t kMostCodeOutput = 5 * kMiB;
/// The results, and an exception whose message and traceback are each as long as any output.
constexpr size_t kLargestOutcome = 14 * kMiB;
/// However low `max_output` is, this much of an exception is kept.
constexpr size_t kLeastOfException = 64 * kKiB;

/// Returns whether it had to cut.
bool keep_both_ends(std::string& text, size_t most) {
  if (text.size() <= most) return false;
  const auto letter_at = [&](size_t at) {
    for (int left = 3; left > 0 && (text[at] & 0xc0) == 0x80; --left) ++at;
    return at;
  };
  const size_t from = letter_at(most / 2 - 8);
  text.replace(from, letter_at(text.size() - most / 2) - from, "\n...\n");
  return true;
}

/// Puts together what the interpreter has sent while the code ran, and its answer.
class Outcome {
 public:
  Outcome(Request& request, bool streams_results) : request_(request), streams_results_(streams_results) {}

  void add_part(std::string_view data) {
    if ((size_ += data.size()) > kLargestOutcome) Relay::malformed("its results are too large");
    frames_.feed(data);
    try {
      while (auto frame = frames_.next()) add(protocol::from_result<protocol::CodeOutcome>(std::move(frame->value())));
    } catch (const Failure& failure) {
      Relay::malformed(failure.what());
    }
  }

  protocol::CodeResult finish(protocol::CodeResult result, size_t max_output) {
    add({std::move(result.results), std::move(result.exception)});
    result.results = std::move(results_);
    if (!(result.exception = std::move(exception_))) return result;
    const size_t taken = std::min(results_size_ + result.out.data.size() + result.err.data.size(), kLargestOutcome);
    const size_t most = std::clamp(max_output, kLeastOfException, (protocol::kMaxFrame - kMiB - taken) / 2);
    for (std::string* text : {&result.exception->message, &result.exception->traceback})
      result.truncated = keep_both_ends(*text, most) || result.truncated;
    return result;
  }

 private:
  void add(protocol::CodeOutcome part) {
    if (!exception_) exception_ = std::move(part.exception);  // the answer has only the start of a long one
    for (protocol::Shown& shown : part.results) {
      std::string encoded;
      protocol::encode(protocol::to_map(results_.emplace_back(std::move(shown))), encoded);
      results_size_ += encoded.size();
      if (streams_results_) request_.emit("result", std::move(encoded));
    }
  }

  Request& request_;
  bool streams_results_;
  protocol::FrameReader frames_{kLargestOutcome};
  size_t size_ = 0;
  std::vector<protocol::Shown> results_;
  size_t results_size_ = 0;
  std::optional<protocol::Raised> exception_;
};

io::Task<protocol::CodeResult> run_code(Request& request, InSandbox<protocol::RunCodeRequest> run) {
  const sandboxes::Sandbox& sandbox = *request.sandbox();
  if (run.code.size() > protocol::kLargestCode) {
    throw Failure(Code::too_large, cat("field 'code' has ", run.code.size(), " bytes and the limit is ",
                                       format_size(protocol::kLargestCode), "; put data in a file"));
  }
  validate_delivery(run);
  require_within("max_output", run.max_output, 0, kMostCodeOutput);
  if (run.stream_results && !run.stream)
    throw Failure(Code::bad_request, "field 'stream_results' needs `stream`; set it too");
  protocol::guest::ForInterpreter code = for_interpreter(sandbox, run, run.which);
  Outcome outcome(request, run.stream_results);
  Relay::Call call{"run_code_in", {}, {run.stream, run.window}, run.max_output};
  call.on_outcome = [&outcome](std::string_view data) { outcome.add_part(data); };
  if (run.which.interpreter || run.which.language) {
    call.arguments = part_of(code);
  } else {  // as every agent takes it
    sandbox.apply_defaults(run);
    run.env.merge(code.env);
    call.op = "run_code";
    call.arguments = part_of<protocol::RunCode>(run);
  }
  Relay relay(request, sandbox, std::move(call));
  co_await relay.run();
  co_return outcome.finish(relay.result_with_output<protocol::CodeResult, protocol::CodeOutcome>(), run.max_output);
}

io::Task<protocol::InterpreterInfo> start_interpreter(Request& request, InSandbox<protocol::StartInterpreter> start) {
  protocol::guest::ForInterpreter arguments =
      for_interpreter(*request.sandbox(), {start, "", std::move(start.env)}, std::move(start.which));
  return call_agent<protocol::InterpreterInfo>(request, {"start_interpreter", part_of(arguments)});
}

io::Task<protocol::Empty> pass_on_as_user(Request& request, InSandbox<protocol::OfInterpreter> which) {
  protocol::Actor actor{which.user};
  request.sandbox()->apply_defaults(actor);
  which.user = actor.user;
  return call_agent<protocol::Empty>(request, {request.op(), part_of<protocol::OfInterpreter>(which)});
}

}  // namespace

void add_interpreter_ops(Router& router) {
  router.add<"run_code">(run_code);
  router.add<"start_interpreter">(start_interpreter);
  router.add<"restart_interpreter">(pass_on_as_user);
  router.add<"remove_interpreter">(pass_on_as_user);
}

}  // namespace sandpool::server
