// The requests of the client protocol, and the results that the daemon itself makes. See docs/protocol.md.
#pragma once

#include "protocol/sandbox_ops.h"

namespace sandpool::protocol {

inline constexpr uint64_t kProtocolVersion = 1;
inline constexpr size_t kDefaultMaxOutput = 4 * kMiB;
/// Two collected streams must fit in one frame.
inline constexpr size_t kLargestMaxOutput = 7 * kMiB;
inline constexpr size_t kLargestInlineFile = 15 * kMiB;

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

struct Drain {
  bool undo = false;
  void fields(auto& v) { v.optional("undo", undo); }
};

/// Adds `sandbox` to the arguments of an op.
template <class Arguments>
struct InSandbox : Arguments {
  std::string sandbox;
  void fields(auto& v) {
    v.required("sandbox", sandbox);
    Arguments::fields(v);
  }
};

struct Delivery {
  bool stream = false;
  std::optional<uint64_t> window;
  void fields(auto& v) {
    v.optional("stream", stream);
    v.optional("window", window);
  }
};

struct Exec : Launch, Delivery {
  std::optional<Bytes> stdin_data;
  uint64_t max_output = kDefaultMaxOutput;
  void fields(auto& v) {
    Launch::fields(v);
    Delivery::fields(v);
    v.optional("stdin", stdin_data);
    v.optional("max_output", max_output);
  }
};

struct Run : LeaseTerms, Exec {
  void fields(auto& v) {
    LeaseTerms::fields(v);
    Exec::fields(v);
  }
};

struct ExecResult : ExitStatus {
  Bytes out;
  Bytes err;
  void fields(auto& v) {
    ExitStatus::fields(v);
    v.required("stdout", out);
    v.required("stderr", err);
  }
};

struct SpawnRequest : Command {
  std::optional<bool> lossless;
  void fields(auto& v) {
    Command::fields(v);
    v.optional("lossless", lossless);
  }
};

struct AttachRequest : Attach {
  std::optional<uint64_t> window;
  bool hang_up = false;
  void fields(auto& v) {
    Attach::fields(v);
    v.optional("hang_up", hang_up);
    v.optional("window", window);
  }
};

struct InputRequest : Input {
  Bytes data;
  void fields(auto& v) {
    Input::fields(v);
    v.optional("data", data);
  }
};

struct WriteRequest : Create {
  std::optional<Bytes> data;
  bool stream = false;
  void fields(auto& v) {
    Create::fields(v);
    v.optional("data", data);
    v.optional("stream", stream);
  }
};

struct ReadRequest : ReadFile, Delivery {
  void fields(auto& v) {
    ReadFile::fields(v);
    Delivery::fields(v);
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
  void fields(auto& v) { v.required("network", network); }
};

struct Cancel {
  uint64_t request = 0;
  void fields(auto& v) { v.required("request", request); }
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

struct List {
  StringMap labels;
  std::optional<std::string> sandbox;
  void fields(auto& v) {
    v.optional("labels", labels);
    v.optional("sandbox", sandbox);
  }
};

}  // namespace sandpool::protocol
