// The ops on a connection and its own requests.
#pragma once

#include "protocol/op.h"

namespace sandpool::protocol {

inline constexpr uint64_t kProtocolVersion = 1;

struct Versions {
  std::string version;
  uint64_t protocol = 0;
  void fields(auto& v) {
    v.required("version", version);
    v.required("protocol", protocol);
  }
};

struct Cancel {
  uint64_t request = 0;
  void fields(auto& v) { v.required("request", request); }
};

struct Cancelled {
  bool cancelled = false;
  void fields(auto& v) { v.required("cancelled", cancelled); }
};

struct Send : Cancel {
  Bytes data;
  bool eof = false;
  void fields(auto& v) {
    Cancel::fields(v);
    v.optional("data", data);
    v.optional("eof", eof);
  }
};

struct Credit : Cancel {
  uint64_t bytes = 0;
  void fields(auto& v) {
    Cancel::fields(v);
    v.required("bytes", bytes);
  }
};

// clang-format off
using ConnectionOps = OpTable<
    Op<"ping", Empty, Versions, kAlwaysTaken | kRoutine>,
    Op<"bind_tenant", Empty, Empty, kAlwaysTaken | kNotInSdk>,
    Op<"send", Send, Empty, kAlwaysTaken | kRoutine>,
    Op<"credit", Credit, Empty, kAlwaysTaken | kRoutine>,
    Op<"cancel", Cancel, Cancelled, kAlwaysTaken>>;
// clang-format on

}  // namespace sandpool::protocol
