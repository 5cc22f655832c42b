// Many images on one base, many idle templates, sizes and volumes.
#include <csignal>
#include <filesystem>
#include <set>

#include "bench/bench.h"
#include "io/files.h"
#include "io/process.h"
#include "store/store.h"
#include "tests/support/tar.h"

namespace sandpool::bench {
namespace {

constexpr uint64_t kBaseBytes = 200 * kMiB;
constexpr uint64_t kOwnBytes = 2 * kMiB;
constexpr size_t kImages = 20;
constexpr size_t kIdleTemplates = 200;

double in_mib(uint64_t bytes) { return static_cast<double>(bytes) / kMiB; }

/// Noise, so that nothing of it can be compressed.
std::string layer_of_noise(const std::string& folder, uint64_t bytes) {
  testing::TarEntries files;
  for (uint64_t done = 0; done < bytes; done += 100 * kKiB)
    files.push_back({cat(folder, "/", done), random_bytes(100 * kKiB)});
  return testing::tar_of(files);
}

void build_of_layers(Client& client, const std::string& name, const std::vector<std::string>& layers) {
  protocol::BuildTemplate request{{name}, std::vector<uint64_t>()};
  std::vector<Fd> files;
  for (const std::string& layer : layers) {
    write_at(files.emplace_back(io::memory_file("layer")), 0, layer, "a layer");
    request.layers->push_back(layer.size());
  }
  client.build_template(request, files, [](auto... /*its progress*/) {});
}

void await_sleep(const Daemon& daemon) {
  const auto all_sleep = [&] {
    const protocol::Value stats = daemon.connect().call("stats");
    return std::ranges::all_of(stats["pools"].items(), [](const protocol::Value& pool) {
      return pool["kind"].text() == "configured" ||
             (pool["state"].text() == "asleep" && pool["stopping"].number() == 0);
    });
  };
  require(testing::eventually(all_sleep), "a template stayed awake");
}

/// Of the pages that any template's root needs.
uint64_t bytes_of_roots(store::Store& store) {
  std::set<std::pair<std::string, uint64_t>> pages;
  for (const store::Record& record : store.records()) {
    const store::Pin manifest = store.open(record.id).manifest;
    for (const store::Run& run : manifest->part(store::kRootRole)->runs) {
      for (uint64_t i = 0; i < run.count; ++i) pages.emplace(manifest->packs[run.pack].name, run.slot + i);
    }
  }
  return pages.size() * kPageSize;
}

/// From before the acquire to the output of a command.
double first_output(Client& client, protocol::Map terms, bool warm) {
  const TimePoint start = Clock::now();
  const protocol::Value acquired = client.call("acquire", std::move(terms));
  const double taken = time_to_output(client, acquired["sandbox"].text(), kEcho, start);
  require(!warm || acquired["warm"].flag(), "it was no warm hit");
  client.release(acquired["sandbox"].text());
  return taken;
}

}  // namespace

void shared_images(Report& report) {
  Daemon daemon("limits.sleep_after = '1s'", {"--warm", "0"});
  Client client = daemon.connect();
  const std::string programs = testing::tar_of(testing::programs({"echo"}));
  const std::string base = layer_of_noise("base", kBaseBytes);
  uint64_t first = 0;
  for (size_t i = 0; i < kImages; ++i) {
    build_of_layers(client, cat("image", i), {programs, base, layer_of_noise("app", kOwnBytes)});
    if (i == 0) first = client.call("stats")["store"]["bytes"].number();
  }
  Samples wakes;
  for (size_t i = 0; i < 5; ++i) {
    await_sleep(daemon);
    wakes.push_back(first_output(client, {{"template", cat("image", i)}}, false));
  }
  daemon.stop(SIGTERM);
  store::Store store(daemon.folder() / "state/checkpoints", UINT64_MAX);
  const uint64_t layers = programs.size() + kBaseBytes + kImages * kOwnBytes;
  const uint64_t roots = bytes_of_roots(store);
  Report::figure("the layers of 20 images on one base", in_mib(layers), "MiB");
  Report::figure("their roots in the store", in_mib(roots), "MiB");
  report.at_most("  over the layers", in_mib(roots) / in_mib(layers), "times", 1.5);
  Report::figure("the first one's saved memory, disk and kernel",
                 in_mib(first - kBaseBytes - kOwnBytes - programs.size()), "MiB");
  Report::figure("each later one's", in_mib(store.usage().bytes - first - (kImages - 1) * kOwnBytes) / (kImages - 1),
                 "MiB");
  Report::figure("acquire of one that is asleep, to first output", wakes.median(), "ms");
}

void idle_templates(Report& report) {
  const char* config = "limits.sleep_after = '1s'\nbuilds.memory = '128MiB'";
  const std::array<Daemon, 2> daemons{Daemon(config, {"--warm", "4"}), Daemon(config, {"--warm", "4"})};
  std::array<Client, 2> clients{daemons[0].connect(), daemons[1].connect()};
  const std::string programs = testing::tar_of(testing::programs({"echo"}));
  for (size_t i = 0; i < kIdleTemplates; ++i) build_of_layers(clients[1], cat("idle", i), {programs});
  await_sleep(daemons[1]);
  std::array<Samples, 2> acquires;
  for (size_t round = 0; round < 200; ++round) {
    Client& client = clients.at(round % 2);
    settle(daemons.at(round % 2));
    for (int i = 0; i < 20; ++i) client.call("ping");
    const TimePoint start = Clock::now();
    const std::string box = client.acquire().sandbox;
    acquires.at(round % 2).push_back(milliseconds_since(start) * 1000);
    client.release(box);
  }
  rest(Millis(3000));
  Report::figure("warm acquire with one template", acquires[0].median(), "us");
  Report::figure("with 200 more that are idle", acquires[1].median(), "us");
  report.at_most("  over one", acquires[1].median() / acquires[0].median(), "times", 1.2);
  const auto processes = [](const Daemon& daemon) { return static_cast<double>(io::family_of(daemon.pid()).size()); };
  report.at_most("processes for those 200", processes(daemons[1]) - processes(daemons[0]), "", 0);
  Report::figure("the daemon's own memory with one", private_mib(daemons[0].pid()), "MiB");
  Report::figure("and with 200 more", private_mib(daemons[1].pid()), "MiB");
}

void sizes_and_volumes(Report& report) {
  const testing::TempFolder cache;
  for (const char* part : {"images", "snapshots"})
    std::filesystem::create_directory_symlink(cat(default_cache_dir(), "/", part), cache / part);
  const Daemon daemon("", {"--warm", "2", "--cache-dir", cache.path()});
  Client client = daemon.connect();
  const auto backend = backend_measured();
  const auto median = [&](const protocol::Map& terms, bool warm) {
    Samples times;
    for (int round = 0; round < 15; ++round) {
      settle(daemon);
      times.push_back(first_output(client, terms, warm));
    }
    return times.median();
  };
  Report::figure("acquire to first output, at the template's size", median({}, true), "ms");
  Report::figure("  with less memory", median({{"memory", 256 * kMiB}}, true), "ms");
  Report::figure("  with a smaller disk", median({{"disk", 1 * kGiB}}, backend->has_own_kernel()), "ms");
  Report::figure("  with more memory, the first time", first_output(client, {{"memory", 2 * kGiB}}, false), "ms");
  Report::figure("  and later", median({{"memory", 2 * kGiB}}, false), "ms");
  if (!backend->has_own_kernel()) return;

  const auto with = [](const char* name, bool read_only) {
    return protocol::Map{
        {"volumes", protocol::Array{protocol::Map{{"volume", name}, {"path", "/data"}, {"read_only", read_only}}}}};
  };
  std::array<double, 2> attach{};
  for (size_t i = 0; const auto& [name, bytes] : {std::pair("small", 10 * kMiB), std::pair("large", 10 * kGiB)}) {
    client.call("create_volume", {{"volume", name}, {"size", bytes + bytes / 4 + 16 * kMiB}});
    protocol::Map fill = with(name, false);
    fill.emplace_back("argv", protocol::Array{"dd", "if=/dev/zero", "of=/data/file", "bs=1M",
                                              cat("count=", bytes / kMiB), "oflag=direct"});
    require(client.call("run", fill)["exit_code"].number() == 0, "the volume was not filled");
    Report::figure(cat("  with ", format_size(bytes), " in a read-only volume"),
                   attach.at(i++) = median(with(name, true), backend->swaps_disks()), "ms");
  }
  report.at_most("  the larger over the smaller", attach[1] / attach[0], "times", 1.2);
  Report::figure("  with a writable volume", median(with("small", false), false), "ms");
}

}  // namespace sandpool::bench
