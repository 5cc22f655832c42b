#include "network/proxy/certificates.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <memory>

#include "core/address.h"
#include "core/error.h"
#include "core/ids.h"
#include "core/text.h"

namespace sandpool::network::proxy {
namespace {

using Key = std::shared_ptr<EVP_PKEY>;
using Certificate = std::shared_ptr<X509>;
using Extensions = std::initializer_list<std::pair<int, std::string>>;

constexpr int kAuthorityDays = 30 * 365;
constexpr int kSiteDays = 30;
/// For a guest whose clock is behind.
constexpr int kDaysBefore = 7;

struct Identity {
  Key key;
  Certificate certificate;
};

Key new_key() {
  Key key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  require_openssl(key != nullptr);
  return key;
}

/// With no `issuer`, it signs itself.
Certificate certify(const Key& key, const std::string& name, int days, const Identity* issuer, Extensions extensions) {
  Certificate owned(X509_new(), X509_free);
  X509* made = owned.get();
  require_openssl(made != nullptr);
  X509* signer = issuer != nullptr ? issuer->certificate.get() : made;
  const uint64_t serial = std::stoull(hex(random_bytes(8)), nullptr, 16) | 1;
  require_openssl(X509_set_version(made, X509_VERSION_3) == 1 &&
                  ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), serial) == 1 &&
                  X509_time_adj_ex(X509_getm_notBefore(made), -kDaysBefore, 0, nullptr) != nullptr &&
                  X509_time_adj_ex(X509_getm_notAfter(made), days, 0, nullptr) != nullptr &&
                  X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1 &&
                  X509_set_issuer_name(made, X509_get_subject_name(signer)) == 1 &&
                  X509_set_pubkey(made, key.get()) == 1);
  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer, made, nullptr, nullptr, 0);
  for (const auto& [kind, text] : extensions) {
    const std::shared_ptr<X509_EXTENSION> one(X509V3_EXT_conf_nid(nullptr, &context, kind, text.c_str()),
                                              X509_EXTENSION_free);
    require_openssl(one && X509_add_ext(made, one.get(), -1) == 1);
  }
  require_openssl(X509_sign(made, (issuer != nullptr ? issuer->key : key).get(), EVP_sha256()) > 0);
  return owned;
}

const Identity& read_authority(const std::string& pem) {
  static std::pair<std::string, Identity> latest;
  if (latest.first == pem) return latest.second;
  const std::shared_ptr<BIO> text(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  Identity read{{PEM_read_bio_PrivateKey(text.get(), nullptr, nullptr, nullptr), EVP_PKEY_free},
                {PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr), X509_free}};
  require_openssl(read.key && read.certificate);
  latest = {pem, std::move(read)};
  return latest.second;
}

}  // namespace

void require_openssl(bool succeeded) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  throw Failure(Code::io_error, reason != nullptr ? reason : "TLS failed");
}

// Its name is its own too, as a guest that came from another host may still trust another authority.
std::string make_authority() {
  const Key key = new_key();
  const Certificate certificate = certify(key, "sandpool " + hex(random_bytes(8)), kAuthorityDays, nullptr,
                                          {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                                           {NID_key_usage, "critical,keyCertSign,cRLSign"},
                                           {NID_subject_key_identifier, "hash"}});
  const std::shared_ptr<BIO> text(BIO_new(BIO_s_mem()), BIO_free);
  require_openssl(PEM_write_bio_PrivateKey(text.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) == 1 &&
                  PEM_write_bio_X509(text.get(), certificate.get()) == 1);
  char* start = nullptr;
  const long size = BIO_get_mem_data(text.get(), &start);
  return {start, static_cast<size_t>(size)};
}

void present_certificate(SSL& connection, const std::string& authority, const std::string& site) {
  static const Key key = new_key();
  const Certificate certificate = certify(key, site.substr(0, ub_common_name), kSiteDays, &read_authority(authority),
                                          {{NID_basic_constraints, "critical,CA:FALSE"},
                                           {NID_key_usage, "critical,digitalSignature"},
                                           {NID_ext_key_usage, "serverAuth"},
                                           {NID_subject_key_identifier, "hash"},
                                           {NID_authority_key_identifier, "keyid"},
                                           {NID_subject_alt_name, (Address::parse(site) ? "IP:" : "DNS:") + site}});
  require_openssl(SSL_use_certificate(&connection, certificate.get()) == 1 &&
                  SSL_use_PrivateKey(&connection, key.get()) == 1);
}

}  // namespace sandpool::network::proxy
