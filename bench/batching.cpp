// What batching gains: in exits, which QEMU counts, and in time, which is measured with that counting off.
#include <algorithm>
#include <array>
#include <fstream>

#include "bench/bench.h"
#include "core/config.h"
#include "core/ids.h"

namespace sandpool::bench {
namespace {

using protocol::Map;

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

  /// The guest's accesses so far to the registers of any virtio device, disks included.
  double exits() const {
    rest(Millis(200));
    std::ifstream trace(cat("/proc/", daemon_.machines().at(0), "/cwd/trace"));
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

/// Configuration for a QEMU that logs each access to a virtio register in its machine's folder.
std::string traced(const testing::TempFolder& folder) {
  write_text(folder / "qemu",
             cat("#!/bin/sh\n[ $1 = --version ] || set -- \"$@\" -trace virtio_mmio_read -trace "
                 "virtio_mmio_write_offset -D trace\nexec ",
                 find_program(QemuConfig().binary).value_or(QemuConfig().binary), " \"$@\"\n"),
             0755);
  return cat("qemu.binary = '", folder / "qemu", "'");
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

}  // namespace

void small_frames(Report& report) {
  const testing::TempFolder folder;
  const std::array work{std::pair("1,000 file ops", &file_ops), std::pair("100,000 lines", &short_lines)};
  {
    Sides counted(traced(folder));
    for (const auto& [name, task] : work) {
      const auto exits = counted.exits(task);
      show(name, exits, "exits");
      report.at_least("  fewer by", exits[0] / exits[1], "times", 20);
    }
  }
  Sides timed;
  for (const auto& [name, task] : work) show(name, timed.times(3, task), "ms");
  const auto lone = timed.times(501, lone_op);
  show("a lone op", lone, "ms");
  report.at_most("  over unbatched", lone[1] / lone[0], "times", 1.1);
}

void bulk(Report& report) {
  constexpr size_t kSize = 256;
  std::string data;
  for (size_t i = 0; i < kSize; ++i) data += random_bytes(kMiB);
  const testing::TempFolder folder;
  write_text(folder / "data", data);
  const std::string hash = io::run_tool({.argv = {"/usr/bin/md5sum", "data"}, .folder = folder.path()});
  const auto up = [&](Side& side) { side.client().write_file(side.box(), "data", data); };
  const auto down = [&](Side& side) {
    std::string_view expected = data;
    side.client().wait(
        side.submit("read_file", {{"path", "data"}, {"stream", true}}, [&](auto /*event*/, std::string_view bytes) {
          require(expected.starts_with(bytes), "a download was wrong");
          expected.remove_prefix(bytes.size());
        }));
    require(expected.empty(), "a download was short");
  };
  const std::array<std::tuple<std::string, Sides::Work, double>, 2> ways{{{"up", up, 3}, {"down", down, 1.5}}};
  {
    Sides counted(traced(folder));
    for (const auto& [way, task, gain] : ways) {
      const auto exits = counted.exits(task);
      Report::figure(way + ": exits for each MiB, unbatched", exits[0] / kSize, "");
      report.at_most(way + ": exits for each MiB, batched", exits[1] / kSize, "", 6);
    }
  }
  Sides timed;
  for (const auto& [way, task, gain] : ways) {
    const auto times = timed.times(3, task);
    show(way, {kSize * 1000 / times[0], kSize * 1000 / times[1]}, "MiB/s");
    report.at_least("  faster by", times[0] / times[1], "times", gain);
  }
  for (Side& side : timed.both)
    time_to_output(side.client(), side.box(), {{"md5sum", "data"}, std::string(trim(hash))});
}

}  // namespace sandpool::bench
