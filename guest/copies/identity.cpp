// Readying a template for its snapshot, and giving each clone its own randomness, time and name.
#include <fcntl.h>
#include <linux/random.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <ctime>

#include "core/ids.h"
#include "core/paths.h"
#include "core/scope_exit.h"
#include "core/text.h"
#include "guest/boot/mounts.h"
#include "guest/commands/cgroups.h"
#include "guest/copies/generators.h"
#include "guest/copies/hold.h"
#include "guest/ops.h"
#include "guest/users.h"

namespace sandpool::guest {
namespace {

namespace wire = protocol::guest;

constexpr std::string_view kFolder = "/run/sandpool";

void write_identity(const std::string& hostname, const std::string& random) {
  check(sethostname(hostname.data(), hostname.size()), "cannot set the host name");
  write_text(cat(kFolder, "/hostname"), hostname + "\n");
  write_text(cat(kFolder, "/hosts"),
             cat("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 ", hostname, "\n"));
  write_text(cat(kFolder, "/machine-id"), hex(random.substr(0, 16)) + "\n");
  const std::string id = hex(random.substr(16));
  write_text(kBootIdFile, cat(id.substr(0, 8), "-", id.substr(8, 4), "-4", id.substr(13, 3), "-8", id.substr(17, 3),
                              "-", id.substr(20), "\n"));
}

// The files live in memory, so that naming a clone writes nothing to its disk.
void link_identity() {
  make_folders(std::string(kFolder), 0755);
  make_folders("/etc", 0755);
  write_identity("sandpool", std::string(32, '\0'));  // the kernel has no entropy yet, and would block
  for (const char* name : {"hostname", "hosts", "machine-id"}) {
    const std::string path = cat("/etc/", name);
    unlink(path.c_str());
    check(symlink(cat(kFolder, "/", name).c_str(), path.c_str()), "cannot link", path);
  }
  mount_boot_id();
}

void reseed(const std::string& entropy) {
  struct {
    int bits;
    int size;
    std::array<char, 64> bytes;
  } input{};
  input.size = static_cast<int>(entropy.copy(input.bytes.data(), input.bytes.size()));
  input.bits = input.size * 8;
  const Fd device = open_file("/dev/urandom", O_WRONLY);
  check(ioctl(device.get(), RNDADDENTROPY, &input), "cannot add entropy");
  check(ioctl(device.get(), RNDRESEEDCRNG), "cannot reseed the kernel's generator");
}

void set_clock(uint64_t nanoseconds) {
  const timespec now{static_cast<time_t>(nanoseconds / 1'000'000'000), static_cast<long>(nanoseconds % 1'000'000'000)};
  check(clock_settime(CLOCK_REALTIME, &now), "cannot set the clock");
}

}  // namespace

void add_identity_ops(Calls& calls, const Platform& platform) {
  const bool own_kernel = platform.own_kernel;
  const auto hold = [platform] {
    for (const pid_t process : hold_processes(platform)) expire_generators(process);
  };
  link_identity();
  calls.answer<protocol::Empty>("ping", [](protocol::Empty none) { return none; });
  calls.answer<wire::Init>("init", [&calls, own_kernel, hold](const wire::Init& init) {
    static std::string name;  // a sandbox that wakes or is rolled back stays who it was
    calls.on_restored();
    calls.configure(init);
    hold();  // only a machine that had to be saved without an answer is not held already
    if (own_kernel) {
      set_clock(init.time_ns);
      reseed(init.entropy.data);
    } else {
      renew_watches();
    }
    if (std::exchange(name, init.hostname) != init.hostname) {
      write_identity(name, random_bytes(32));
      calls.on_new_identity();
    }
    release_processes();
    return protocol::Empty{};
  });
  calls.answer<wire::SetClock>("set_clock", [&calls, own_kernel](const wire::SetClock& clock) {
    if (own_kernel) set_clock(clock.time_ns);
    const ScopeExit release([] { release_processes(); });
    calls.on_resumed();
    return protocol::Empty{};
  });
  // The last thing before a snapshot. The work is done here, once, rather than in each copy. The machine that goes on
  // reseeds too, which does it no harm.
  calls.answer<protocol::Empty>("hold_processes", [hold](protocol::Empty none) {
    hold();
    return none;
  });
  // It comes before the `init` of a copy that keeps its name.
  calls.answer<protocol::Empty>("rolled_back", [&calls](protocol::Empty none) {
    calls.on_new_identity();
    return none;
  });
  calls.answer<wire::Prepare>("prepare", [](const wire::Prepare& prepare) {
    const User user = find_user(prepare.user);
    if (prepare.cwd && make_folders(*prepare.cwd, 0755)) {
      check(chown(prepare.cwd->c_str(), user.uid, user.gid), "cannot hand over", *prepare.cwd);
    }
    return protocol::Empty{};
  });
  // On KVM the scheduler's clock runs on through a pause, and the task that was running is charged for all of it. Any
  // busy command would then starve that task, which is most often the agent, for as long again.
  calls.answer<protocol::Empty>("rest", [](protocol::Empty none) {
    freeze_commands(true);
    sync();
    return none;
  });
  // Otherwise every clone would write the same dirty pages back for itself.
  calls.answer<protocol::Empty>("sync", [](protocol::Empty none) {
    sync();
    return none;
  });
}

}  // namespace sandpool::guest
