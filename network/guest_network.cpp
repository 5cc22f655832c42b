#include "network/guest_network.h"

#include <algorithm>

#include "core/logs/log.h"
#include "io/unix_socket.h"

namespace sandpool::network {
namespace {

constexpr size_t kMostUnsentFrames = 256 * kKiB;
constexpr Millis kFirstReplugDelay{250};
constexpr Millis kLongestReplugDelay = std::chrono::minutes(1);

template <class Plain>
std::string_view bytes_of(const Plain& plain) {
  return {reinterpret_cast<const char*>(&plain), sizeof plain};
}

}  // namespace

GuestNetwork::GuestNetwork(HostNetwork& networks, std::shared_ptr<channel::Agent> agent, Firewall::Settings settings)
    : networks_(networks), agent_(std::move(agent)), firewall_(networks, std::move(settings)), retry_(networks.loop()) {
  plug();
}

GuestNetwork::~GuestNetwork() {
  try {
    unplug();
  } catch (const std::exception& exception) {
    log::warning("cannot end a sandbox's network", {{"error", exception.what()}});
  }
}

void GuestNetwork::plug() {
  link_ = std::make_unique<Link>();
  plugged_at_ = Clock::now();
  const auto on_done = [this](const Result<protocol::Value>& end) {
    replug(end.ok() ? "its agent ended it" : end.error().message);
  };
  const auto on_output = [this](std::string_view /*event*/, std::string frames) {
    link_->outbound.push_back(std::move(frames));
    to_helper();
  };
  try {
    link_->call = agent_->call("network", {}, {on_done, on_output, [this] { to_guest(); }, true});
  } catch (const Failure& failure) {
    return replug(failure.what());
  }
  networks_.start_helper().then(link_->lifetime.guard([this](Result<std::shared_ptr<Helper>> helper) {
    helper.ok() ? on_helper(std::move(helper.value())) : replug(helper.error().message);
  }));
}

void GuestNetwork::unplug() {
  if (const auto link = std::move(link_)) agent_->abandon(link->call);
}

void GuestNetwork::replug(const std::string& why) {
  if (elapsed(plugged_at_) > kLongestReplugDelay) retry_delay_ = {};
  retry_delay_ = std::clamp(2 * retry_delay_, kFirstReplugDelay, kLongestReplugDelay);
  log::warning("a sandbox's network is down",
               {{"sandbox", firewall_.sandbox()}, {"error", why}, {"retry_in", format_duration(retry_delay_)}});
  unplug();
  retry_.after(retry_delay_, [this] { plug(); });
}

void GuestNetwork::on_helper(std::shared_ptr<Helper> helper) {
  Link& link = *link_;
  io::Loop& loop = networks_.loop();
  const auto on_data = [this](std::string_view frames) {
    active_ = true;
    link_->inbound.append(frames);
    to_guest();
  };
  link.frames.emplace(
      loop, std::move(helper->frames),
      io::Stream::Events{on_data, [this] { replug("sandpool-net has ended"); }, [] {}, [this] { to_helper(); }});
  link.dials.emplace(loop, std::move(helper->dials), [this, &link] {
    if (const auto dial = hear<Dial>(link.dials.value())) {
      Fd socket;
      const int error = firewall_.dial(*dial, socket);
      tell(link.dials.value(), bytes_of(error), socket.get());
    }
  });
  link.lookups.emplace(loop, std::move(helper->lookups), [this, &link] {
    if (const auto lookup = hear<Lookup>(link.lookups.value()))
      firewall_.look_up(
          *lookup, link.lifetime.guard([&, this](const Found& found) { tell(link.lookups.value(), bytes_of(found)); }));
  });
  link.helper = std::move(helper);
  to_helper();
}

void GuestNetwork::to_helper() {
  Link& link = *link_;
  if (!link.frames || link.frames->backlog() >= kMostUnsentFrames) return;
  for (const std::string& frames : std::exchange(link.outbound, {})) {
    link.frames->output() += frames;
    agent_->consumed(link.call, frames.size());
  }
}

void GuestNetwork::to_guest() {
  Link& link = *link_;
  link.inbound.consume(agent_->write(link.call, link.inbound.view()));
  if (link.frames) link.frames->pause_reading(!link.inbound.empty());
}

template <class Question>
std::optional<Question> GuestNetwork::hear(const io::Watch& from) {
  Question question;
  const ssize_t got = recv(from.fd(), &question, sizeof question, MSG_TRUNC);
  if (got == sizeof question) return question;
  if (got >= 0 || errno != EAGAIN) replug(got > 0 ? "sandpool-net broke its protocol" : "sandpool-net has ended");
  return {};
}

void GuestNetwork::tell(const io::Watch& to, std::string_view answer, int fd) {
  try {
    io::send_with_fds(to.fd(), answer, {&fd, fd < 0 ? 0U : 1U});
  } catch (const Failure& failure) {
    replug(failure.what());
  }
}

}  // namespace sandpool::network
