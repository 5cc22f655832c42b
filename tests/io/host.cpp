// Starting child processes, and the host files behind machines.
#include "io/host.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/files.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {
namespace {

TEST_CASE("a child gets the descriptors that it is passed and no others") {
  const Fd stray(open("/dev/zero", O_RDONLY));
  const Fd passed = open_file("/dev/full", O_RDONLY);
  CHECK(io::run_tool({.argv = {"/bin/sh", "-c", "ls /proc/$$/fd; readlink /proc/$$/fd/3; pwd"},
                      .folder = "/usr",
                      .fds = {-1, -1, -1, passed.get()}}) == "0\n1\n2\n3\n/dev/full\n/usr\n");
}

TEST_CASE("a tool that fails says why") {
  CHECK_THAT(refusal([] { io::run_tool({{"/nowhere"}}); }), Contains("cannot run /nowhere: No such file"));
  CHECK_THAT(refusal([] {
               io::run_tool({{"/bin/sh", "-c", "echo oh no >&2; exit 3"}});
             }),
             Contains("exited with code 3: oh no"));
  CHECK(error_of([] { io::run_tool({{"/bin/sleep", "100"}}, {Millis(1)}); }).code == Code::timeout);
}

TEST_CASE("KVM counts only with hardware virtualisation") {
  CHECK(io::has_hardware_virtualisation("flags\t\t: fpu svm lm\n"));
  CHECK(io::has_hardware_virtualisation("model\t: 1\nflags\t\t: fpu vmx\n"));
  CHECK_FALSE(io::has_hardware_virtualisation("model name\t: svm\nflags\t\t: fpu svm_lock hypervisor\n"));
}

TEST_CASE("a host is advised on SMT and KSM and favordynmods by its own settings") {
  const TempFolder root;
  const auto set = [&](const std::string& file, const char* text) {
    make_folders(parent_path(root / file), 0755);
    write_text(root / file, text);
  };
  const auto warnings = [&](bool uses_kvm = true) {
    std::string text;
    for (const io::Advice& advice : io::host_advice(uses_kvm, root.path()))
      text += advice.followed ? "" : cat(advice.setting, ": ", advice.detail, "\n");
    return text;
  };
  set("proc/sys/kernel/osrelease", "5.15.0-91-generic\n");
  set("sys/devices/system/cpu/smt/active", "0\n");
  CHECK(warnings().empty());
  set("proc/sys/kernel/osrelease", "6.1.0-37-amd64\n");
  CHECK_THAT(warnings(), Contains("cgroup_favordynmods=true"));
  CHECK(warnings(false).empty());
  set("proc/self/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n");
  CHECK_THAT(warnings(), Contains("mount options"));
  GENERATE(true, false) ? set("proc/self/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n")
                        : set("sys/module/kvm/parameters/nx_huge_pages", "never\n");
  CHECK(warnings().empty());
  set("sys/devices/system/cpu/smt/active", "1\n");
  set("sys/kernel/mm/ksm/run", "1\n");
  CHECK_THAT(warnings(false), StartsWith("smt: ") && Contains("\nksm: "));
}

TEST_CASE("a sealed copy cannot be changed through a writable descriptor") {
  const Fd sealed = io::memory_file("memory");
  write_at(sealed, 0, "template", "memory");
  io::seal(sealed);
  const std::string path = cat("/proc/self/fd/", sealed.get());
  const Fd writable = open_file(path, O_RDWR);
  CHECK(pwrite(writable.get(), "x", 1, 0) == -1);
  CHECK(ftruncate(writable.get(), 0) == -1);
  CHECK(mmap(nullptr, 8, PROT_WRITE, MAP_SHARED, writable.get(), 0) == MAP_FAILED);
  CHECK(read_text(path) == "template");
}

TEST_CASE("a cloned disk has the same bytes and stays sparse") {
  const TempFolder folder;
  const std::string contents = cat("head", std::string(8 * kMiB, '\0'), "tail", std::string(kMiB, '\0'));
  write_text(folder / "disk", contents);
  io::punch_zeros(folder / "disk");
  io::copy_sparse(open_file(folder / "disk", O_RDONLY), open_file(folder / "clone", O_WRONLY | O_CREAT), "a clone");
  CHECK((read_text(folder / "clone") == contents));
  struct stat status {};
  REQUIRE(stat((folder / "clone").c_str(), &status) == 0);
  CHECK(status.st_blocks < 1024);
}

}  // namespace
}  // namespace sandpool::testing
