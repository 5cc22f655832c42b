// What batching gains: in exits, which KVM or the emulator counts, and in time.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "bench/bench.h"
#include "config/config.h"
#include "core/ids.h"

namespace sandpool::bench {
namespace {

using protocol::Map;

double kvm_statistic(pid_t vmm, std::string_view name) {
  const std::string folder = "/sys/kernel/debug/kvm";
  for (const std::string& machine : testing::names_in(folder)) {
    // It is named after the thread that made it.
    if (access(cat("/proc/", vmm, "/task/", machine.substr(0, machine.find('-'))).c_str(), F_OK) == 0)
      return std::stod(read_text(cat(folder, "/", machine, "/", name)));
  }
  throw Failure(Code::unsupported, cat("KVM's statistics are not in ", folder, "; mount debugfs, and run as root"));
}

bool has_exits() { return backend_measured()->isolation() != "gvisor"; }

/// One sandbox, with batching on or off.
class Side {
 public:
  Side(bool batching, const std::string& more)
      : daemon_(cat("batching = ", batching ? "true\n" : "false\n", more), {"--warm", "0", "--max", "1"}) {}

  Client& client() { return client_; }
  const std::string& box() const { return box_; }
  Client::RequestId submit(std::string_view op, Map arguments, Client::OnOutput on_output = {}) {
    arguments.emplace_back("sandbox", box_);
    return client_.submit(op, std::move(arguments), std::move(on_output));
  }

  pid_t pid() { return static_cast<pid_t>(client_.call("list")["sandboxes"].items().at(0)["host_pid"].number()); }

  /// So far. Under KVM, all of them. Under emulation, the accesses to the registers of any virtio device, disks
  /// included.
  double exits() {
    rest(Millis(200));
    if (client_.call("stats")["isolation"].text() == "kvm") return kvm_statistic(pid(), "exits");
    std::ifstream trace(cat("/proc/", pid(), "/cwd/trace"));
    require(trace.good(), "this QEMU writes no trace");
    return static_cast<double>(std::count(std::istreambuf_iterator<char>(trace), {}, '\n'));
  }

 private:
  Daemon daemon_;
  Client client_ = daemon_.connect();
  std::string box_ = client_.acquire().sandbox;
};

/// Index 0 is unbatched, and 1 batched.
struct Sides {
  explicit Sides(const std::string& config = "") : both{Side(false, config), Side(true, config)} {}

  using Work = std::function<void(Side&)>;

  std::array<double, 2> exits(const Work& work) {
    std::array<double, 2> counts{};
    for (size_t i = 0; i < both.size(); ++i) {
      const double before = both.at(i).exits();
      work(both.at(i));
      counts.at(i) = both.at(i).exits() - before;
    }
    return counts;
  }

  std::array<double, 2> times(int rounds, const Work& work) {
    std::array<Samples, 2> samples;
    for (int turn = 0; turn < 2 * rounds; ++turn) {
      rest(Millis(5));
      const TimePoint start = Clock::now();
      work(both.at(turn % 2));
      samples.at(turn % 2).push_back(milliseconds_since(start));
    }
    return {samples[0].median(), samples[1].median()};
  }

