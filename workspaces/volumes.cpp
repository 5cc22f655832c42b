#include "workspaces/volumes.h"

#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "core/logs/log.h"
#include "core/text.h"

namespace sandpool::workspaces {
namespace {

constexpr size_t kVolumeWorkers = 4;

std::string new_stamp() { return hex(random_bytes(12)); }

}  // namespace

Volumes::Volumes(io::Loop& loop, const Config& config, store::AsyncStore& store, const templates::Registry& templates,
                 std::string folder, std::string work_folder)
    : loop_(loop),
      config_(config),
      store_(store),
      templates_(templates),
      folder_(std::move(folder)),
      work_folder_(std::move(work_folder)),
      makers_(loop, kMadeAtOnce),
      workers_(loop, kVolumeWorkers) {
  store_.set_other_storage(std::bind_front(&Volumes::size_of_all, this));
  std::error_code none_yet;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, none_yet)) {
    if (!entry.path().filename().string().starts_with("vo-")) continue;
    const VolumeFolder one(entry.path());
    try {
      const std::optional<VolumeRecord> record = one.read_record();
      if (!record) one.remove();
      if (!record) continue;
      all_[{{static_cast<uint32_t>(record->uid), record->tenant}, record->name}].reset(
          new Volume{one, *record, {loop, 1}, io::Condition<>(loop)});
    } catch (const Failure& failure) {
      log::error("a volume cannot be used, and is left as it is", {{"error", failure.what()}});
    }
  }
}

std::shared_ptr<Volumes::Volume> Volumes::find(const Owner& owner, const std::string& name) const {
  if (const auto found = all_.find({owner, name}); found != all_.end() && found->second->exists) return found->second;
  throw Failure(Code::not_found,
                cat("you have no volume ", quote(name), "; `sandpool volume ls` lists those that you have"));
}

uint64_t Volumes::size_of_all(const Owner& owner) const {
  uint64_t bytes = 0;
  for (auto one = all_.lower_bound({owner, ""}); one != all_.end() && one->first.first == owner; ++one)
    bytes += one->second->record.size;
  return bytes;
}

io::Task<protocol::VolumeInfo> Volumes::create(Owner owner, std::string name, std::optional<uint64_t> size, Fd input) {
  const VolumeLimits limits = config_.volumes;
  if (!is_template_name(name)) {
    throw Failure(
        Code::bad_request,
        cat("the name ", quote(name),
            " will not do; use up to 64 lower-case letters, digits, '_', '-' or '.', starting with a letter or digit"));
  }
  if (size && (*size < kLeastDisk || *size > limits.size)) {
    throw Failure(Code::bad_request, cat("a volume's size is from ", format_size(kLeastDisk), " to ",
                                         format_size(limits.size), ", which the operator sets as volumes.size"));
  }
  const Key key{owner, name};
  if (all_.contains(key))
    throw Failure(Code::conflict, cat("you have a volume ", name, " already; choose another name"));
  if (std::ranges::count_if(all_, [&](const auto& one) { return one.first.first == owner; }) >= limits.max)
    throw Failure(Code::quota_exceeded,
                  cat("you have ", limits.max, " volumes; delete one, or have the operator raise volumes.max"));
  const io::Permit permit = making_.take(owner);
  const VolumeRecord record{.uid = owner.uid, .tenant = owner.tenant, .name = name, .stamp = new_stamp()};
  const std::shared_ptr<Volume> volume(
      new Volume{VolumeFolder(cat(folder_, "/vo-", new_stamp())), record, {loop_, 1}, io::Condition<>(loop_)});
  volume->exists = false;
  all_[key] = volume;
  Status made = co_await fill(owner, volume, size, input).result();
  co_await io::RunToEnd();
  if (!made.ok()) {
    all_.erase(key);
    co_await makers_.run([&] { volume->folder.remove(); });
    throw Failure(made.error().code, cat("volume ", name, " was not made: ", made.error().message));
  }
  volume->exists = true;
  protocol::VolumeInfo info = describe(*volume);
  info.used_bytes = co_await makers_.run([&] { return volume->folder.used_bytes(); });
  co_return info;
}

// A writer can fill its volume with nobody asking, so all of the size counts from the start.
io::Task<> Volumes::fill(Owner owner, std::shared_ptr<Volume> volume, std::optional<uint64_t> size, const Fd& input) {
  const uint64_t most = std::min(store_.storage_left(owner), config_.volumes.size);
  const uint64_t received = co_await makers_.run([&](const std::stop_token& stop) {
    const std::stop_callback end_input(stop, [&] { shutdown(input.get(), SHUT_RDWR); });
    return volume->folder.receive(input, std::min(size.value_or(most), most));
  });
  const uint64_t roomy = std::max(std::min(kUsualSize, most / 2), 2 * received + 4 * kLeastDisk);
  VolumeRecord& record = volume->record;
  record.size = size.value_or(std::max(std::min(roomy, most), kLeastDisk)) / kMiB * kMiB;
  record.created_ms = wall_clock().count();
  co_await store_.require_room_for_other(owner, record.size);
  const bool keeps_archive =
      std::ranges::any_of(templates_.backends(), [](const vmm::Choice& one) { return !one.backend->has_own_kernel(); });
  co_await makers_.run([&](const std::stop_token& stop) {
    volume->folder.make_image(jail::Jail::of(config_), record.size, cat(work_folder_, "/", new_sandbox_id()), stop);
    keeps_archive ? flush_to_disk(volume->folder.archive()) : void(unlink(volume->folder.archive().c_str()));
    volume->folder.write_record(record);
  });
}

