// The ops that get, list, adjust and release sandboxes.
#pragma once

#include "protocol/op.h"

namespace sandpool::protocol {

struct WantedSize {
  std::optional<uint64_t> vcpus;
  std::optional<uint64_t> memory;
  std::optional<uint64_t> disk;

  bool is_given() const { return vcpus || memory || disk; }
  void fields(auto& v) {
    v.optional("vcpus", vcpus);
    v.optional("memory", memory);
    v.optional("disk", disk);
  }
};

struct VolumeMount {
  /// A misspelt `read_only` must not leave a volume writable.
  static constexpr Unknown kUnknown = Unknown::refuse;

  std::string volume;
  std::string path;
  bool read_only = false;
  void fields(auto& v) {
    v.required("volume", volume);
    v.required("path", path);
    v.optional("read_only", read_only);
  }
};

/// What the proxy sets in a sandbox's requests to one host.
struct HostHeaders {
  static constexpr Unknown kUnknown = Unknown::refuse;

  std::string host;
  StringMap set;
  /// A header that is named here is set only in a request that has it with this value.
  StringMap only_if;
  void fields(auto& v) {
    v.required("host", host);
    v.required("set", set);
    v.optional("only_if", only_if);
  }
};

using HeaderRules = std::vector<HostHeaders>;

/// What `acquire` and `run` share.
struct LeaseTerms {
  std::optional<std::string> template_name;
  std::optional<std::string> checkpoint;
  std::optional<bool> from_disk;
  std::optional<Millis> wait;
  std::optional<Millis> ttl;
  bool detached = false;
  StringMap labels;
  std::optional<std::string> idempotency_key;
  std::optional<std::string> workspace;
  std::optional<bool> read_only;
  std::optional<Strings> network;
  std::optional<std::string> name;
  std::optional<std::string> image;
  WantedSize size;
  std::optional<std::vector<VolumeMount>> volumes;
  std::optional<Strings> secrets;
  std::optional<uint64_t> bandwidth;
  std::optional<HeaderRules> headers;
  void fields(auto& v) {
    v.optional("template", template_name);
    v.optional("checkpoint", checkpoint);
    v.optional("from_disk", from_disk);
    v.optional("wait_ms", wait);
    v.optional("ttl_ms", ttl);
    v.optional("detached", detached);
    v.optional("labels", labels);
    v.optional("idempotency_key", idempotency_key);
    v.optional("workspace", workspace);
    v.optional("read_only", read_only);
    v.optional("network", network);
    v.optional("name", name);
    v.optional("image", image);
    size.fields(v);
    v.optional("volumes", volumes);
    v.optional("secrets", secrets);
    v.optional("bandwidth", bandwidth);
    v.optional("headers", headers);
  }
};

struct Acquire : LeaseTerms, Actor {
  StringMap env;
  void fields(auto& v) {
    LeaseTerms::fields(v);
    Actor::fields(v);
    v.optional("env", env);
  }
};

struct Acquired {
  std::string sandbox;
  bool warm = false;
  std::string isolation;
  void fields(auto& v) {
    v.required("sandbox", sandbox);
    v.required("warm", warm);
    v.required("isolation", isolation);
  }
};

struct SetTtl {
  Millis ttl{};
  void fields(auto& v) { v.required("ttl_ms", ttl); }
};

struct SetLabels {
  StringMap labels;
  Strings remove;
  void fields(auto& v) {
    v.optional("labels", labels);
    v.optional("remove", remove);
  }
};

struct SetNetwork {
  Strings network;
  std::optional<HeaderRules> headers;
  void fields(auto& v) {
    v.required("network", network);
    v.optional("headers", headers);
  }
};

struct List {
  StringMap labels;
  std::optional<std::string> sandbox;
  void fields(auto& v) {
    v.optional("labels", labels);
    v.optional("sandbox", sandbox);
  }
};

struct SandboxInfo {
  std::string sandbox;
  std::optional<std::string> name;
  std::string template_name;
  std::string state;
  bool on_disk = false;
  std::optional<std::string> checkpoint;
  std::string isolation;
  bool detached = false;
  StringMap labels;
  Strings network;
  std::string user;
  std::optional<std::string> cwd;
  std::optional<uint64_t> vcpus;
  std::optional<uint64_t> memory;
  std::optional<uint64_t> disk;
  Millis age{};
  Millis ttl{};
  std::optional<Millis> reclaim;
  Millis cpu{};
  uint64_t cpu_percent = 0;
  uint64_t memory_bytes = 0;
  std::optional<uint64_t> host_pid;
  std::vector<VolumeMount> volumes;
  Strings secrets;
  uint64_t network_sent_bytes = 0;
  uint64_t network_received_bytes = 0;
  std::optional<HeaderRules> headers;
  bool has_idempotency_key = false;
  void fields(auto& v) {
    v.required("sandbox", sandbox);
    v.nullable("name", name);
    v.required("template", template_name);
    v.required("state", state);
    v.required("on_disk", on_disk);
    v.nullable("checkpoint", checkpoint);
    v.required("isolation", isolation);
    v.required("detached", detached);
    v.required("labels", labels);
    v.required("network", network);
    v.required("user", user);
    v.nullable("cwd", cwd);
    v.nullable("vcpus", vcpus);
    v.nullable("memory", memory);
    v.nullable("disk", disk);
    v.required("age_ms", age);
    v.required("ttl_ms", ttl);
    v.nullable("reclaim_ms", reclaim);
    v.required("cpu_ms", cpu);
    v.required("cpu_percent", cpu_percent);
    v.required("memory_bytes", memory_bytes);
    v.nullable("host_pid", host_pid);
    v.optional("volumes", volumes);
    v.optional("secrets", secrets);
    v.optional("network_sent_bytes", network_sent_bytes);
    v.optional("network_received_bytes", network_received_bytes);
    v.optional("headers", headers);
    v.optional("has_idempotency_key", has_idempotency_key);
  }
};

struct SandboxList {
  std::vector<SandboxInfo> sandboxes;
  void fields(auto& v) { v.required("sandboxes", sandboxes); }
};

// clang-format off
using SandboxOps = OpTable<
    Op<"acquire", Acquire, Acquired, kCancellable | kHandsOutSandbox>,
    Op<"release", InSandbox<Empty>, Empty, kAlwaysTaken>,
    Op<"reclaim", InSandbox<Empty>, Empty, kAlwaysTaken>,
    Op<"set_ttl", InSandbox<SetTtl>, Empty, kAlwaysTaken>,
    Op<"set_labels", InSandbox<SetLabels>, Empty, kAlwaysTaken>,
    Op<"set_network", InSandbox<SetNetwork>, Empty>,
    Op<"list", List, SandboxList, kAlwaysTaken>>;
// clang-format on

}  // namespace sandpool::protocol
