#include "network/proxy/http2.h"

#include <nghttp2/nghttp2.h>

#include <map>

#include "core/error.h"
#include "network/proxy/response_filter.h"

namespace sandpool::network::proxy {
namespace {

constexpr uint32_t kMostStreams = 100;
// What one stream may have on its way. The server is further off.
constexpr uint32_t kGuestWindow = 256 * kKiB;
constexpr uint32_t kServerWindow = 2 * kMiB;
constexpr int32_t kConnectionWindow = 16 * kMiB;

/// What one peer sends on a stream.
struct Flow {
  int32_t id = 0;  ///< On that peer's connection.
  Headers arriving;
  size_t arriving_size = 0;
  bool has_head = false;
  ByteQueue body;
  size_t unacknowledged = 0;
  Headers trailers;
  bool has_ended = false;
  bool is_unwanted = false;  ///< The other peer has closed the stream.
};

struct Stream {
  Flow request;
  Flow response;
  ResponseFilter filter;
  bool is_head = false;
};

std::vector<nghttp2_nv> pairs_of(Headers& headers) {
  std::vector<nghttp2_nv> pairs;
  for (Header& header : headers) {
    pairs.push_back({reinterpret_cast<uint8_t*>(header.name.data()), reinterpret_cast<uint8_t*>(header.value.data()),
                     header.name.size(), header.value.size(),
                     static_cast<uint8_t>(header.has_secret ? NGHTTP2_NV_FLAG_NO_INDEX : NGHTTP2_NV_FLAG_NONE)});
  }
  return pairs;
}

class Http2Relay final : public Relay {
 public:
  Http2Relay(Outputs& out, Checker& checker, size_t passed)
      : Relay(out),
        checker_(checker),
        guest_{*this, server_, out.to_guest, &Stream::request, &Stream::response},
        server_{*this, guest_, out.to_server, &Stream::response, &Stream::request, passed} {
    start(guest_, {{NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, kMostStreams},
                   {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, kGuestWindow}});
    start(server_, {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0}, {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, kServerWindow}});
  }

  void from_guest(std::string_view data) override { receive(guest_, data); }
  void from_server(std::string_view data) override { receive(server_, data); }
  void on_guest_end() override { out_.close(); }

  // Whole responses may still be waiting for the guest's window.
  void on_server_end() override {
    server_has_ended_ = true;
    while (!server_.streams.empty()) on_close(server_, server_.streams.begin()->first, NGHTTP2_INTERNAL_ERROR);
    say_goodbye();
    flush();
  }

 private:
  /// The session with one peer.
  struct End {
    Http2Relay& relay;
    End& other;
    Direction& wire;
    Flow Stream::*received;
    Flow Stream::*sent;
    size_t already_sent = 0;
    std::map<int32_t, std::shared_ptr<Stream>> streams{};
    std::shared_ptr<nghttp2_session> owned{};

    nghttp2_session* session() const { return owned.get(); }
    Stream* find(int32_t id) const {
      const auto found = streams.find(id);
      return found != streams.end() ? found->second.get() : nullptr;
    }
  };

  /// No exception may pass through nghttp2.
  template <class Action>
  static int call(void* end, const Action& action) noexcept {
    try {
      return action(static_cast<End*>(end)->relay, *static_cast<End*>(end)), 0;
    } catch (const std::exception&) {
      return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
  }

  static const nghttp2_session_callbacks* callbacks() {
    static nghttp2_session_callbacks* all = nullptr;
    if (all != nullptr) return all;
    if (nghttp2_session_callbacks_new(&all) != 0) throw std::bad_alloc();
    nghttp2_session_callbacks_set_on_header_callback(
        all, [](nghttp2_session*, const nghttp2_frame* frame, const uint8_t* name, size_t name_size,
                const uint8_t* value, size_t value_size, uint8_t, void* data) {
          return call(data, [&](Http2Relay& relay, End& end) {
            relay.on_header(end, frame->headers, {{name, name + name_size}, {value, value + value_size}});
          });
        });
    nghttp2_session_callbacks_set_on_frame_recv_callback(
        all, [](nghttp2_session*, const nghttp2_frame* frame, void* data) {
          return call(data, [&](Http2Relay& relay, End& end) { relay.on_frame(end, frame->hd); });
        });
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(
        all, [](nghttp2_session*, uint8_t, int32_t id, const uint8_t* bytes, size_t size, void* data) {
          return call(data, [&](Http2Relay& relay, End& end) {
            relay.on_data(end, id, {reinterpret_cast<const char*>(bytes), size});
          });
        });
    nghttp2_session_callbacks_set_on_stream_close_callback(
        all, [](nghttp2_session*, int32_t id, uint32_t code, void* data) {
          return call(data, [&](Http2Relay& relay, End& end) { relay.on_close(end, id, code); });
        });
    return all;
  }

  void start(End& end, const std::vector<nghttp2_settings_entry>& settings) {
    nghttp2_option* options = nullptr;
    if (nghttp2_option_new(&options) != 0) throw std::bad_alloc();
    nghttp2_option_set_no_auto_window_update(options, 1);
    nghttp2_option_set_no_closed_streams(options, 1);
    nghttp2_option_set_max_send_header_block_length(options, 2 * kLargestHead);
    nghttp2_session* session = nullptr;
    const auto make = &end == &guest_ ? nghttp2_session_server_new2 : nghttp2_session_client_new2;
    const int error = make(&session, callbacks(), &end, options);
    nghttp2_option_del(options);
    if (error != 0) throw std::bad_alloc();
    end.owned.reset(session, nghttp2_session_del);
    nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, settings.data(), settings.size());
    nghttp2_session_set_local_window_size(session, NGHTTP2_FLAG_NONE, 0, kConnectionWindow);
  }

