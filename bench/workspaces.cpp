// A large workspace against copying its files in.
#include "bench/bench.h"

namespace sandpool::bench {
namespace {

constexpr size_t kFiles = 20'000;
constexpr size_t kFileSize = 10'000;

void make_project(const std::string& root) {
  for (size_t number = 0; number < kFiles; ++number) {
    const std::string folder = cat(root, "/", number / 1000, "/", number / 50);
    if (number % 50 == 0) make_folders(folder, 0755);
    write_text(cat(folder, "/", number), number == kFiles - 1 ? "last\n" : random_bytes(kFileSize));
  }
}

}  // namespace

// Each is timed as a shell script would see it, from before the sandbox is acquired to the output of its last file.
void workspaces(Report& report) {
  const testing::TempFolder project;
  make_project(project.path());
  const Daemon daemon("", {"--warm", "1"});
  const auto time = [&](const std::string& acquire) {
    settle(daemon);
    const TimePoint start = Clock::now();
    double taken = 0;
    const std::string script =
        cat(acquire, "; sandpool exec -n $box -- cat /workspace/19/399/19999; sandpool release $box");
    io::run_tool(
        {{"/bin/sh", "-ec", script},
         {cat("PATH=", parent_path(program_path("sandpool")), ":/usr/bin"), "SANDPOOL_SOCKET=" + daemon.socket()},
         project.path()},
        {.timeout = std::chrono::minutes(20), .on_line = [&](std::string_view line) {
           if (line == "last") taken = milliseconds_since(start);
         }});
    require(taken > 0, "the last file did not arrive");
    return taken;
  };
  const std::string with_workspace = "box=$(sandpool acquire --workspace .)";
  const double first = time(with_workspace);
  Report::figure("a workspace of 20,000 files and 200 MB, first time", first, "ms");
  Samples later;
  Samples edited;
  for (int round = 0; round < 5; ++round) {
    later.push_back(time(with_workspace));
    write_text(project / "0/0/0", random_bytes(kFileSize));
    edited.push_back(time(with_workspace));
  }
  const double copied = time("box=$(sandpool acquire); sandpool cp . $box:/workspace");
  const double untarred =
      time("box=$(sandpool acquire); tar -c . | sandpool exec $box -- sh -c 'mkdir /workspace; tar -xC /workspace'");
  Report::figure("  in each later sandbox", later.median(), "ms");
  Report::figure("  after a change to one file", edited.median(), "ms");
  report.at_least("  which is sooner than the first by", first / edited.median(), "times", 10);
  Report::figure("the same files by sandpool cp", copied, "ms");
  Report::figure("the same files by tar", untarred, "ms");
  report.at_least("  the workspace is sooner than cp by", copied / later.median(), "times", 10);
  Report::figure("  and than tar by", untarred / later.median(), "times");
}

}  // namespace sandpool::bench
