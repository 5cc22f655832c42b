#include "network/proxy/session.h"

#include "core/error.h"
#include "network/proxy/hello.h"
#include "network/proxy/http1.h"
#include "network/proxy/http2.h"
#include "network/proxy/opened_tls.h"
#include "network/proxy/passed_tls.h"
#include "network/proxy/protocol_guess.h"

namespace sandpool::network::proxy {

void Session::from_guest(std::string_view data) {
  if (next_) return next_->from_guest(data);
  if (out_.to_server.ended) return;
  first_bytes_ += data;
  choose();
}

void Session::choose() {
  const Guess guess = guess_protocol(first_bytes_);
  switch (guess) {
    case Guess::unsure:
      if (is_web_port() || checker_.may_open()) return;
      return out_.to_server.send(std::string_view(first_bytes_).substr(std::exchange(passed_, first_bytes_.size())));
    case Guess::unsure_http:
      return;
    case Guess::tls:
      // No TLS server speaks first, and MySQL's clients may look like TLS by chance.
      return server_has_spoken_ ? choose_for_other(false) : choose_for_tls();
    case Guess::http1:
      return hand_to(make_http1_relay(out_, checker_, passed_));
    case Guess::http2:
      return hand_to(make_http2_relay(out_, checker_, passed_));
    case Guess::ssh:
    case Guess::other:
      return choose_for_other(guess == Guess::ssh);
  }
}

void Session::choose_for_tls() {
  std::optional<ClientHello> hello;
  try {
    hello = read_client_hello(first_bytes_);
  } catch (const Failure& failure) {
    return checker_.allows_anything() ? choose_for_other(false) : refuse(failure.what(), kDeniedAlert);
  }
  if (!hello) return;
  switch (checker_.check_hello(hello->name, hello->hides_name)) {
    case Checker::Tls::refuse:
      return out_.close(kDeniedAlert);
    case Checker::Tls::open:
      return hand_to(open_tls(out_, checker_, hello->protocols));
    case Checker::Tls::pass:
      if (checker_.allows_anything()) return choose_for_other(false);
      out_.to_server.send(std::string_view(first_bytes_).substr(passed_, hello->size - passed_));
      first_bytes_.erase(0, hello->size);
      return hand_to(std::make_unique<PassedTls>(out_, checker_, hello->name));
  }
}

void Session::choose_for_other(bool is_ssh) {
  first_bytes_.erase(0, passed_);
  if (checker_.allows_anything()) return hand_to(std::make_unique<Relay>(out_));
  if (!checker_.allows_others()) return refuse("its rules allow only some HTTP requests");
  if (is_web_port() && !is_ssh) return refuse("on this port, a rule for a name allows only HTTP, TLS and SSH");
  is_unknown_ = true;
  hand_to(std::make_unique<Relay>(out_));
}

void Session::hand_to(std::unique_ptr<Relay> next) {
  next_ = std::move(next);
  next_->from_guest(std::exchange(first_bytes_, {}));
  if (!server_settings_.empty()) next_->from_server(std::exchange(server_settings_, {}));
}

void Session::refuse(std::string_view why, std::string_view farewell) {
  checker_.report_refusal(why);
  out_.close(farewell);
}

void Session::from_server(std::string_view data) {
  const bool is_first = !std::exchange(server_has_spoken_, true);
  // Such an answer shows that the guest was only trying to look unlike HTTP or TLS.
  const bool was_unchecked = next_ ? is_unknown_ : passed_ > 0 && !checker_.allows_anything();
  if (is_first && was_unchecked && (data.starts_with("HTTP/") || data.starts_with("\x16\x03")))
    return refuse("the server speaks HTTP or TLS, but was sent something that cannot be checked");
  if (next_) return next_->from_server(data);
  if (server_settings_.empty() && !(is_first && is_http2_settings(data))) return out_.to_guest.send(data);
  server_settings_ += data;
  if (server_settings_.size() > kLargestHead) out_.close();
}

void Session::on_guest_end() {
  if (!next_ && !out_.to_server.ended && !first_bytes_.empty()) {
    // A server may take the end for that of a line.
    const Guess guess = guess_protocol(first_bytes_ + "\n");
    if (checker_.allows_anything() || guess == Guess::other || guess == Guess::ssh || guess == Guess::unsure)
      choose_for_other(guess == Guess::ssh);
  }
  next_ ? next_->on_guest_end() : Relay::on_guest_end();
}

void Session::on_server_end() { next_ ? next_->on_server_end() : Relay::on_server_end(); }

}  // namespace sandpool::network::proxy
