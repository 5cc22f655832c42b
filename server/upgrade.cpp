// The part of the server that hands over to a new release. To the sandboxes that is a crash, at a moment of its choice.
#include "core/logs/audit.h"
#include "core/logs/log.h"
#include "server/server.h"

namespace sandpool::server {
namespace {

constexpr Millis kUpgradePoll{2};
/// New clients wait no longer than this for the old daemon's last requests.
constexpr Millis kLastRequests{1000};
/// Sandboxes wait this long for the new daemon, however short `limits.downtime` is.
constexpr Millis kLongestHandover = std::chrono::minutes(1);

}  // namespace

io::Task<> Server::upgrade() {
  if (std::exchange(upgrading_, true)) throw Failure(Code::conflict, "an upgrade is under way; wait for it to end");
  const auto check_successor = [this, running = config_](const std::stop_token& stop) {
    if (const Config next = read_config_(); next.state_dir != running.state_dir || next.socket != running.socket)
      throw Failure(Code::bad_request, "state_dir and socket cannot change in an upgrade");
    successor_.prepare(stop);
  };
  try {
    co_await upgrader_.emplace(loop_, 1).run(check_successor);
  } catch (const Failure& failure) {
    upgrading_ = false;
    throw Failure(failure.error().code, cat("the daemon was not upgraded, and goes on as it was: ", failure.what()));
  }
  tasks_.spawn(hand_over());
}

io::Task<> Server::hand_over() {
  log::info("upgrading", {{"drain", format_duration(config_.limits.drain)}});
  // It serves as usual while the requests end that are open now.
  const TimePoint asked = Clock::now();
  const auto has_old_requests = [&](const auto& entry) { return entry.second->has_request_from_before(asked); };
  while (std::ranges::any_of(connections_, has_old_requests) && elapsed(asked) < config_.limits.drain)
    co_await io::sleep(loop_, 10 * kUpgradePoll);
  if (router_.stopping()) co_return;

  handing_over_ = true;
  listener_.value().stop_accepting();
  for (const TimePoint since = Clock::now(); !connections_.empty() && elapsed(since) < kLastRequests;) {
    for (const auto& entry : connections_) entry.second->retire_if_quiet();
    co_await io::sleep(loop_, kUpgradePoll);
  }
  co_await endings_.flush();
  if (router_.stopping()) co_return;

  const Inheritance inheritance{listener_.value().share(), listener_.value().owns_file()};
  audit::flush();
  log::flush();
  try {
    state_dir_.note_drained(router_.drained());  // in case that failed at the time
    configure_supervisor(std::max(config_.limits.downtime, kLongestHandover));
    successor_.exec(inheritance);
  } catch (const Failure& failure) {
    log::error("the daemon was not upgraded, and goes on as it was", {{"error", failure.what()}});
  }
  io::contain([&] { configure_supervisor(config_.limits.downtime); });
  upgrading_ = handing_over_ = false;
  listener_.value().accept_again();
}

}  // namespace sandpool::server
