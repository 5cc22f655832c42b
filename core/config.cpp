#include "core/config.h"

#include <toml++/toml.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"

namespace sandpool {
namespace {

constexpr int64_t kFormatVersion = 1;
constexpr std::string_view kLowerAndDigits = "abcdefghijklmnopqrstuvwxyz0123456789";

/// Reads one table, and remembers which keys were asked for so that it can refuse the others.
class Section {
 public:
  Section(const toml::table& table, std::string file, std::string prefix)
      : table_(table), file_(std::move(file)), prefix_(std::move(prefix)) {}

  [[noreturn]] void fail(std::string_view key, std::string_view problem) const {
    const toml::node* node = table_.get(key);
    const auto line = (node != nullptr ? node->source() : table_.source()).begin.line;
    throw Failure(Code::bad_request, cat(file_, ":", line, ": ", printable(cat(prefix_, key)), ": ", problem));
  }

  bool has(std::string_view key) const { return table_.contains(key); }

  std::vector<std::string> keys() const {
    std::vector<std::string> names;
    for (const auto& entry : table_) names.emplace_back(entry.first.str());
    return names;
  }

  bool text(std::string_view key, std::string& out, std::string_view expected = "a string in quotes") {
    const toml::node* node = find(key);
    if (node != nullptr) out = as_text(key, *node, expected);
    return node != nullptr;
  }

  void choice(std::string_view key, std::string& out, const std::vector<std::string_view>& choices) {
    if (text(key, out)) require_choice(key, out, choices);
  }

  void choices(std::string_view key, std::vector<std::string>& out, const std::vector<std::string_view>& choices) {
    texts(key, out);
    if (has(key) && out.empty()) fail(key, cat("is empty; list some of ", join(choices, ", "), ", or remove the key"));
    for (const std::string& value : out) require_choice(key, value, choices);
  }

  void flag(std::string_view key, bool& out) {
    const toml::node* node = find(key);
    if (node != nullptr && !node->is_boolean()) fail(key, "must be true or false, without quotes");
    if (node != nullptr) out = node->as_boolean()->get();
  }

  void path(std::string_view key, std::string& out) {
    if (!text(key, out)) return;
    if (out.empty()) fail(key, "is empty; give a path, or remove the key");
    if (out.starts_with("~/")) out = resolve_path(environment("HOME"), out.substr(2));
    out = resolve_path(std::filesystem::absolute(file_).parent_path().string(), out);
  }

  void number(std::string_view key, uint32_t& out, uint32_t least, uint32_t most) {
    if (const toml::node* node = find(key)) out = as_number(key, *node, least, most);
  }

  void size(std::string_view key, uint64_t& out, uint64_t least, uint64_t most) {
    const std::string expected = cat("a size such as \"512MiB\", from ", format_size(least), " to ", format_size(most));
    std::string written;
    if (!text(key, written, expected)) return;
    const auto bytes = parse_size(written);
    if (!bytes || *bytes < least || *bytes > most) fail(key, cat("must be ", expected, ", not ", quote(written)));
    out = (*bytes + kMiB - 1) / kMiB * kMiB;
  }

  void duration(std::string_view key, Millis& out, Millis least) {
    const std::string expected = cat("a duration such as \"30s\", from ", format_duration(least), " to 365d");
    std::string written;
    if (!text(key, written, expected)) return;
    const auto parsed = parse_duration(written);
    if (!parsed || *parsed < least) fail(key, cat("must be ", expected, ", not ", quote(written)));
    out = *parsed;
  }

  void duration_or_never(std::string_view key, std::optional<Millis>& out) {
    constexpr std::string_view kExpected = R"("never", or a duration such as "10m", from 1s to 365d)";
    std::string written;
    if (!text(key, written, kExpected)) return;
    out = parse_duration(written);
    if (written != "never" && out.value_or(Millis(0)) < std::chrono::seconds(1))
      fail(key, cat("must be ", kExpected, ", not ", quote(written)));
  }

  void texts(std::string_view key, std::vector<std::string>& out) {
    if (const toml::array* items = list(key)) {
      out.clear();
      for (const toml::node& item : *items) out.push_back(as_text(key, item, "a list of strings"));
    }
  }

  void numbers(std::string_view key, std::vector<uint32_t>& out) {
    if (const toml::array* items = list(key)) {
      for (const toml::node& item : *items) out.push_back(as_number(key, item, 0, UINT32_MAX));
    }
  }

  template <class Read>
  void section(std::string_view key, Read read) {
    const toml::node* node = find(key);
    if (node == nullptr) return;
    if (!node->is_table()) fail(key, cat("must be a table; write it as [", printable(cat(prefix_, key)), "]"));
    Section inner(*node->as_table(), file_, cat(prefix_, key, "."));
    read(inner);
    inner.refuse_unknown();
  }