  std::array<Side, 2> both;
};

/// Configuration for an emulator that logs each access to a virtio register in its machine's folder, which is slow.
std::string traced(const testing::TempFolder& folder) {
  if (backend_measured()->isolation() != "emulated") return "";
  write_text(folder / "qemu",
             cat("#!/bin/sh\n[ $1 = --version ] || set -- \"$@\" -trace virtio_mmio_read -trace "
                 "virtio_mmio_write_offset -D trace\nexec ",
                 qemu_program(), " \"$@\"\n"),
             0755);
  return cat("jail.enabled = false\nqemu.binary = '", folder / "qemu", "'");
}

void show(const std::string& what, std::array<double, 2> figures, const char* unit) {
  Report::figure(what + ", unbatched", figures[0], unit);
  Report::figure(what + ", batched", figures[1], unit);
}

void file_ops(Side& side) {
  std::vector<Client::RequestId> ids;
  const auto name = [](size_t i) { return cat("/tmp/", i % 500); };
  const auto contents = [](size_t i) { return cat(i % 500, std::string(60, '.')); };
  for (size_t i = 0; i < 500; ++i) ids.push_back(side.submit("write_file", {{"path", name(i)}, {"data", contents(i)}}));
  for (size_t i = 0; i < 500; ++i) ids.push_back(side.submit("read_file", {{"path", name(i)}, {"after", ids[i]}}));
  for (size_t i = 0; i < ids.size(); ++i) {
    const protocol::Value result = side.client().wait(ids[i]);
    require(i < 500 ? result["size"].number() == contents(i).size() : result["data"].text() == contents(i),
            "a file was wrong");
  }
}

void short_lines(Side& side) {
  std::string expected;
  for (int i = 0; i < 100'000; ++i) expected += cat(i, "\n");
  std::string output;
  protocol::Exec command;
  command.argv = {"sh", "-c", "i=0; while [ $i -lt 100000 ]; do echo $i; i=$((i+1)); done"};
  side.client().exec(side.box(), command, [&](std::string_view /*stream*/, std::string_view data) { output += data; });
  require(output == expected, "lines were lost");
}

void lone_op(Side& side) {
  require(side.client().wait(side.submit("stat", {{"path", "/etc"}}))["type"].text() == "dir", "a stat was wrong");
}

constexpr std::array kSmallWork{std::pair("1,000 file ops", &file_ops), std::pair("100,000 lines", &short_lines)};

class Transfer {
 public:
  static constexpr size_t kSize = 256;

  Transfer() {
    for (size_t i = 0; i < kSize; ++i) data_ += random_bytes(kMiB);
  }

  struct Way {
    std::string name;
    Sides::Work work;
    double gain;
  };
  std::array<Way, 2> ways() const {
    return {{{"up", [this](Side& side) { side.client().write_file(side.box(), "data", data_); }, 3},
             {"down", [this](Side& side) { download(side); }, 1.5}}};
  }

  void check_hashes(Sides& sides) const {
    const testing::TempFolder folder;
    write_text(folder / "data", data_);
    const std::string hash = io::run_tool({.argv = {"/usr/bin/md5sum", "data"}, .folder = folder.path()});
    for (Side& side : sides.both)
      time_to_output(side.client(), side.box(), {{"md5sum", "data"}, std::string(trim(hash))});
  }

 private:
  void download(Side& side) const {
    std::string_view expected = data_;
    side.client().wait(
        side.submit("read_file", {{"path", "data"}, {"stream", true}}, [&](auto /*event*/, std::string_view bytes) {
          require(expected.starts_with(bytes), "a download was wrong");
          expected.remove_prefix(bytes.size());
        }));
    require(expected.empty(), "a download was short");
  }

  std::string data_;
};

}  // namespace

void small_frames(Report& report) {
  if (has_exits()) {
    const testing::TempFolder folder;
    Sides counted(traced(folder));
    for (const auto& [name, task] : kSmallWork) {
      const auto exits = counted.exits(task);
      show(name, exits, "exits");
      report.at_least("  fewer by", exits[0] / exits[1], "times", 20);
    }
  }
  Sides timed;
  for (const auto& [name, task] : kSmallWork) show(name, timed.times(3, task), "ms");
  const auto lone = timed.times(501, lone_op);
  show("a lone op", lone, "ms");
  report.at_most("  over unbatched", lone[1] / lone[0], "times", 1.1);
}

void bulk(Report& report) {
  constexpr double kSize = Transfer::kSize;
  const Transfer transfer;
  if (has_exits()) {
    const testing::TempFolder folder;
    Sides counted(traced(folder));
    for (const Transfer::Way& way : transfer.ways()) {
      const auto exits = counted.exits(way.work);
      Report::figure(way.name + ": exits for each MiB, unbatched", exits[0] / kSize, "");
      report.at_most(way.name + ": exits for each MiB, batched", exits[1] / kSize, "", 6);
    }
  }
  Sides timed;
  for (const Transfer::Way& way : transfer.ways()) {
    const auto times = timed.times(3, way.work);
    show(way.name, {kSize * 1000 / times[0], kSize * 1000 / times[1]}, "MiB/s");
    report.at_least("  faster by", times[0] / times[1], "times", way.gain);
  }
  transfer.check_hashes(timed);
}

// No times, so that it means something on an emulated KVM host.
void counts(Report& /*no target*/) {
  require(backend_measured()->isolation() == "kvm", "these are KVM's statistics");
  Sides sides;
  for (int i = 0; i < 2; ++i) time_to_output(sides.both[1].client(), sides.both[1].box(), kEcho);
  Report::figure("private memory after two commands", private_mib(sides.both[1].pid()), "MiB");
  const auto count = [&](const std::string& what, const Sides::Work& work, double per) {
    const auto registers = [&](size_t i) { return kvm_statistic(sides.both.at(i).pid(), "mmio_exits"); };
    const std::array before{registers(0), registers(1)};
    const auto exits = sides.exits(work);
    show(what + ": exits", {exits[0] / per, exits[1] / per}, "");
    show(what + ": mmio_exits", {(registers(0) - before[0]) / per, (registers(1) - before[1]) / per}, "");
  };
  for (const auto& [name, task] : kSmallWork) count(name, task, 1);
  const Transfer transfer;
  for (const Transfer::Way& way : transfer.ways()) count("each MiB " + way.name, way.work, Transfer::kSize);
}

}  // namespace sandpool::bench
