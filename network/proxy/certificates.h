// The authority that a sandbox trusts, and the certificates that it gives to the sites whose TLS is opened.
#pragma once

#include <openssl/types.h>

#include <string>

namespace sandpool::network::proxy {

/// A new key, and then its certificate, in PEM.
std::string make_authority();
/// Lets `connection` answer for `site`, which is a name or an address.
void present_certificate(SSL& connection, const std::string& authority, const std::string& site);
/// Throws Failure with OpenSSL's latest error.
void require_openssl(bool succeeded);

}  // namespace sandpool::network::proxy