  void refuse_unknown() const {
    for (const std::string& key : keys()) {
      if (std::ranges::find(known_, key) == known_.end()) {
        fail(key, cat("unknown key; ", suggest(key, {known_.begin(), known_.end()})));
      }
    }
  }

 private:
  void require_choice(std::string_view key, const std::string& value,
                      const std::vector<std::string_view>& choices) const {
    if (std::ranges::count(choices, value) == 0)
      fail(key, cat("unknown value ", quote(value), "; ", suggest(value, choices)));
  }

  const toml::node* find(std::string_view key) {
    known_.emplace_back(key);
    return table_.get(key);
  }

  const toml::array* list(std::string_view key) {
    const toml::node* node = find(key);
    if (node != nullptr && !node->is_array()) fail(key, "must be a list; put it in [ ]");
    return node != nullptr ? node->as_array() : nullptr;
  }

  std::string as_text(std::string_view key, const toml::node& node, std::string_view expected) const {
    if (!node.is_string()) fail(key, cat("must be ", expected));
    const std::string& value = node.as_string()->get();
    if (value.find('\0') != std::string::npos) fail(key, "must not contain a NUL character");
    return value;
  }

  uint32_t as_number(std::string_view key, const toml::node& node, uint32_t least, uint32_t most) const {
    const int64_t value = node.is_integer() ? node.as_integer()->get() : -1;
    if (value < least || value > most) fail(key, cat("must be a whole number from ", least, " to ", most));
    return static_cast<uint32_t>(value);
  }

