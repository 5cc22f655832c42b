#include "network/proxy/opened_tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "core/address.h"
#include "core/error.h"
#include "network/proxy/certificates.h"
#include "network/proxy/http1.h"
#include "network/proxy/http2.h"

namespace sandpool::network::proxy {
namespace {

/// A fatal alert, "bad certificate".
constexpr std::string_view kBadCertificateAlert{"\x15\x03\x03\x00\x02\x02\x2a", 7};

SSL_CTX* new_context(const SSL_METHOD* method) {
  SSL_CTX* context = SSL_CTX_new(method);
  require_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) == 1);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  return context;
}

SSL_CTX* context_for_servers() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = new_context(TLS_client_method());
    SSL_CTX_set_verify(made, SSL_VERIFY_PEER, nullptr);
    const std::shared_ptr<BIO> file(BIO_new_fd(kTrustFd, BIO_NOCLOSE), BIO_free);
    const std::shared_ptr<BIO> buffered(BIO_push(BIO_new(BIO_f_buffer()), file.get()), BIO_free);
    while (X509* trusted = PEM_read_bio_X509_AUX(buffered.get(), nullptr, nullptr, nullptr)) {
      X509_STORE_add_cert(SSL_CTX_get_cert_store(made), trusted);
      X509_free(trusted);
    }
    ERR_clear_error();
    return made;
  }();
  return context;
}

/// A connection's data is the name of the protocol to choose.
SSL_CTX* context_for_guests() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = new_context(TLS_server_method());
    const auto choose = [](SSL* connection, const unsigned char** chosen, unsigned char* size,
                           const unsigned char* /*offered*/, unsigned /*size*/, void* /*data*/) {
      const auto& name = *static_cast<const std::string*>(SSL_get_app_data(connection));
      *chosen = reinterpret_cast<const unsigned char*>(name.data());
      *size = name.size();
      return name.empty() ? SSL_TLSEXT_ERR_NOACK : SSL_TLSEXT_ERR_OK;
    };
    SSL_CTX_set_alpn_select_cb(made, choose, nullptr);
    return made;
  }();
  return context;
}

/// One of the two sessions, on buffers in memory.
class TlsEnd {
 public:
  TlsEnd(SSL_CTX* context, Direction& wire) : ssl_(SSL_new(context), SSL_free), wire_(wire) {
    require_openssl(ssl_ != nullptr);
    SSL_set_bio(get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  }

  SSL* get() const { return ssl_.get(); }
  size_t unread() const { return BIO_ctrl_pending(SSL_get_rbio(get())); }
  bool peer_has_closed() const { return (SSL_get_shutdown(get()) & SSL_RECEIVED_SHUTDOWN) != 0; }
  void receive(std::string_view data) const {
    BIO_write(SSL_get_rbio(get()), data.data(), static_cast<int>(data.size()));
  }
  /// Returns whether it is complete.
  bool shake_hands() { return settle(SSL_do_handshake(get())); }

  std::string read() {
    std::string plain;
    std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;  // NOLINT(*-member-init)
    for (size_t size = 0; settle(SSL_read_ex(get(), record.data(), record.size(), &size));)
      plain.append(record.data(), size);
    return plain;
  }

  /// Unless its end `is_whole`, the peer can tell that it was cut short.
  void write(Direction& plain, bool is_whole) {
    if (wire_.ended) return plain.bytes.clear();
    size_t written = 0;
    if (!plain.bytes.empty()) settle(SSL_write_ex(get(), plain.bytes.view().data(), plain.bytes.size(), &written));
    plain.bytes.consume(written);
    if (!plain.ended) return;
    if (is_whole) SSL_shutdown(get());
    flush();
    wire_.ended = true;
  }

 private:
  /// Returns whether the call has succeeded. Throws if it never will.
  bool settle(int outcome) {
    const int error = SSL_get_error(get(), outcome);
    flush();
    require_openssl(error == SSL_ERROR_NONE || error == SSL_ERROR_WANT_READ || error == SSL_ERROR_ZERO_RETURN);
    return error == SSL_ERROR_NONE;
  }

  void flush() {
    char* start = nullptr;
    const long size = BIO_get_mem_data(SSL_get_wbio(get()), &start);
    if (size == 0) return;
    wire_.send({start, static_cast<size_t>(size)});
    std::ignore = BIO_reset(SSL_get_wbio(get()));
  }

  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  Direction& wire_;
};

class OpenedTls final : public Relay {
 public:
  OpenedTls(Outputs& out, Checker& checker, const std::vector<std::string>& protocols)
      : Relay(out),
        checker_(checker),
        site_(checker.opened_site().value()),
        guest_(context_for_guests(), out.to_guest),
        server_(context_for_servers(), out.to_server) {
    std::string offer;
    for (const std::string_view known : {"h2", "http/1.1"}) {
      if (std::ranges::count(protocols, known) > 0) offer.append(1, static_cast<char>(known.size())).append(known);
    }
    SSL* ssl = server_.get();
    require_openssl(SSL_set_alpn_protos(ssl, reinterpret_cast<const unsigned char*>(offer.data()), offer.size()) == 0);
    SSL_set_hostflags(ssl, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    require_openssl(Address::parse(site_)
                        ? X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), checker.connection().address.c_str()) == 1
                        : SSL_set1_host(ssl, site_.c_str()) == 1 && SSL_set_tlsext_host_name(ssl, site_.c_str()) == 1);
    SSL_set_connect_state(ssl);
    SSL_set_accept_state(guest_.get());
    SSL_set_app_data(guest_.get(), &protocol_);
  }