protocol::VolumeInfo Volumes::describe(const Volume& volume) {
  const VolumeRecord& record = volume.record;
  return {{record.name},
          record.size,
          0,
          record.created_ms,
          static_cast<uint64_t>(volume.readers.use_count()),
          volume.writer.expired() ? std::nullopt : std::optional(volume.writers_name)};
}

io::Task<protocol::VolumeList> Volumes::list(Owner owner) {
  protocol::VolumeList found;
  std::vector<VolumeFolder> folders;
  for (auto one = all_.lower_bound({owner, ""}); one != all_.end() && one->first.first == owner; ++one) {
    if (!one->second->exists) continue;
    found.volumes.push_back(describe(*one->second));
    folders.push_back(one->second->folder);
  }
  co_await workers_.run([&] {
    for (size_t i = 0; i < folders.size(); ++i) found.volumes[i].used_bytes = folders[i].used_bytes();
  });
  co_return found;
}

io::Task<> Volumes::remove(Owner owner, std::string name) {
  const std::shared_ptr<Volume> volume = find(owner, name);
  require_free(*volume, false, {});
  volume->exists = false;
  co_await io::RunToEnd();
  Status removed = co_await workers_.run([&] { volume->folder.remove(); }).result();
  all_.erase({owner, name});
  removed.value();
}

void Volumes::require_free(const Volume& volume, bool to_read, const std::vector<VolumeUse>& own) {
  const std::string& name = volume.record.name;
  if (const VolumeUse writer = volume.writer.lock(); writer && std::ranges::count(own, writer) == 0) {
    throw Failure(Code::conflict,
                  cat(volume.writers_name.empty() ? "a sandbox that is starting" : "sandbox ", volume.writers_name,
                      " may write to volume ", name, ", so nothing else can use it; release that sandbox first"));
  }
  if (const auto readers = volume.readers.use_count(); !to_read && readers > 0) {
    throw Failure(Code::conflict,
                  cat("volume ", name, " is being read by ", readers, readers > 1 ? " sandboxes" : " sandbox",
                      ", so it cannot change; release them, or take it read-only too"));
  }
}

VolumeUse Volumes::use_of(Volume& volume, bool read_only) {
  std::weak_ptr<void>& shared = read_only ? volume.readers : volume.writer;
  VolumeUse use = shared.lock();
  if (!use) shared = use = std::make_shared<bool>();
  return use;
}

io::Task<Volumes::Taken> Volumes::take(Owner owner, MountedVolume wanted, std::vector<VolumeUse> own, bool goes_on) {
  const std::shared_ptr<Volume> volume = find(owner, wanted.volume);
  require_free(*volume, wanted.read_only, own);
  const bool is_own = !volume->writer.expired();
  if (!is_own) volume->writers_name.clear();
  const VolumeUse use = use_of(*volume, wanted.read_only);
  // A sandbox that is being restored ends its own machine. Cloud Hypervisor's readers hold a lock on the image.
  while (((!is_own || goes_on) && !volume->written_by_machines.expired()) ||
         (!wanted.read_only && !volume->read_by_machines.expired()))
    co_await volume->let_go.wait();

  if (volume->record.was_written == wanted.read_only) co_await change(volume, !wanted.read_only, volume->record.stamp);
  wanted.stamp = wanted.read_only || goes_on ? volume->record.stamp : "";
  co_return Taken{wanted, wanted.read_only ? wanted.stamp : new_stamp(), volume->folder, volume->record.size, use,
                  volume};
}

io::Task<> Volumes::begin_writing(const Taken& taken) { return change(taken.volume, true, taken.next_stamp); }

// The record always says the worse of the two states that the image may be in.
io::Task<> Volumes::change(std::shared_ptr<Volume> volume, bool for_writer, std::string stamp) {
  const io::Permit turn = co_await volume->turns.acquire();
  co_await io::RunToEnd();
  VolumeRecord record = volume->record;
  if (!std::exchange(record.was_written, for_writer) && !for_writer) co_return;  // another reader has seen to it
  record.stamp = std::move(stamp);
  const auto write = [&] {
    if (!for_writer)
      volume->folder.ready_for_readers(jail::Jail::of(config_), record.size, cat(work_folder_, "/", new_sandbox_id()));
    volume->folder.write_record(record);
    if (for_writer) volume->folder.ready_for_writer();
  };
  Status changed = co_await workers_.run(write).result();
  if (!changed.ok())
    throw Failure(changed.error().code, cat("volume ", record.name, " cannot be used: ", changed.error().message));
  volume->record = record;
}

VolumeUse Volumes::take_again(const Owner& owner, const MountedVolume& mount, const std::string& sandbox,
                              const std::shared_ptr<machine::Machine>& machine) {
  const auto found = all_.find({owner, mount.volume});
  if (found == all_.end()) return nullptr;
  if (!mount.read_only) found->second->writers_name = sandbox;
  if (machine) attach(found->second, mount.read_only, *machine);
  if (machine && !mount.read_only) machine->set_writes_volume(true);
  return use_of(*found->second, mount.read_only);
}

void Volumes::note_machine(const Taken& taken, machine::Machine& machine) {
  if (!taken.mount.read_only) taken.volume->writers_name = machine.name();
  attach(taken.volume, taken.mount.read_only, machine);
}

void Volumes::attach(const std::shared_ptr<Volume>& volume, bool read_only, machine::Machine& machine) {
  std::weak_ptr<void>& shared = read_only ? volume->read_by_machines : volume->written_by_machines;
  std::shared_ptr<void> token = shared.lock();
  const auto tell = [weak = std::weak_ptr(volume)](void* /*the same*/) {
    if (const auto live = weak.lock()) live->let_go.notify_all(kOk);
  };
  if (!token) shared = token = std::shared_ptr<void>(volume.get(), tell);
  machine.keep(std::move(token));
}

}  // namespace sandpool::workspaces
