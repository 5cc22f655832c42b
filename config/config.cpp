#include "config/config.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <functional>

#include "config/image_name.h"
#include "config/section.h"
#include "core/fd.h"

namespace sandpool {
namespace {

void read_templates(Section& in, const NetworkCeiling& network, std::vector<TemplateConfig>& out) {
  if (!in.keys().empty()) out.clear();
  for (const std::string& name : in.keys()) {
    if (!is_template_name(name)) in.fail(name, kTemplateNameRule);
    out.push_back({.name = name});
    in.section(name, [&](Section& one) {
      read_template(one, out.back());
      TemplateConfig& read = out.back();
      one.check("network", [&] { read.network = network.accept(read.network); });
      if (auto& rules = read.source.network) one.check("build_network", [&] { rules = network.accept(*rules); });
      if (!read.source.image.empty())
        one.check("image", [&] { read.source.image = ImageName(read.source.image).whole; });
      if ((one.has("image") || one.has("dockerfile")) && !one.has("warmup")) read.warmup.clear();
    });
  }
}

void read_limits(Section& in, Limits& out) {
  in.number("parallel_starts", out.parallel_starts, 0, 256);
  in.number("queue", out.queue, 0, 65536);
  in.number("connections", out.connections, 1, 65536);
  in.size("memory", out.memory, 16 * kMiB, 65536 * kGiB);
  in.duration("shrink_after", out.shrink_after, std::chrono::seconds(1));
  in.duration("sleep_after", out.sleep_after, std::chrono::seconds(1));
  in.duration("wait", out.wait, Millis(0));
  in.duration("ttl", out.ttl, Millis(1));
  in.duration("start_timeout", out.start_timeout, std::chrono::seconds(1));
  in.duration("agent_timeout", out.agent_timeout, std::chrono::seconds(1));
  in.duration("drain", out.drain, Millis(0));
  in.duration("reclaim", out.reclaim, Millis(0));
  in.duration("downtime", out.downtime, Millis(0));
  in.duration("idle_exit", out.idle_exit, std::chrono::seconds(1));
}

void read_builds(Section& in, BuildLimits& out) {
  in.number("vcpus", out.vcpus, 1, kMostVcpus);
  in.size("memory", out.memory, kLeastMemory, kMostMemory);
  in.size("disk", out.disk, kLeastDisk, kMostDisk);
  in.number("max", out.max, 1, kMostSandboxes);
  in.size("size", out.size, 1 * kMiB, 32 * kGiB);
  in.size("cache", out.cache, 0, 65536 * kGiB);
  in.duration("timeout", out.timeout, std::chrono::seconds(1));
  in.texts("registries", out.registries);
  for (const std::string& registry : out.registries) {
    in.check("registries", [&] {
      if (registry.find_first_of("/* ") == std::string::npos && ImageName(registry + "/name").registry == registry)
        return;
      throw Failure(Code::bad_request,
                    cat(quote(registry), R"( is not a registry; give a host, HOST:PORT, or "default")"));
    });
  }
  in.path("auth_file", out.auth_file);
  if (in.has("auth_file") && access(out.auth_file.c_str(), R_OK) != 0)
    in.fail("auth_file", "cannot be read; give a file that `skopeo login --authfile` has written");
}

void read_network(Section& in, NetworkCeiling& out) {
  std::vector<std::string> rules;
  if (in.network_rules("ceiling", rules)) out.ceiling = parse_network_rules(rules);
  if (in.network_rules("open", rules)) out.open = parse_network_rules(rules);
  in.size("bandwidth", out.bandwidth, kLeastBandwidth, 1024 * kGiB);
  for (const NetworkRule& rule : out.ceiling) {
    if (rule.is_narrowed()) in.fail("ceiling", cat(quote(rule.text), " has a method or a path; give only its host"));
    if (rule.range && is_closed(*rule.range))
      in.fail("ceiling", cat(quote(rule.text), " is not on the public internet; move it to network.open"));
  }
  for (const NetworkRule& rule : out.open) {
    if (!rule.range) in.fail("open", cat(quote(rule.text), " is not an address or a range; give the addresses"));
  }
  in.section("sets", [&](Section& sets) {
    for (const std::string& name : sets.keys()) {
      if (!is_template_name(name) || name.find('.') != std::string::npos)
        sets.fail(name, "a set's name has up to 64 lower-case letters, digits, '_' or '-'");
      if (std::ranges::count(split("public none all any internet", ' '), name) > 0)
        sets.fail(name, "has a meaning of its own as a rule; give the set another name");
      sets.network_rules(name, out.sets[name]);
      sets.check(name, [&] { out.require_within(out.sets[name]); });
    }
  });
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
  uint64_t memory = 0;
  in.size("memory", memory, kLeastMemory, 65536 * kGiB);
  if (memory > 0) out.memory = memory;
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
  in.version(1);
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
  in.section("builds", [&](Section& builds) { read_builds(builds, out.builds); });
  in.section("workspaces", [&](Section& workspaces) {
    workspaces.size("size", out.workspaces.size, 1 * kMiB, kLargestWorkspace);
    workspaces.number("max", out.workspaces.max, 1, 1024);
    workspaces.duration("keep", out.workspaces.keep, std::chrono::seconds(1));
  });
  in.section("volumes", [&](Section& volumes) {
    volumes.size("size", out.volumes.size, kLeastDisk, kLargestVolume);
    volumes.number("max", out.volumes.max, 0, 4096);
  });
  in.section("network", [&](Section& network) { read_network(network, out.network); });
  in.section("checkpoints", [&](Section& checkpoints) {
    checkpoints.size("quota", out.checkpoints.quota, 1 * kMiB, 65536 * kGiB);
    checkpoints.number("max", out.checkpoints.max, 0, 100000);
    checkpoints.size("cache", out.checkpoints.cache, 0, 65536 * kGiB);
    checkpoints.number("templates", out.checkpoints.templates, 0, 4096);
  });
  in.section("parking", [&](Section& parking) {
    parking.duration_or_never("paused_after", out.parking.paused_after);
    parking.duration_or_never("idle_after", out.parking.idle_after);
    parking.flag("on_stop", out.parking.on_stop);
    parking.duration("wait_for_room", out.parking.wait_for_room, Millis(0));
  });
  in.section("fork_server", [&](Section& server) {
    server.flag("enabled", out.forks.enabled);
    server.number("renew_after_sandboxes", out.forks.most, 1, 1'000'000);
    server.duration("renew_after", out.forks.longest, std::chrono::seconds(1));
  });
  in.section("qemu", [&](Section& qemu) {
    read_binary(qemu, "qemu", out);
    qemu.choice("accel", out.qemu_accel, {"auto", "kvm", "emulated"});
  });
  for (const char* backend : {"firecracker", "cloud-hypervisor", "gvisor"}) {
    in.section(backend, [&](Section& section) { read_binary(section, backend, out); });
  }
  in.section("templates", [&](Section& templates) { read_templates(templates, out.network, out.templates); });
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

Config parse_config(std::string_view text, const std::string& file) {
  const toml::table table = parse_toml(text, file);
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

void require_reloadable(const Config& running, const Config& next) {
  std::vector<std::string_view> changed;
  const auto compare = [&](std::string_view key, auto part) {
    if (std::invoke(part, running) != std::invoke(part, next)) changed.push_back(key);
  };
  compare("socket", &Config::socket);
  compare("socket_mode", &Config::socket_mode);
  compare("state_dir", &Config::state_dir);
  compare("cache_dir", &Config::cache_dir);
  compare("backend", &Config::backend);
  compare("require_isolation", &Config::require_isolation);
  compare("require_layers", &Config::require_layers);
  compare("batching", &Config::batching);
  compare("audit_log", &Config::audit_log);
  compare("a key of [jail]", &Config::jail);
  compare("log.format", &Config::log_format);
  compare("a back end's binary", &Config::binaries);
  compare("qemu.accel", &Config::qemu_accel);
  compare("limits.parallel_starts", [](const Config& config) { return config.limits.parallel_starts; });
  compare("checkpoints.quota", [](const Config& config) { return config.checkpoints.quota; });
  if (changed.empty()) return;
  throw Failure(Code::bad_request,
                cat(join(changed, ", "), " cannot change while the daemon runs; restart it, or undo that change"));
}

void reload(Config& running, const Config& next) {
  running.proxy_uids = next.proxy_uids;
  running.quota = next.quota;
  running.quotas = next.quotas;
  running.log_level = next.log_level;
  running.limits = next.limits;
  running.builds = next.builds;
  running.workspaces = next.workspaces;
  running.volumes = next.volumes;
  running.network = next.network;
  running.checkpoints = next.checkpoints;
  running.parking = next.parking;
  running.forks = next.forks;
  running.templates = next.templates;
}

void fit_memory(Config& config, uint64_t host_memory) {
  constexpr uint64_t kFewestThatFit = 4;  // a sandbox, two forks of it, and a warm machine
  if (config.limits.memory == 0) config.limits.memory = host_memory / 4 * 3;
  uint64_t& usual = config.builds.usual_memory;
  while (usual > 256 * kMiB && kFewestThatFit * (usual + kMemoryAllowance) > config.limits.memory) usual /= 2;
  for (TemplateConfig& one : config.templates) {
    if (!one.memory_was_given) one.memory = usual;
  }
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