  void from_guest(std::string_view data) override {
    if (out_.to_server.ended) return;
    guest_.receive(data);
    advance();
  }
  void from_server(std::string_view data) override {
    if (out_.to_guest.ended) return;
    server_.receive(data);
    advance();
  }
  void on_guest_end() override {
    guest_has_ended_ = true;
    advance();
  }
  void on_server_end() override {
    server_has_ended_ = true;
    advance();
  }
  size_t held() const override { return guest_.unread() + (http_ ? http_->held() : 0); }

 private:
  void advance() {
    if (!http_ && !meet_server()) return;
    if (SSL_is_init_finished(guest_.get()) == 0 && !guest_.shake_hands()) {
      // What the server says meanwhile waits, and is little.
      if (guest_has_ended_ || server_.unread() > kLargestHead) out_.close();
      return;
    }
    if (const std::string plain = guest_.read(); !plain.empty()) http_->from_guest(plain);
    if (const std::string plain = server_.read(); !plain.empty()) http_->from_server(plain);
    if ((guest_has_ended_ || guest_.peer_has_closed()) && !std::exchange(told_of_guest_end_, true))
      http_->on_guest_end();
    if ((server_has_ended_ || server_.peer_has_closed()) && !std::exchange(told_of_server_end_, true))
      http_->on_server_end();
    server_.write(plain_.to_server, true);
    guest_.write(plain_.to_guest, !server_has_ended_ || server_.peer_has_closed());
  }

  bool meet_server() {
    if (out_.to_guest.ended) return false;
    try {
      if (!server_.shake_hands()) {
        if (server_has_ended_ || guest_has_ended_) out_.close();
        return false;
      }
    } catch (const Failure& failure) {
      const long verdict = SSL_get_verify_result(server_.get());
      checker_.report_refusal(verdict != X509_V_OK ? cat("the host does not trust its certificate: ",
                                                         X509_verify_cert_error_string(verdict))
                                                   : cat("TLS with it failed: ", failure.what()),
                              site_);
      out_.close(kBadCertificateAlert);
      return false;
    }
    const unsigned char* chosen = nullptr;
    unsigned size = 0;
    SSL_get0_alpn_selected(server_.get(), &chosen, &size);
    protocol_.assign(chosen, chosen + size);
    present_certificate(*guest_.get(), checker_.sandbox().authority, site_);
    http_ = protocol_ == "h2" ? make_http2_relay(plain_, checker_) : make_http1_relay(plain_, checker_);
    return true;
  }

  Checker& checker_;
  std::string site_;
  std::string protocol_;
  TlsEnd guest_;
  TlsEnd server_;
  Outputs plain_;
  std::unique_ptr<Relay> http_;
  bool guest_has_ended_ = false;
  bool server_has_ended_ = false;
  bool told_of_guest_end_ = false;
  bool told_of_server_end_ = false;
};

}  // namespace

std::unique_ptr<Relay> open_tls(Outputs& out, Checker& checker, const std::vector<std::string>& protocols) {
  return std::make_unique<OpenedTls>(out, checker, protocols);
}

}  // namespace sandpool::network::proxy
