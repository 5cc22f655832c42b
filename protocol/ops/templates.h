// The ops that make and delete a client's own templates.
#pragma once

#include "protocol/ops/checkpoints.h"

namespace sandpool::protocol {

inline constexpr size_t kMostLayers = 128;
inline constexpr size_t kMostSteps = 64;

struct OfTemplate {
  std::string template_name;
  void fields(auto& v) { v.required("template", template_name); }
};

struct Promote : OfCheckpoint, OfTemplate {
  std::optional<uint64_t> warm;
  std::optional<uint64_t> max;
  void fields(auto& v) {
    OfCheckpoint::fields(v);
    OfTemplate::fields(v);
    v.optional("warm", warm);
    v.optional("max", max);
  }
};

struct Promoted : OfTemplate {
  uint64_t warm = 0;
  uint64_t max = 0;
  std::string isolation;
  void fields(auto& v) {
    OfTemplate::fields(v);
    v.required("warm", warm);
    v.required("max", max);
    v.required("isolation", isolation);
  }
};

/// It has `run`, or else `copy`: the size of a tar archive in the request's input.
struct BuildStep {
  static constexpr Unknown kUnknown = Unknown::refuse;

  Strings run;
  std::optional<uint64_t> copy;
  std::string to = ".";
  std::string user = "root";
  std::optional<Millis> timeout;
  std::string title;  ///< What a copy is of, for messages.
  std::optional<Strings> network;
  void fields(auto& v) {
    v.optional("run", run);
    v.optional("copy", copy);
    v.optional("to", to);
    v.optional("user", user);
    v.optional("timeout_ms", timeout);
    v.optional("title", title);
    v.optional("network", network);
  }
};

struct Dockerfile {
  static constexpr Unknown kUnknown = Unknown::refuse;

  Bytes text;
  uint64_t context = 0;  ///< The size of a tar archive in the request's input.
  std::string target;
  StringMap args;
  std::optional<Strings> network;
  void fields(auto& v) {
    v.required("text", text);
    v.optional("context", context);
    v.optional("target", target);
    v.optional("args", args);
    v.optional("network", network);
  }
};

/// Its input is the `layers` or the Dockerfile's `context`, and then each step's `copy`, end to end.
struct BuildTemplate : OfTemplate {
  std::optional<std::vector<uint64_t>> layers;
  std::optional<std::string> image;
  std::optional<Dockerfile> dockerfile;
  std::optional<bool> service;
  Strings packages;
  std::vector<BuildStep> steps;
  bool fresh = false;

  std::optional<std::string> backend;
  std::optional<uint64_t> warm;
  std::optional<uint64_t> warm_max;
  std::optional<uint64_t> spare;
  std::optional<uint64_t> max;
  std::optional<uint64_t> vcpus;
  std::optional<uint64_t> memory;
  std::optional<uint64_t> disk;

  StringMap env;
  Actor actor;
  std::optional<Strings> warmup;
  std::optional<Strings> prime;
  std::optional<std::string> python;
  std::optional<Strings> python_prime;
  Strings start;
  Strings ready;
  std::optional<uint64_t> ready_port;
  std::optional<Millis> ready_timeout;
  Strings network;
  std::optional<Strings> after_copy;
  StringMap mirrors;

  Bytes data;
  bool stream = false;

  void fields(auto& v) {
    OfTemplate::fields(v);
    v.optional("layers", layers);
    v.optional("image", image);
    v.optional("dockerfile", dockerfile);
    v.optional("service", service);
    v.optional("packages", packages);
    v.optional("steps", steps);
    v.optional("fresh", fresh);
    v.optional("backend", backend);
    v.optional("warm", warm);
    v.optional("warm_max", warm_max);
    v.optional("spare", spare);
    v.optional("max", max);
    v.optional("vcpus", vcpus);
    v.optional("memory", memory);
    v.optional("disk", disk);
    v.optional("env", env);
    actor.fields(v);
    v.optional("warmup", warmup);
    v.optional("prime", prime);
    v.optional("python", python);
    v.optional("python_prime", python_prime);
    v.optional("start", start);
    v.optional("ready", ready);
    v.optional("ready_port", ready_port);
    v.optional("ready_timeout_ms", ready_timeout);
    v.optional("network", network);
    v.optional("after_copy", after_copy);
    v.optional("mirrors", mirrors);
    v.optional("data", data);
    v.optional("stream", stream);
  }
};

struct Built : OfTemplate {
  std::string isolation;
  uint64_t cached_steps = 0;
  bool replaced = false;
  void fields(auto& v) {
    OfTemplate::fields(v);
    v.required("isolation", isolation);
    v.required("cached_steps", cached_steps);
    v.required("replaced", replaced);
  }
};

// clang-format off
using TemplateOps = OpTable<
    Op<"build_template", BuildTemplate, Built, kCancellable>,
    Op<"promote", Promote, Promoted>,
    Op<"delete_template", OfTemplate, Empty>>;
// clang-format on

}  // namespace sandpool::protocol