  const toml::table& table_;
  std::string file_;
  std::string prefix_;
  std::vector<std::string> known_;
};

bool is_name(std::string_view name, std::string_view punctuation) {
  return !name.empty() && name.size() <= 64 && kLowerAndDigits.find(name[0]) != std::string_view::npos &&
         name.find_first_not_of(cat(kLowerAndDigits, punctuation)) == std::string_view::npos;
}

void read_template(Section& in, TemplateConfig& out) {
  in.choice("backend", out.backend, backend_names());
  in.number("warm", out.warm, 0, kMostSandboxes);
  in.number("max", out.max, 1, kMostSandboxes);
  if (in.has("warm")) out.warm_max = out.warm;  // a size that is given alone is kept to
  in.number("warm_max", out.warm_max, 0, kMostSandboxes);
  in.number("spare", out.spare, 0, 64);
  out.max_was_given = in.has("max");
  if (!in.has("max")) out.max = std::max({out.max, out.warm, out.warm_max});
  if (!in.has("warm")) out.warm = std::min({out.max, out.warm, out.warm_max});
  if (out.warm > out.max) in.fail("warm", cat("is more than max (", out.max, "); lower it or raise max"));
  if (!in.has("warm_max")) out.warm_max = std::min(out.warm_max, out.max);
  if (out.warm_max < out.warm || out.warm_max > out.max)
    in.fail("warm_max", cat("must be from warm (", out.warm, ") to max (", out.max, ")"));
  in.number("vcpus", out.vcpus, 1, 32);
  in.size("memory", out.memory, 128 * kMiB, 64 * kGiB);
  in.size("disk", out.disk, 16 * kMiB, 1024 * kGiB);
  in.texts("packages", out.packages);
  for (const std::string& package : out.packages) {
    if (!is_name(package, "+-.")) in.fail("packages", cat(quote(package), " is not the name of one Debian package"));
  }
  in.section("env", [&](Section& env) {
    for (const std::string& name : env.keys()) {
      if (name.empty() || name.find_first_of(std::string_view("=\0", 2)) != std::string::npos) {
        env.fail(name, "a variable's name cannot be empty or contain '=' or NUL");
      }
      env.text(name, out.env[name]);
    }
  });
  if (in.text("cwd", out.cwd) && !out.cwd.starts_with('/')) in.fail("cwd", "must be an absolute path in the sandbox");
  if (in.text("user", out.user) && out.user.empty()) in.fail("user", "is empty; give a name or a uid");
  in.texts("warmup", out.warmup);
  in.texts("prime", out.prime);
  if (std::string code; in.text("python", code)) out.python = code;
  if (in.has("python_prime") && !out.python)
    in.fail("python_prime", R"(needs an interpreter; set python, if only to "")");
  in.texts("python_prime", out.python_prime);
}

void read_templates(Section& in, std::vector<TemplateConfig>& out) {
  if (!in.keys().empty()) out.clear();
  for (const std::string& name : in.keys()) {
    if (!is_template_name(name)) in.fail(name, kTemplateNameRule);
    out.push_back({.name = name});
    in.section(name, [&](Section& one) { read_template(one, out.back()); });
  }
}

void read_limits(Section& in, Limits& out) {
  in.number("parallel_starts", out.parallel_starts, 0, 256);
  in.number("queue", out.queue, 0, 65536);
  in.number("connections", out.connections, 1, 65536);
  in.size("memory", out.memory, 16 * kMiB, 65536 * kGiB);
  in.duration("shrink_after", out.shrink_after, std::chrono::seconds(1));
  in.duration("wait", out.wait, Millis(0));
  in.duration("ttl", out.ttl, Millis(1));
  in.duration("start_timeout", out.start_timeout, std::chrono::seconds(1));
  in.duration("agent_timeout", out.agent_timeout, std::chrono::seconds(1));
  in.duration("drain", out.drain, Millis(0));
}

void read_jail(Section& in, JailConfig& out) {
  in.flag("enabled", out.enabled);
  in.number("first_uid", out.first_uid, 65536, INT32_MAX - (1 << 22));  // process ids go up to that
  in.number("cpu_percent", out.cpu_percent, 10, 10000);
  in.size("disk_rate", out.disk_rate, 1 * kMiB, 1024 * kGiB);
  in.number("disk_ops", out.disk_ops, 100, 100'000'000);
  in.texts("readable", out.readable);
  for (const std::string& path : out.readable) {
    if (!path.starts_with('/') || std::filesystem::path(path).lexically_normal() == "/" ||
        access(path.c_str(), R_OK) != 0)
      in.fail("readable", cat(quote(path), " must be the absolute path of a file or folder that exists, and not /"));
  }
}

void read_quota(Section& in, Quota& out) {
  constexpr uint32_t kMost = 1'000'000;
  in.number("sandboxes", out.sandboxes, 0, kMost);
  in.number("checkpoints", out.checkpoints, 0, kMost);
  in.number("templates", out.templates, 0, kMost);
  in.number("connections", out.connections, 0, kMost);
  uint64_t storage = 0;
  in.size("storage", storage, 1 * kMiB, 65536 * kGiB);
  if (storage > 0) out.storage = storage;
}

// A uid's key sorts before those of its tenants, so each starts from the quota that it refines.
void read_quotas(Section& in, Config& out) {
  for (const std::string& key : in.keys()) {
    const size_t slash = std::min(key.find('/'), key.size());
    Owner owner{.tenant = key.substr(std::min(slash + 1, key.size()))};
    std::from_chars(key.data(), key.data() + slash, owner.uid);
    if (key != cat(owner.uid, owner.tenant.empty() ? "" : "/", owner.tenant))
      in.fail(key, R"(must name an owner by its uid, as in [quotas.1000] or [quotas."1000/tenant"])");
    if (!owner.tenant.empty() && std::ranges::count(out.proxy_uids, owner.uid) == 0)
      in.fail(key, cat("names a tenant, but uid ", owner.uid, " is not in proxy_uids; add it there"));
    Quota quota = out.quota_of(owner);
    in.section(key, [&](Section& one) {
      if (!owner.tenant.empty() && one.has("connections")) one.fail("connections", "belong to a uid; set it for that");
      read_quota(one, quota);
    });
    out.quotas[owner] = quota;
  }
}

void read_binary(Section& in, const std::string& backend, Config& out) {
  std::string binary;
  if (!in.text("binary", binary)) return;
  if (binary.empty() || binary.find('/') != std::string::npos) in.path("binary", binary);
  out.binaries[backend] = binary;
}

void read_root(Section& in, Config& out) {
  uint32_t version = kFormatVersion;
  in.number("version", version, 1, UINT32_MAX);
  if (version > kFormatVersion) in.fail("version", cat("this sandpool reads version ", kFormatVersion, "; upgrade it"));
  in.path("socket", out.socket);
  std::string mode = "0600";
  in.choice("socket_mode", mode, {"0600", "0660", "0666"});
  out.socket_mode = std::stoul(mode, nullptr, 8);
  in.path("state_dir", out.state_dir);
  in.path("cache_dir", out.cache_dir);
  in.choice("backend", out.backend, backend_names());
  in.choices("require_isolation", out.require_isolation, {"kvm", "gvisor", "emulated"});
  in.choices("require_layers", out.require_layers, layer_names());
  in.section("jail", [&](Section& jail) { read_jail(jail, out.jail); });
  in.flag("batching", out.batching);
  in.numbers("proxy_uids", out.proxy_uids);
  in.section("quota", [&](Section& quota) { read_quota(quota, out.quota); });
  in.section("quotas", [&](Section& quotas) { read_quotas(quotas, out); });
  in.path("audit_log", out.audit_log);
  in.section("log", [&](Section& log) {
    log.choice("level", out.log_level, {"debug", "info", "warning", "error"});
    log.choice("format", out.log_format, {"text", "json"});
  });
  in.section("limits", [&](Section& limits) { read_limits(limits, out.limits); });
  in.section("checkpoints", [&](Section& checkpoints) {
    checkpoints.size("quota", out.checkpoints.quota, 1 * kMiB, 65536 * kGiB);
    checkpoints.number("max", out.checkpoints.max, 0, 100000);
    checkpoints.size("cache", out.checkpoints.cache, 0, 65536 * kGiB);
    checkpoints.number("templates", out.checkpoints.templates, 0, 1024);
  });
  in.section("parking", [&](Section& parking) {
    parking.duration_or_never("paused_after", out.parking.paused_after);
    parking.duration_or_never("idle_after", out.parking.idle_after);
    parking.flag("on_stop", out.parking.on_stop);
  });
  in.section("qemu", [&](Section& qemu) {
    read_binary(qemu, "qemu", out);
    qemu.choice("accel", out.qemu_accel, {"auto", "kvm", "emulated"});
  });
  for (const char* backend : {"firecracker", "cloud-hypervisor", "gvisor"}) {
    in.section(backend, [&](Section& section) { read_binary(section, backend, out); });
  }
  in.section("templates", [&](Section& templates) { read_templates(templates, out.templates); });
  in.refuse_unknown();
}

}  // namespace

const Quota& Config::quota_of(const Owner& owner) const {
  auto found = quotas.find(owner);
  if (found == quotas.end()) found = quotas.find({owner.uid, ""});
  return found != quotas.end() ? found->second : quota;
}

const std::vector<std::string_view>& backend_names() {
  static const std::vector<std::string_view> names{"auto", "qemu", "firecracker", "cloud-hypervisor", "gvisor"};
  return names;
}

const std::vector<std::string_view>& layer_names() {
  static const std::vector<std::string_view> names{"namespaces", "uid",    "landlock", "seccomp",
                                                   "cpu",        "memory", "pids",     "io"};
  return names;
}

bool is_template_name(std::string_view name) { return is_name(name, "_-."); }

Config parse_config(std::string_view text, const std::string& file) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw Failure(Code::bad_request, cat(file, ":1: the file is UTF-16; save it as UTF-8"));
  }
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    const size_t number = error.source().begin.line;
    const auto lines = split(text, '\n');
    const std::string_view line = number >= 1 && number <= lines.size() ? trim(lines[number - 1]) : "";
    throw Failure(Code::bad_request, cat(file, ":", number, ": ", quote(line), ": ", printable(error.description()),
                                         is_utf8(text) ? "" : "; save the file as UTF-8"));
  }
  Config config;
  Section root(table, file, "");
  read_root(root, config);
  return config;
}

