#include "server/checks.h"

#include "core/error.h"
#include "core/ids.h"
#include "core/text.h"
#include "network/header_rules.h"

namespace sandpool::server {
namespace {

constexpr size_t kMostLabels = 64;

// The guest kernel's own limits. Checking them here gives an error that names the remedy.
constexpr size_t kLongestArgument = 128 * kKiB - 1;
constexpr size_t kLargestCommand = 2 * kMiB - 128 * kKiB;
/// With the largest script, they still fit in a frame.
constexpr size_t kLargestEnv = 1 * kMiB;
constexpr size_t kPointerSize = 8;

size_t checked_size(size_t bytes, std::string_view what) {
  if (bytes <= kLongestArgument) return bytes + 1 + kPointerSize;
  throw Failure(Code::too_large, cat(what, " has ", bytes, " bytes and Linux allows ", kLongestArgument,
                                     "; pass it as `stdin` or in a file"));
}

size_t env_size(const protocol::StringMap& env) {
  size_t total = 0;
  for (const auto& [name, value] : env) {
    if (name.empty() || name.find('=') != std::string::npos) {
      throw Failure(Code::bad_request,
                    cat("env has the name ", quote(name), "; a name cannot be empty or contain '='"));
    }
    total += checked_size(name.size() + 1 + value.size(), "a variable");
  }
  if (total <= kLargestEnv) return total;
  throw Failure(Code::too_large, cat("env takes ", total, " bytes and the limit is ", format_size(kLargestEnv),
                                     "; pass large data as `stdin` or in a file"));
}

void require_small(size_t total) {
  if (total <= kLargestCommand) return;
  throw Failure(Code::too_large, cat("argv and env take ", total, " bytes and the limit is ",
                                     format_size(kLargestCommand), "; pass large data as `stdin` or in a file"));
}

}  // namespace

void require_within(std::string_view field, uint64_t value, uint64_t least, uint64_t most) {
  if (value < least || value > most)
    throw Failure(Code::bad_request,
                  cat("field '", field, "' is ", value, "; give a number from ", least, " to ", most));
}

void validate_tenant(const std::string& tenant) {
  if (tenant.empty() || tenant.size() > kLongestTenant)
    throw Failure(Code::bad_request, cat("a tenant has 1 to ", kLongestTenant, " bytes; leave it out to act for none"));
}

void validate_labels(const protocol::StringMap& labels) {
  if (labels.size() > kMostLabels)
    throw Failure(Code::bad_request, cat("field 'labels' has at most ", kMostLabels, " entries"));
  for (const auto& [name, value] : labels) {
    if (name.size() > kLongestLabel || value.size() > kLongestLabel) {
      throw Failure(Code::bad_request, cat("label ", quote(name), " is too long; a name or a value has at most ",
                                           kLongestLabel, " bytes"));
    }
  }
}

protocol::StringMap changed_labels(protocol::StringMap labels, protocol::SetLabels change) {
  for (const std::string& name : change.remove) labels.erase(name);
  change.labels.merge(labels);
  validate_labels(change.labels);
  return std::move(change.labels);
}

void validate_ttl(Millis ttl) {
  if (ttl == Millis(0))
    throw Failure(Code::bad_request, "field 'ttl_ms' is 0; give at least 1, or release the sandbox");
}

void accept_terms(protocol::LeaseTerms& terms, const NetworkCeiling& ceiling) {
  if (terms.network) terms.network = ceiling.accept(*terms.network);
  if (terms.headers) network::validate_header_rules(*terms.headers);
  if (terms.bandwidth && *terms.bandwidth < kLeastBandwidth)
    throw Failure(Code::bad_request, cat("field 'bandwidth' is too low; give at least ", format_size(kLeastBandwidth)));
  if (terms.bandwidth > ceiling.bandwidth) {
    throw Failure(Code::permission_denied, cat("network.bandwidth allows ", format_size(ceiling.bandwidth),
                                               " a second; ask for less, or have the operator raise it"));
  }
  if (terms.read_only.value_or(false) && !terms.workspace)
    throw Failure(Code::bad_request, "field 'read_only' needs a 'workspace'");
  if (terms.checkpoint && terms.template_name)
    throw Failure(Code::bad_request, "fields 'template' and 'checkpoint' exclude each other; give one");
  if (terms.image && (terms.checkpoint || terms.template_name))
    throw Failure(Code::bad_request, "field 'image' excludes 'template' and 'checkpoint'; give one");
  if (terms.from_disk.value_or(false) && !terms.checkpoint)
    throw Failure(Code::bad_request, "field 'from_disk' needs a 'checkpoint'");
  if (terms.name && !is_sandbox_name(*terms.name)) {
    throw Failure(Code::bad_request, cat("the name ", quote(*terms.name),
                                         " will not do; use up to 64 letters, digits, '_', '-' or '.', "
                                         "and start with a letter or a digit, but not with sb-"));
  }
  if (terms.ttl) validate_ttl(*terms.ttl);
  validate_labels(terms.labels);
  if (terms.idempotency_key && (terms.idempotency_key->empty() || terms.idempotency_key->size() > kLongestLabel)) {
    throw Failure(Code::bad_request, cat("field 'idempotency_key' needs 1 to ", kLongestLabel, " bytes"));
  }
}

void validate_timeout(std::optional<Millis> timeout) {
  if (timeout == Millis(0)) throw Failure(Code::bad_request, "field 'timeout_ms' is 0; leave it out for no limit");
}

void accept_command(protocol::Command& command) {
  if (command.command && !command.argv.empty())
    throw Failure(Code::bad_request, "fields 'argv' and 'command' exclude each other; give one");
  if (command.command) command.argv = protocol::shell_argv(*std::exchange(command.command, {}));
  if (command.argv.empty())
    throw Failure(Code::bad_request, "field 'argv' is empty; give the program and its arguments, or else 'command'");
  validate_timeout(command.timeout);
  size_t total = env_size(command.env);
  if (!protocol::is_shell_argv(command.argv)) {
    for (const std::string& argument : command.argv) total += checked_size(argument.size(), "an argument");
  } else if (command.argv.back().size() > protocol::kLargestScript) {
    throw Failure(Code::too_large,
                  cat("the command has ", command.argv.back().size(), " bytes and the limit is ",
                      format_size(protocol::kLargestScript), "; pass large data as `stdin` or in a file"));
  }
  require_small(total);
}

void validate_delivery(const protocol::Delivery& delivery) {
  if (delivery.window && !delivery.stream)
    throw Failure(Code::bad_request, "field 'window' needs `stream`; set it too");
}

void validate_env(const protocol::StringMap& env) { env_size(env); }

}  // namespace sandpool::server
