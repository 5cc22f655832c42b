#include "guest/boot/mapped_disk.h"

#include <fcntl.h>
#include <linux/dm-ioctl.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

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
  explicit MapperRequest(std::string_view name) { name.copy(head.name, sizeof head.name - 1); }

  dm_ioctl head{
      .version = {DM_VERSION_MAJOR, 0, 0}, .data_size = sizeof(MapperRequest), .data_start = sizeof(dm_ioctl)};
  std::array<char, 256> body{};

  /// Each body is a fixed part, and then text.
  MapperRequest& with(const void* fixed, size_t size, std::string_view text) {
    std::memcpy(body.data(), fixed, size);
    text.copy(&body.at(size), body.size() - size - 1);
    return *this;
  }
};

// It has a thread of its own, as the agent's loop may itself be waiting for the disk.
void keep_trying(const Fd& mapper, const std::string& name, const std::string& message) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  const uint64_t sector = 0;
  for (uint32_t events = 0;;) {
    MapperRequest wait(name);
    wait.head.event_nr = events;
    if (ioctl(mapper.get(), DM_DEV_WAIT, &wait) == 0) events = wait.head.event_nr;
    std::this_thread::sleep_for(kTryAgainAfter);
    if (ioctl(mapper.get(), DM_TARGET_MSG, &MapperRequest(name).with(&sector, sizeof sector, message)) < 0 &&
        (errno == ENXIO || errno == EINVAL))
      return;  // it has been cut
  }
}

Fd open_mapper() { return open_file("/dev/mapper/control", O_RDWR); }

/// In place of any that it has, without waiting for what is on its way there.
void set_table(const Fd& mapper, const std::string& name, uint64_t sectors, std::string_view type,
               const std::string& table) {
  dm_target_spec target{.length = sectors};
  type.copy(target.target_type, sizeof target.target_type - 1);
  MapperRequest load(name);
  MapperRequest start(name);
  load.head.target_count = 1;
  start.head.flags = DM_NOFLUSH_FLAG | DM_SKIP_LOCKFS_FLAG;
  check(ioctl(mapper.get(), DM_TABLE_LOAD, &load.with(&target, sizeof target, table)), "cannot map the disk", name);
  check(ioctl(mapper.get(), DM_DEV_SUSPEND, &start), "cannot map the disk", name);  // without its flag, it resumes
}

}  // namespace

// A patient one is a multipath device with one path. An error takes that path out of use, and requests then queue.
MappedDisk::MappedDisk(std::string name, const std::string& disk, bool patient, uint64_t bytes)
    : name_(std::move(name)) {
  const std::string facts = cat("/sys/block/", base_name(disk), "/");
  const std::string number(trim(read_text(facts + "dev")));
  sectors_ = bytes > 0 ? bytes / 512 : std::stoull(read_text(facts + "size"));
  Fd mapper = open_mapper();
  MapperRequest create(name_);
  check(ioctl(mapper.get(), DM_DEV_CREATE, &create), "cannot map", disk);
  path_ = cat("/dev/dm-", minor(create.head.dev));
  if (!patient) {
    set_table(mapper, name_, sectors_, "linear", number + " 0");
    return;
  }
  set_table(mapper, name_, sectors_, "multipath",
            cat("3 queue_if_no_path queue_mode bio 0 1 1 round-robin 0 1 0 ", number));
  std::thread(keep_trying, std::move(mapper), name_, "reinstate_path " + number).detach();
}

void MappedDisk::cut() const {
  const Fd mapper = open_mapper();
  set_table(mapper, name_, sectors_, "error", "");
  MapperRequest remove(name_);
  remove.head.flags = DM_DEFERRED_REMOVE;
  ioctl(mapper.get(), DM_DEV_REMOVE, &remove);
}

}  // namespace sandpool::guest
