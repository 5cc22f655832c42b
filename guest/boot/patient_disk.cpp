#include "guest/boot/patient_disk.h"

#include <fcntl.h>
#include <linux/dm-ioctl.h>
#include <sys/ioctl.h>

#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::guest {
namespace {

constexpr Millis kTryAgainAfter{500};

/// A request to the kernel's device mapper.
struct MapperRequest {
  dm_ioctl head{.version = {DM_VERSION_MAJOR, 0, 0},
                .data_size = sizeof(MapperRequest),
                .data_start = sizeof(dm_ioctl),
                .name = "scratch"};
  std::array<char, 256> body{};

  /// Each body is a fixed part, and then text.
  MapperRequest& with(const void* fixed, size_t size, std::string_view text) {
    std::memcpy(body.data(), fixed, size);
    text.copy(&body.at(size), body.size() - size - 1);
    return *this;
  }
};

// It has a thread of its own, as the agent's loop may itself be waiting for the disk.
[[noreturn]] void keep_trying(const Fd& mapper, const std::string& message) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  const uint64_t sector = 0;
  for (uint32_t events = 0;;) {
    MapperRequest wait;
    wait.head.event_nr = events;
    if (ioctl(mapper.get(), DM_DEV_WAIT, &wait) == 0) events = wait.head.event_nr;
    std::this_thread::sleep_for(kTryAgainAfter);
    ioctl(mapper.get(), DM_TARGET_MSG, &MapperRequest().with(&sector, sizeof sector, message));
  }
}

}  // namespace

// The stand-in is a multipath device with one path. An error takes that path out of use, and requests then queue.
std::string make_patient(const std::string& disk) {
  const std::string facts = cat("/sys/block/", base_name(disk), "/");
  const std::string number(trim(read_text(facts + "dev")));
  const dm_target_spec target{.length = std::stoull(read_text(facts + "size")), .target_type = "multipath"};
  MapperRequest create;
  MapperRequest load;
  MapperRequest start;
  load.head.target_count = 1;
  load.with(&target, sizeof target, cat("3 queue_if_no_path queue_mode bio 0 1 1 round-robin 0 1 0 ", number));

  Fd mapper = open_file("/dev/mapper/control", O_RDWR);
  check(ioctl(mapper.get(), DM_DEV_CREATE, &create), "cannot map", disk);
  check(ioctl(mapper.get(), DM_TABLE_LOAD, &load), "cannot map", disk);
  check(ioctl(mapper.get(), DM_DEV_SUSPEND, &start), "cannot map", disk);  // with no flag, it resumes
  std::thread(keep_trying, std::move(mapper), "reinstate_path " + number).detach();
  return "/dev/dm-0";
}

}  // namespace sandpool::guest
