#include "workspaces/delivery.h"

#include <fcntl.h>

#include "core/scope_exit.h"
#include "core/text.h"

namespace sandpool::workspaces {
namespace {

std::string too_long() { return "it took more than " + format_duration(kLongestDelivery); }

io::Task<> send_archive(io::Loop& loop, io::Workers& readers, channel::Agent& agent, const std::string& op,
                        const protocol::Map& how, const std::string& archive) {
  std::optional<Status> outcome;
  io::Condition<> news(loop);
  const auto on_done = [&](const Result<protocol::Value>& result) {
    outcome = result.ok() ? Status(kOk) : result.error();
    news.notify_all(kOk);
  };
  const channel::Agent::CallId call =
      agent.call(op, how, {.on_done = on_done, .on_input_room = [&] { news.notify_all(kOk); }});
  const ScopeExit abandon([&] { agent.abandon(call); });

  const Fd file = open_file(archive, O_RDONLY);
  std::string buffer(protocol::guest::kLaneSlot, '\0');
  for (uint64_t offset = 0; offset < size_of(file) && !outcome; offset += buffer.size()) {
    std::string_view rest = co_await readers.run([&] { return read_at(file, offset, buffer, archive); });
    while (!rest.empty() && !outcome) {
      const size_t taken = agent.write(call, rest);
      rest.remove_prefix(taken);
      if (taken == 0) co_await news.wait();
    }
  }
  while (!outcome && !agent.end_input(call)) co_await news.wait();
  while (!outcome) co_await news.wait();
  outcome.value().value();
}

}  // namespace

io::Task<> unpack_in_guest(io::Loop& loop, io::Workers& readers, std::shared_ptr<channel::Agent> agent, std::string op,
                           protocol::Map how, std::string archive) {
  co_await io::with_timeout(loop, send_archive(loop, readers, *agent, op, how, archive), kLongestDelivery, too_long());
}

io::Task<> mount_in_guest(io::Loop& loop, std::shared_ptr<channel::Agent> agent, protocol::guest::Workspace how) {
  const io::Task<protocol::Value> mounted = agent->ask("open_workspace", protocol::to_map(how));
  co_await io::with_timeout(loop, mounted, kLongestDelivery, too_long());
}

}  // namespace sandpool::workspaces
