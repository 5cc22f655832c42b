// `sandpool doctor`: what this host offers, and how to mend what it lacks.
#include <sys/statvfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "config/config.h"
#include "core/logs/audit.h"
#include "core/text.h"
#include "io/child.h"
#include "io/host.h"
#include "io/process.h"

namespace sandpool::cli {
namespace {

constexpr uint64_t kRoomNeeded = 2 * kGiB;

/// `warning` means that sandpool runs, but worse or not yet; `problem` that it cannot; `unused` that it need not.
struct Finding {
  std::string status;
  std::string detail;
};

Finding ok(std::string detail) { return {"ok", std::move(detail)}; }
Finding warning(std::string detail) { return {"warning", std::move(detail)}; }
Finding problem(std::string detail) { return {"problem", std::move(detail)}; }

Finding check_kernel() {
  utsname host{};
  uname(&host);
  if (strverscmp(host.release, "5.15") < 0)
    return problem(cat("Linux ", host.release, " is too old; use 5.15 or later"));
  return ok(cat("Linux ", host.release, " on ", host.machine));
}

Finding check_io_uring() {
  const std::string cause = io::io_uring_problem();
  return cause.empty() ? ok("available") : warning("the daemon will run on epoll, as " + cause);
}

using Findings = std::vector<std::pair<std::string, Finding>>;

/// Only the daemon's program knows the back ends.
Findings check_backends(const std::string& config_file, const std::string& backend) {
  io::Invocation invocation{{program_path("sandpoold"), "--survey"}, io::inherited_environment(), "."};
  if (!config_file.empty()) invocation.argv.insert(invocation.argv.end(), {"--config", config_file});
  if (!backend.empty()) invocation.argv.push_back("--backend=" + backend);
  Findings findings;
  io::run_tool(invocation, {.timeout = std::chrono::minutes(3), .on_line = [&](std::string_view line) {
                              const auto parts = split(line, '\t');
                              if (parts.size() == 3)
                                findings.emplace_back(parts[0], Finding{std::string(parts[1]), std::string(parts[2])});
                            }});
  return findings;
}

Finding check_priority() {
  const std::string cause = io::yield_problem();
  return cause.empty() ? ok("refill and teardown yield the CPU to leased sandboxes") : warning(cause);
}

Finding check_tools() {
  std::vector<std::string_view> missing;
  for (const auto& [program, package] : {std::pair("mmdebstrap", "mmdebstrap"),
                                         {"mkfs.erofs", "erofs-utils"},
                                         {"mke2fs", "e2fsprogs"},
                                         {"fakeroot", "fakeroot"},
                                         {"fakechroot", "fakechroot"},
                                         {"depmod", "kmod"},
                                         {"xz", "xz-utils"},
                                         {"zstd", "zstd"},
                                         {"lz4", "lz4"}}) {
    if (!find_program(program)) missing.emplace_back(package);
  }
  if (missing.empty()) return ok("all that building a template needs");
  return problem(cat("templates cannot be built; run: apt-get install ", join(missing, " ")));
}

Finding check_agent() {
  for (const char* name : {"sandpool-agent", "sandpool-jail", "sandpool-unpack", "build-debian-image"}) {
    if (!find_program(libexec_path(name)))
      return problem(cat(libexec_path(name), " is missing; install sandpool again, or run scripts/build"));
  }
  return ok(libexec_path("sandpool-agent"));
}

Finding check_folder(const std::string& path, std::string_view key) {
  std::string existing = path;
  while (access(existing.c_str(), F_OK) != 0 && parent_path(existing) != existing) existing = parent_path(existing);
  struct statvfs disk {};
  if (access(existing.c_str(), W_OK | X_OK) != 0 || statvfs(existing.c_str(), &disk) != 0) {
    return problem(cat("cannot write to ", existing, "; change its owner, or set ", key));
  }
  const uint64_t room = disk.f_bavail * disk.f_frsize;
  const std::string detail = cat(path, " has ", format_size(room), " free");
  return room >= kRoomNeeded ? ok(detail) : warning(cat(detail, "; free ", format_size(kRoomNeeded), ", or set ", key));
}

Finding check_daemon(const std::string& socket) {
  try {
    Client client(socket);
    client.set_timeout(std::chrono::seconds(5));
    const protocol::Value stats = client.call("stats");
    std::string detail = cat("sandpoold ", client.call("ping")["version"].text(), " answers at ", socket);
    bool slowed = false;
    for (const protocol::Value& pool : stats["pools"].items()) {
      if (pool["state"].text() == "failed") return problem(pool["last_failure"].text());
      detail += cat("; ", pool["template"].text(), " has isolation ", pool["isolation"].text());
      if (pool["shares_memory"] == protocol::Value(false)) detail += ", and its memory is copied for each sandbox";
      if (const std::string how = how_made(pool); !how.empty()) detail += ", and " + how;
      slowed = slowed || pool["fork_server"]["failed"] == protocol::Value(true);
    }
    const std::vector<std::string> lacks = missing_layers(stats);
    if (!lacks.empty()) return warning(cat(detail, "; ", join(lacks, ". ")));
    return slowed ? warning(detail) : ok(detail);
  } catch (const Failure& failure) {
    return warning(failure.what());
  }
}

}  // namespace

int doctor(const Options& options) {
  Config config;
  Findings all;
  const auto examine = [&](const char* name, const std::function<Finding()>& check) {
    try {
      all.emplace_back(name, check());
    } catch (const Failure& failure) {
      all.emplace_back(name, problem(failure.what()));
    }
  };
  examine("config", [&] {
    config = load_config(options.config);
    const std::string file = options.config.empty() ? default_config_file() : options.config;
    return ok(access(file.c_str(), F_OK) == 0 ? file : cat("the defaults, as there is no ", file));
  });
  const bool readable = all.back().second.status == "ok";
  examine("kernel", check_kernel);
  examine("io_uring", check_io_uring);
  try {
    for (auto& finding : check_backends(readable ? options.config : "/dev/null", options.backend))
      all.push_back(std::move(finding));
  } catch (const Failure& failure) {
    all.emplace_back("backend", problem(failure.what()));
  }
  const bool uses_kvm =
      std::ranges::any_of(all, [](const auto& one) { return one.first == "kvm" && one.second.status == "ok"; });
  for (const io::Advice& advice : io::host_advice(uses_kvm))
    all.emplace_back(advice.setting, advice.followed ? ok(advice.detail) : warning(advice.detail));
  examine("priority", check_priority);
  examine("tools", check_tools);
  examine("agent", check_agent);
  examine("cache", [&] { return check_folder(config.cache_dir, "cache_dir"); });
  examine("state", [&] { return check_folder(config.state_dir, "state_dir"); });
  if (!config.audit_log.empty()) {
    examine("audit_log", [&] {
      audit::require_writable(config.audit_log);
      return ok(config.audit_log);
    });
  }
  examine("daemon",
          [&] { return check_daemon(options.socket.empty() ? socket_for_clients(config.socket) : options.socket); });

  bool healthy = true;
  protocol::Array findings;
  std::vector<std::vector<std::string>> rows{{"CHECK", "STATUS", "DETAIL"}};
  for (const auto& [name, finding] : all) {
    healthy = healthy && finding.status != "problem";
    findings.emplace_back(protocol::Map{{"check", name}, {"status", finding.status}, {"detail", finding.detail}});
    rows.push_back({name, finding.status, finding.detail});
  }
  options.json ? print_json(protocol::Map{{"ok", healthy}, {"checks", findings}}) : print_table(rows);
  return healthy ? 0 : 1;
}

}  // namespace sandpool::cli
