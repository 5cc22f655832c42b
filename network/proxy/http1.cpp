#include "network/proxy/http1.h"

#include <charconv>

#include "core/error.h"
#include "network/proxy/http1_reader.h"
#include "network/proxy/response_filter.h"
#include "network/proxy/websocket.h"

namespace sandpool::network::proxy {
namespace {

constexpr size_t kMostPipelined = 64;

std::string_view version_of(const Http1Head& head) { return head.is_old ? "HTTP/1.0" : "HTTP/1.1"; }

std::string written(std::string first_line, const Headers& headers) {
  for (const Header& header : headers) first_line += cat("\r\n", header.name, ": ", header.value);
  return first_line + "\r\n\r\n";
}

void send_body(Direction& to, bool is_chunked, std::string_view data, bool is_last) {
  if (is_chunked && !data.empty()) {
    std::array<char, 16> size{};
    to.send(cat(std::string_view(size.data(), std::to_chars(size.begin(), size.end(), data.size(), 16).ptr), "\r\n"));
  }
  to.send(data);
  if (is_chunked && !data.empty()) to.send("\r\n");
  if (is_chunked && is_last) to.send("0\r\n\r\n");
}

/// A server goes by the host in a whole URL, and not by the header. Gives the path, or nothing if those two differ.
std::optional<std::string_view> path_in(std::string_view target, const std::string& host) {
  if (target.starts_with('/') || target == "*") return target;
  for (const std::string_view scheme : {"http://", "https://"}) {
    const std::string start = cat(scheme, host, "/");
    if (target.starts_with(start)) return target.substr(start.size() - 1);
  }
  return {};
}

class Http1Relay final : public Relay {
 public:
  Http1Relay(Outputs& out, Checker& checker, size_t passed) : Relay(out), checker_(checker), passed_(passed) {}

  void from_guest(std::string_view data) override {
    if (is_tunnel_) return out_.to_server.send(data);
    if (refusal_ || out_.to_server.ended) return;
    // The reader skips empty lines.
    if (std::exchange(is_first_, false)) passed_ -= std::min(passed_, data.find_first_not_of("\r\n"));
    requests_.input.append(data);
    advance();
  }

  void from_server(std::string_view data) override {
    if (is_tunnel_) return out_.to_guest.send(frames_->add(data));
    if (out_.to_guest.ended) return;
    responses_.input.append(data);
    read_responses();
    advance();
  }

  void on_guest_end() override {
    guest_has_ended_ = true;
    advance();
  }

  void on_server_end() override {
    if (is_tunnel_) return Relay::on_server_end();
    if (response_ && response_->ends_with_connection) out_.to_guest.send(exchanges_.front().filter.finish());
    // An unpacked body has no length to show that it was cut short.
    if (response_ && !response_->ends_with_connection && ends_connection_)
      throw Failure(Code::io_error, "the response was cut short");
    out_.close();
  }

  size_t held() const override { return awaits_answer() ? requests_.input.size() : 0; }

 private:
  struct Exchange {
    bool is_head = false;
    bool asks_for_tunnel = false;
    bool is_connect = false;
    ResponseFilter filter;
  };

  bool awaits_answer() const {
    return !is_in_request_ && !exchanges_.empty() &&
           (exchanges_.back().asks_for_tunnel || exchanges_.size() >= kMostPipelined);
  }

  void advance() {
    if (!is_tunnel_) read_requests();
    if (refusal_ && exchanges_.empty()) return answer(*refusal_);
    if (guest_has_ended_ && held() == 0) out_.to_server.ended = true;
  }

  void answer(const Refusal& refusal) {
    const std::string text = cat("sandpool: ", refusal.text, "\n");
    out_.close(cat("HTTP/1.1 ", refusal.status, " Refused by sandpool\r\nContent-Type: text/plain\r\nContent-Length: ",
                   text.size(), "\r\nConnection: close\r\n\r\n", text));
  }

  void read_requests() {
    while (!refusal_ && !awaits_answer()) {
      std::optional<Http1Reader::Piece> piece;
      try {
        piece = requests_.next();
      } catch (const Failure& failure) {
        const std::string why = cat("its HTTP request cannot be checked: ", failure.what());
        checker_.report_refusal(why);
        if (is_in_request_) throw;
        refusal_ = {400, why};
      }
      if (!piece) return;
      if (piece->head) refusal_ = send_request(*piece->head);
      if (refusal_) return;
      send_body(out_.to_server, is_request_chunked_, piece->body, piece->is_last);
      is_in_request_ = (is_in_request_ || piece->head) && !piece->is_last;
    }
  }

