// The ops that add, list and remove secrets. No result has a value in it.
#pragma once

#include "protocol/op.h"

namespace sandpool::protocol {

struct OfSecret {
  std::string secret;
  void fields(auto& v) { v.required("secret", secret); }
};

struct AddSecret : OfSecret {
  Bytes value;
  Strings hosts;
  /// It has no hosts, and goes wherever a sandbox's `headers` put it.
  bool for_headers = false;
  std::optional<StringMap> labels;
  void fields(auto& v) {
    OfSecret::fields(v);
    v.required("value", value);
    v.optional("hosts", hosts);
    v.optional("for_headers", for_headers);
    v.optional("labels", labels);
  }
};

struct SecretInfo : OfSecret {
  Strings hosts;
  std::string placeholder;
  uint64_t changed_ms = 0;
  StringMap labels;
  void fields(auto& v) {
    OfSecret::fields(v);
    v.required("hosts", hosts);
    v.required("placeholder", placeholder);
    v.required("changed_ms", changed_ms);
    v.required("labels", labels);
  }
};

struct SecretList {
  std::vector<SecretInfo> secrets;
  void fields(auto& v) { v.required("secrets", secrets); }
};

// clang-format off
using SecretOps = OpTable<
    Op<"add_secret", AddSecret, SecretInfo>,
    Op<"list_secrets", Empty, SecretList, kAlwaysTaken>,
    Op<"delete_secret", OfSecret, Empty>>;
// clang-format on

}  // namespace sandpool::protocol