  void receive(const End& end, std::string_view data) {
    if (out_.to_guest.ended) return;
    if (nghttp2_session_mem_recv(end.session(), reinterpret_cast<const uint8_t*>(data.data()), data.size()) < 0)
      throw Failure(Code::bad_request, "HTTP/2 failed");
    flush();
  }

  // Sending to one peer may open the other's window.
  void flush() {
    while (send_to(server_) + send_to(guest_) > 0) {
    }
    if (nghttp2_session_want_read(guest_.session()) == 0) out_.close();
  }

  static size_t send_to(End& end) {
    for (size_t total = 0;;) {
      const uint8_t* bytes = nullptr;
      const ssize_t size = nghttp2_session_mem_send(end.session(), &bytes);
      if (size < 0) throw Failure(Code::bad_request, "HTTP/2 failed");
      if (size == 0) return total;
      end.wire.send(
          std::string_view(reinterpret_cast<const char*>(bytes), size).substr(std::exchange(end.already_sent, 0)));
      total += size;
    }
  }

  void say_goodbye() {
    nghttp2_submit_goaway(guest_.session(), NGHTTP2_FLAG_NONE,
                          nghttp2_session_get_last_proc_stream_id(guest_.session()), NGHTTP2_NO_ERROR, nullptr, 0);
  }

  void on_header(End& end, const nghttp2_headers& frame, Header header) {
    const int32_t id = frame.hd.stream_id;
    if (&end == &guest_ && frame.cat == NGHTTP2_HCAT_REQUEST && end.find(id) == nullptr)
      (end.streams[id] = std::make_shared<Stream>())->request.id = id;
    Stream* stream = end.find(id);
    if (stream == nullptr) return;
    Flow& flow = stream->*end.received;
    flow.arriving_size += sizeof(Header) + header.name.size() + header.value.size();
    if (flow.arriving_size > kLargestHead) throw Failure(Code::too_large, "the headers are too large");
    flow.arriving.push_back(std::move(header));
  }

  void on_frame(const End& end, const nghttp2_frame_hd& frame) {
    if (frame.type == NGHTTP2_GOAWAY && &end == &server_) return say_goodbye();
    Stream* stream = end.find(frame.stream_id);
    if (stream == nullptr || (frame.type != NGHTTP2_HEADERS && frame.type != NGHTTP2_DATA)) return;
    Flow& flow = stream->*end.received;
    if (flow.is_unwanted) return;
    const bool is_last = (frame.flags & NGHTTP2_FLAG_END_STREAM) != 0;
    if (frame.type == NGHTTP2_HEADERS) {
      Headers headers = std::exchange(flow.arriving, {});
      flow.arriving_size = 0;
      if (&end == &server_) stream->filter.redact(headers);
      if (flow.has_head) {
        if (&end == &server_) flow.trailers = std::move(headers);  // a request's could name another host
      } else {
        &end == &guest_ ? send_request(*stream, headers, is_last) : send_response(*stream, headers, is_last);
      }
    }
    if (!is_last || flow.is_unwanted) return;
    if (&end == &server_) flow.body.append(stream->filter.finish());
    flow.has_ended = true;
    nghttp2_session_resume_data(end.other.session(), (stream->*end.sent).id);
  }

  void send_request(Stream& stream, Headers& headers, bool is_last) {
    stream.request.has_head = true;
    const std::string method = headers.value_of(":method").value_or("");
    const std::string path = headers.value_of(":path").value_or("");
    const std::optional<std::string> host = headers.value_of("host");
    const std::string authority = headers.value_of(":authority").value_or(host.value_or(""));
    stream.is_head = method == "HEAD";
    if (const auto refusal =
            checker_.check({method, host.value_or(authority) == authority ? authority : "", path, headers}))
      return answer(stream, *refusal);
    stream.filter = ResponseFilter(checker_.secrets());
    const std::vector<nghttp2_nv> pairs = pairs_of(headers);
    const int32_t id = server_has_ended_ ? -1
                                         : nghttp2_submit_request(server_.session(), nullptr, pairs.data(),
                                                                  pairs.size(), is_last ? nullptr : &kBody, nullptr);
    if (id < 0) return reset(guest_, stream.request, NGHTTP2_REFUSED_STREAM);
    server_.streams[stream.response.id = id] = guest_.streams.at(stream.request.id);
  }

