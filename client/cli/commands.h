// The CLI's commands, apart from the parsing of their options. Each returns the exit code, or throws Failure.
#pragma once

#include "client/client.h"

namespace sandpool::cli {

/// For sandpool's own failures, apart from the codes that a command is likely to use.
inline constexpr int kFailureExit = 125;

struct Options {
  std::string socket;
  bool json = false;

  std::optional<std::string> template_name;
  std::optional<std::string> wait;
  std::optional<std::string> ttl;
  std::optional<std::string> idempotency_key;
  std::vector<std::string> labels;

  std::vector<std::string> env;
  std::optional<std::string> cwd;
  std::optional<std::string> user;
  std::optional<std::string> timeout;
  bool no_stdin = false;
  std::vector<std::string> argv;

  std::string sandbox;
  std::vector<std::string> sandboxes;
  std::string source;
  std::string destination;
  std::string config;
  std::string backend;

  bool watch = false;
  bool prometheus = false;
  std::optional<std::string> interval;
  std::optional<uint32_t> count;
};

/// The value of `option`, if it was given. A bare number is seconds.
std::optional<Millis> duration(const std::optional<std::string>& text, std::string_view option);

/// --socket, SANDPOOL_SOCKET, the default configuration file's `socket`, or the default path.
std::string socket_path(const Options& options);

int run(const Options& options);
int acquire(const Options& options);
int exec(const Options& options);
int copy(const Options& options);
int list(const Options& options);
int release(const Options& options);
int stats(const Options& options);
int doctor(const Options& options);

}  // namespace sandpool::cli
