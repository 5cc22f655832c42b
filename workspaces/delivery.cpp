#include "workspaces/delivery.h"

#include <fcntl.h>

#include "core/text.h"

namespace sandpool::workspaces {

io::Future<> call_guest(io::Loop& loop, std::shared_ptr<channel::Agent> agent, std::string op,
                        protocol::guest::Workspace how, io::Workers* readers, std::string input) {
  std::optional<Status> outcome;
  std::function<void(Status)> wake = [](const Status& /*nobody waits*/) {};
  const auto news = [&] {
    const io::Promise<> heard(loop);
    wake = heard.callback();
    return heard.future();
  };
  const auto on_done = [&](const Result<protocol::Value>& result) {
    outcome = result.ok() ? Status(kOk) : result.error();
    wake(kOk);
  };
  io::Timer deadline(loop);
  deadline.after(kLongestDelivery, [&] {
    on_done(Error{Code::timeout, "it took more than " + format_duration(kLongestDelivery)});
  });
  const channel::Agent::CallId call =
      agent->call(op, protocol::to_map(how), {.on_done = on_done, .on_input_room = [&] { wake(kOk); }});
  const std::shared_ptr<void> abandon(nullptr, [&](void* /*none*/) { agent->abandon(call); });

  if (readers != nullptr) {
    const Fd file = open_file(input, O_RDONLY);
    std::string buffer(protocol::guest::kLaneSlot, '\0');
    for (uint64_t offset = 0; offset < size_of(file) && !outcome; offset += buffer.size()) {
      std::string_view rest;
      co_await io::on_worker(*readers, [&] { rest = read_at(file, offset, buffer, input); });
      while (!rest.empty() && !outcome) {
        const size_t taken = agent->write(call, rest);
        rest.remove_prefix(taken);
        if (taken == 0) co_await news();
      }
    }
    while (!outcome && !agent->end_input(call)) co_await news();
  }
  while (!outcome) co_await news();
  co_return outcome.value().value();
}

}  // namespace sandpool::workspaces
