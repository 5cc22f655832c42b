#include "network/guest_network.h"

#include <algorithm>

#include "core/logs/log.h"
#include "io/unix_socket.h"

namespace sandpool::network {
namespace {

constexpr size_t kMostUnsentFrames = 256 * kKiB;
constexpr Millis kFirstRetryDelay{250};
constexpr Millis kLongestRetryDelay = std::chrono::minutes(1);

template <class Plain>
std::string_view bytes_of(const Plain& plain) {
  return {reinterpret_cast<const char*>(&plain), sizeof plain};
}

}  // namespace

GuestNetwork::GuestNetwork(HostNetwork& host, std::shared_ptr<channel::Agent> agent, Firewall::Settings settings,
                           HelperSupervision supervision, SurvivingHelpers survived)
    : host_(host),
      agent_(std::move(agent)),
      firewall_(host, std::move(settings)),
      supervision_(std::move(supervision)),
      survived_(std::move(survived)),
      tasks_(host.loop()) {
  tasks_.spawn(keep_connected());
}

GuestNetwork::~GuestNetwork() {
  try {
    end_session();
  } catch (const std::exception& exception) {
    log::warning("cannot end a sandbox's network", {{"error", exception.what()}});
  }
}

io::Task<> GuestNetwork::keep_connected() {
  for (Millis delay{0};; co_await io::sleep(host_.loop(), delay)) {
    const TimePoint began = Clock::now();
    Result<std::string> ended = co_await run_session().result();
    end_session();
    delay =
        std::clamp(elapsed(began) > kLongestRetryDelay ? Millis(0) : 2 * delay, kFirstRetryDelay, kLongestRetryDelay);
    log::warning("a sandbox's network is down", {{"sandbox", firewall_.sandbox()},
                                                 {"error", ended.ok() ? ended.value() : ended.error().message},
                                                 {"retry_in", format_duration(delay)}});
  }
}

io::Task<std::string> GuestNetwork::run_session() {
  session_ = std::make_unique<Session>(host_.loop());
  const auto on_done = [this](const Result<protocol::Value>& end) {
    session_->ended.set(end.ok() ? std::string("its agent ended it") : end.error().message);
  };
  const auto on_output = [this](std::string_view /*event*/, std::string frames) {
    session_->outbound.push_back(std::move(frames));
    to_helper();
  };
  session_->call = agent_->call("network", {}, {on_done, on_output, [this] { to_guest(); }, true});
  std::shared_ptr<Helper> helper = std::move(survived_.helper);
  if (!helper) ask_guest_to_trust();
  if (!helper) helper = co_await host_.start_helper(supervision_);
  if (firewall_.expects_proxy() || survived_.proxy) proxy();
  on_helper(std::move(helper));
  co_return co_await session_->ended.task();
}

void GuestNetwork::ask_guest_to_trust() {
  if (firewall_.keyring() == nullptr) return;
  const auto on_done = [sandbox = firewall_.sandbox()](const Result<protocol::Value>& end) {
    if (end.ok() || end.error().code == Code::sandbox_lost) return;
    log::warning("a sandbox does not trust its proxy", {{"sandbox", sandbox}, {"error", end.error().message}});
  };
  agent_->call("trust", protocol::to_map(protocol::guest::Trust{firewall_.keyring()->certificate()}), {on_done});
}

ProxyLink& GuestNetwork::proxy() {
  Session& session = *session_;
  if (session.proxy) return *session.proxy;
  return session.proxy.emplace(host_, firewall_, supervision_, std::move(survived_.proxy),
                               [&session](const Error& why) { session.ended.set(why); });
}

void GuestNetwork::answer(const Dial& dial) {
  Firewall::Dialled dialled = firewall_.dial(dial);
  if (dialled.for_proxy) {
    try {
      dialled = {kThroughProxy, proxy().put_in_front_of(dialled.socket, std::move(*dialled.for_proxy))};
    } catch (const Failure&) {
      dialled = {ENOBUFS};
    }
  }
  tell(session_->dials.value(), bytes_of(dialled.error), dialled.socket.get());
}

void GuestNetwork::end_session() {
  if (const auto session = std::move(session_)) agent_->abandon(session->call);
}

io::Task<> GuestNetwork::answer(Lookup lookup) {
  const Found found = co_await firewall_.look_up(lookup);
  tell(session_->lookups.value(), bytes_of(found));
}

void GuestNetwork::on_helper(std::shared_ptr<Helper> helper) {
  Session& session = *session_;
  io::Loop& loop = host_.loop();
  const auto on_data = [this](std::string_view frames) {
    active_ = true;
    session_->inbound.append(frames);
    to_guest();
  };
  session.frames.emplace(
      loop, std::move(helper->frames),
      io::Stream::Events{on_data, [this] { session_->ended.set(std::string("sandpool-net has ended")); }, [] {},
                         [this] { to_helper(); }});
  session.dials.emplace(loop, std::move(helper->dials), [this, &session] {
    if (const auto dial = hear<Dial>(session.dials.value())) answer(*dial);
  });
  session.lookups.emplace(loop, std::move(helper->lookups), [this, &session] {
    if (const auto lookup = hear<Lookup>(session.lookups.value())) session.answers.spawn(answer(*lookup));
  });
  session.helper = std::move(helper);
  to_helper();
}

uint64_t GuestNetwork::bandwidth() const { return std::min(firewall_.settings().bandwidth, host_.ceiling().bandwidth); }

void GuestNetwork::to_helper() {
  Session& session = *session_;
  if (!session.frames || session.frames->backlog() >= kMostUnsentFrames) return;
  while (!session.outbound.empty()) {
    const TimePoint now = Clock::now();
    if (sending_.free_at() > now) return session.outbound_timer.at(sending_.free_at(), [this] { to_helper(); });
    const std::string frames = std::move(session.outbound.front());
    session.outbound.pop_front();
    sending_.spend(frames.size(), bandwidth(), now);
    for (Traffic* count : {firewall_.settings().traffic.get(), &host_.traffic()}) count->sent += frames.size();
    session.frames->output() += frames;
    agent_->consumed(session.call, frames.size());
  }
}

void GuestNetwork::to_guest() {
  Session& session = *session_;
  while (!session.inbound.empty()) {
    const TimePoint now = Clock::now();
    if (receiving_.free_at() > now) {
      session.inbound_timer.at(receiving_.free_at(), [this] { to_guest(); });
      break;
    }
    // A piece takes no longer than a burst, or the guest's TCP would take the gaps for losses.
    const size_t taken = agent_->write(session.call, session.inbound.view().substr(0, bandwidth() / 10));
    if (taken == 0) break;
    session.inbound.consume(taken);
    receiving_.spend(taken, bandwidth(), now);
    for (Traffic* count : {firewall_.settings().traffic.get(), &host_.traffic()}) count->received += taken;
  }
  if (session.frames) session.frames->pause_reading(!session.inbound.empty());
}

template <class Question>
std::optional<Question> GuestNetwork::hear(const io::Watch& from) {
  Question question;
  const ssize_t got = recv(from.fd(), &question, sizeof question, MSG_TRUNC);
  if (got == sizeof question) return question;
  if (got >= 0 || errno != EAGAIN)
    session_->ended.set(std::string(got > 0 ? "sandpool-net broke its protocol" : "sandpool-net has ended"));
  return {};
}

void GuestNetwork::tell(const io::Watch& to, std::string_view answer, int fd) {
  try {
    io::send_with_fds(to.fd(), answer, {&fd, fd < 0 ? 0U : 1U});
  } catch (const Failure& failure) {
    session_->ended.set(failure.error());
  }
}

}  // namespace sandpool::network