Config load_config(const std::string& file) {
  const std::string path = file.empty() ? default_config_file() : file;
  if (file.empty() && access(path.c_str(), F_OK) != 0) return {};
  Config config = parse_config(read_text(path), path);
  if (std::string socket = environment("SANDPOOL_SOCKET"); !socket.empty()) config.socket = std::move(socket);
  return config;
}

void override_sizes(Config& config, std::optional<uint32_t> warm, std::optional<uint32_t> max,
                    std::optional<uint32_t> warm_max) {
  const auto require_order = [](const char* lower, std::optional<uint32_t> low, const char* upper,
                                std::optional<uint32_t> high) {
    if (!low || !high || *low <= *high) return;
    throw Failure(Code::bad_request,
                  cat(lower, " ", *low, " is more than ", upper, " ", *high, "; lower it or raise ", upper));
  };
  require_order("--warm", warm, "--max", max);
  require_order("--warm", warm, "--warm-max", warm_max);
  require_order("--warm-max", warm_max, "--max", max);
  for (TemplateConfig& one : config.templates) {
    if (one.max_was_given && !max && std::max(warm, warm_max) > one.max) {
      throw Failure(Code::bad_request, cat("template ", one.name, " has a max of ", one.max,
                                           ", which is less than the reserve asked for; give --max too"));
    }
    one.max = max.value_or(std::max({one.max, warm.value_or(0), warm_max.value_or(0)}));
    one.warm_max = warm_max.value_or(warm.value_or(std::min(one.warm_max, one.max)));
    one.warm = warm.value_or(std::min(one.warm, one.warm_max));
  }
}

}  // namespace sandpool