  void send_response(Stream& stream, Headers& headers, bool is_last) {
    if (headers.value_of(":status").value_or("").starts_with('1')) {
      const std::vector<nghttp2_nv> pairs = pairs_of(headers);
      nghttp2_submit_headers(guest_.session(), NGHTTP2_FLAG_NONE, stream.request.id, nullptr, pairs.data(),
                             pairs.size(), nullptr);
      return;
    }
    if (const auto refusal = is_last || stream.is_head ? std::nullopt : stream.filter.expect_body(headers)) {
      reset(server_, stream.response, NGHTTP2_CANCEL);
      return answer(stream, *refusal);
    }
    respond(stream, headers, !is_last);
  }

  void respond(Stream& stream, Headers& headers, bool has_body) {
    stream.response.has_head = true;
    const std::vector<nghttp2_nv> pairs = pairs_of(headers);
    nghttp2_submit_response(guest_.session(), stream.request.id, pairs.data(), pairs.size(),
                            has_body ? &kBody : nullptr);
  }

  void answer(Stream& stream, const Refusal& refusal) {
    discard(guest_, stream.request);
    stream.response.body.append(cat("sandpool: ", refusal.text, "\n"));
    stream.response.has_ended = true;
    Headers headers{{{":status", cat(refusal.status)}, {"content-type", "text/plain"}}};
    respond(stream, headers, !stream.is_head);
  }

  void on_data(const End& end, int32_t id, std::string_view data) {
    nghttp2_session_consume_connection(end.session(), data.size());
    Stream* stream = end.find(id);
    if (stream == nullptr) return;
    Flow& flow = stream->*end.received;
    flow.unacknowledged += data.size();
    if (!flow.is_unwanted) &end == &server_ ? flow.body.append(stream->filter.add(data)) : flow.body.append(data);
    if (flow.is_unwanted || flow.body.empty()) return acknowledge(end, flow);
    nghttp2_session_resume_data(end.other.session(), (stream->*end.sent).id);
  }

  static void acknowledge(const End& source, Flow& flow) {
    if (flow.unacknowledged > 0)
      nghttp2_session_consume_stream(source.session(), flow.id, std::exchange(flow.unacknowledged, 0));
  }

  static ssize_t read_body(nghttp2_session* session, int32_t id, uint8_t* into, size_t room, uint32_t* flags,
                           nghttp2_data_source* /*source*/, void* data) {
    const End& end = *static_cast<End*>(data);
    Stream* stream = end.find(id);
    if (stream == nullptr) return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    Flow& flow = stream->*end.sent;
    const size_t size = flow.body.view().copy(reinterpret_cast<char*>(into), room);
    flow.body.consume(size);
    if (flow.body.size() < kGuestWindow / 2) acknowledge(end.other, flow);
    if (!flow.body.empty() || !flow.has_ended)
      return size > 0 ? static_cast<ssize_t>(size) : ssize_t{NGHTTP2_ERR_DEFERRED};
    *flags |= NGHTTP2_DATA_FLAG_EOF;
    if (!flow.trailers.empty()) {
      *flags |= NGHTTP2_DATA_FLAG_NO_END_STREAM;
      const std::vector<nghttp2_nv> pairs = pairs_of(flow.trailers);
      nghttp2_submit_trailer(session, id, pairs.data(), pairs.size());
    }
    return static_cast<ssize_t>(size);
  }
  static constexpr nghttp2_data_provider kBody{{}, read_body};

  /// What else that peer sends is dropped.
  static void discard(const End& source, Flow& flow) {
    flow.is_unwanted = true;
    acknowledge(source, flow);
  }

  static void reset(const End& source, Flow& flow, uint32_t code) {
    discard(source, flow);
    nghttp2_submit_rst_stream(source.session(), NGHTTP2_FLAG_NONE, flow.id, code);
  }

  void on_close(End& end, int32_t id, uint32_t code) {
    const auto closed = end.streams.extract(id);
    if (!closed) return;
    Stream& stream = *closed.mapped();
    Flow& opposite = stream.*end.sent;
    if (end.other.find(opposite.id) == nullptr) return;
    // A server may give its whole answer before the request has ended.
    if (&end == &server_ && stream.response.has_ended) return discard(guest_, opposite);
    if (stream.request.has_ended && stream.response.has_ended) return;
    reset(end.other, opposite, code != NGHTTP2_NO_ERROR ? code : uint32_t{NGHTTP2_CANCEL});
  }

  Checker& checker_;
  End guest_;
  End server_;
  bool server_has_ended_ = false;
};

}  // namespace

std::unique_ptr<Relay> make_http2_relay(Outputs& out, Checker& checker, size_t passed) {
  return std::make_unique<Http2Relay>(out, checker, passed);
}

}  // namespace sandpool::network::proxy