  std::optional<Refusal> send_request(Http1Head& head) {
    Headers& headers = head.headers;
    const std::string host = headers.value_of("host").value_or("");
    const std::optional<std::string_view> path = path_in(head.target, host);
    if (auto refusal = checker_.check({head.method, path ? std::string_view(host) : "", path.value_or(""), headers}))
      return refusal;
    // After any other upgrade, such as to h2c, more requests could follow unseen.
    const bool is_websocket = in_lower_case(headers.value_of("upgrade").value_or("")) == "websocket";
    if (!is_websocket) headers.remove("upgrade");
    // A server that expects no body may take it for the next request.
    if (head.has_body && head.method != "POST" && head.method != "PUT" && head.method != "PATCH")
      headers.set("connection", "close");
    const bool is_connect = head.method == "CONNECT";
    exchanges_.push_back(
        {head.method == "HEAD", is_websocket || is_connect, is_connect, ResponseFilter(checker_.secrets())});
    is_request_chunked_ = head.is_chunked;
    const std::string text = written(cat(head.method, " ", head.target, " ", version_of(head)), headers);
    out_.to_server.send(std::string_view(text).substr(std::exchange(passed_, 0)));
    return {};
  }

  void read_responses() {
    while (!out_.to_guest.ended && !is_tunnel_ && !responses_.input.empty()) {
      if (exchanges_.empty()) return out_.close();  // nobody asked for this
      Exchange& exchange = exchanges_.front();
      std::optional<Http1Reader::Piece> piece;
      try {
        piece = responses_.next(exchange.is_head || exchange.is_connect);
      } catch (const Failure& failure) {
        if (response_) throw;
        return answer({502, cat("the server's response cannot be read: ", failure.what())});
      }
      if (!piece) return;
      if (piece->head) send_response(std::move(*piece->head), exchange);
      if (!response_) continue;
      std::string body = exchange.filter.add(piece->body);
      if (piece->is_last) body += exchange.filter.finish();
      send_body(out_.to_guest, response_->is_chunked, body, piece->is_last);
      if (!piece->is_last) continue;
      response_.reset();
      exchanges_.pop_front();
      if (ends_connection_) out_.close();
    }
  }

  /// Sets `response_` if it is the last one for that request, and starts no tunnel.
  void send_response(Http1Head head, Exchange& exchange) {
    const bool switches = head.status == 101 || (exchange.is_connect && head.status == 200);
    if (switches && (!exchange.asks_for_tunnel || is_in_request_)) return answer({502, "the server changed protocols"});
    exchange.filter.redact(head.headers);
    if (const auto refusal = head.has_body ? exchange.filter.expect_body(head.headers) : std::nullopt)
      return answer(*refusal);
    ends_connection_ = (exchange.filter.unpacks() && !head.is_chunked) || (exchange.is_connect && !switches);
    if (ends_connection_) head.headers.set("connection", "close");
    exchange.filter.redactor().redact(head.reason);
    out_.to_guest.send(written(cat(version_of(head), " ", head.status, " ", head.reason), head.headers));
    if (switches) return start_tunnel(exchange.filter.redactor());
    if (head.status >= 200) response_ = std::move(head);
  }

  void start_tunnel(const Redactor& redactor) {
    is_tunnel_ = true;
    out_.to_guest.send(frames_.emplace(redactor).add(responses_.input.view()));
    out_.to_server.send(requests_.input.view());
    responses_.input.clear();
    requests_.input.clear();
  }

  Checker& checker_;
  size_t passed_;
  bool is_first_ = true;
  Http1Reader requests_{true};
  Http1Reader responses_{false};
  /// The requests that have gone to the server, and have no whole answer yet.
  std::deque<Exchange> exchanges_;
  bool is_in_request_ = false;
  bool is_request_chunked_ = false;
  /// It is given once the requests before it have their answers.
  std::optional<Refusal> refusal_;
  /// The one whose body is passing.
  std::optional<Http1Head> response_;
  bool ends_connection_ = false;
  bool is_tunnel_ = false;
  std::optional<WebSocketFilter> frames_;
  bool guest_has_ended_ = false;
};

}  // namespace

std::unique_ptr<Relay> make_http1_relay(Outputs& out, Checker& checker, size_t passed) {
  return std::make_unique<Http1Relay>(out, checker, passed);
}

}  // namespace sandpool::network::proxy
