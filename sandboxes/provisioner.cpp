#include "sandboxes/provisioner.h"

#include "core/paths.h"
#include "core/text.h"
#include "protocol/ops/workspaces.h"
#include "sandboxes/sizing.h"

namespace sandpool::sandboxes {
namespace {

constexpr Millis kCountEvery{500};

using workspaces::VolumeMounts;

Size size_of_machines(const TemplateConfig& settings, const store::Hardware& hardware) {
  return settings.shrunk.value_or(hardware.size());
}

template <class Change>
void change_settings(pool::Lease& lease, const Change& change) {
  const auto settings = std::make_shared<TemplateConfig>(*lease.settings);
  change(*settings);
  lease.settings = settings;
}

void require_disks_for_writing(const std::vector<MountedVolume>& volumes, bool has_disks) {
  if (has_disks || workspaces::disks_for(volumes).writable == 0) return;
  throw Failure(Code::unsupported,
                "gVisor has no disks, so it cannot write to a volume; take it read-only, or use a "
                "template on QEMU, Firecracker or Cloud Hypervisor");
}

}  // namespace

Provisioner::Provisioner(io::Loop& loop, const Config& config, const templates::Registry& templates,
                         templates::ImageTemplates& images, templates::OtherSizes& other_sizes, pool::Pool& pool,
                         machine::Loader& loader, workspaces::Workspaces& workspaces, workspaces::Volumes& volumes,
                         machine::DiskWatch& disk)
    : loop_(loop),
      config_(config),
      templates_(templates),
      images_(images),
      other_sizes_(other_sizes),
      pool_(pool),
      loader_(loader),
      workspaces_(workspaces),
      volumes_(volumes),
      disk_(disk),
      memory_quota_(config),
      starts_(loop, pool.parallel_starts()),
      ticker_(loop) {
  count_shared_memory();
}

std::optional<pool::Lease> Provisioner::take_warm(const templates::Template& wanted, const Owner& owner) {
  if (!wanted.loaded) return {};
  io::Permit quota =
      memory_quota_.take(owner, size_of_machines(*wanted.settings, wanted.loaded->origin->hardware()).memory);
  std::optional<pool::Lease> lease = pool_.take_warm(wanted);
  if (lease) lease->quota = std::move(quota);
  return lease;
}

void Provisioner::count_memory(const Owner& owner, pool::Lease& lease) {
  lease.quota = memory_quota_.add(owner, size_of_machines(*lease.settings, lease.machine->origin()->hardware()).memory);
}

io::Task<std::vector<pool::Lease>> Provisioner::provision(Order order) {
  if (const auto* image = std::get_if<FromImage>(&order.source)) {
    const FromTemplate made = co_await images_.obtain(order.owner, image->name, order.wait);
    order.source = made;
  }
  const auto* saved = std::get_if<FromSaved>(&order.source);
  const io::Task<std::vector<pool::Lease>> starting =
      saved != nullptr ? start_saved(order, *saved) : start_template(order, std::get<FromTemplate>(order.source));
  co_return co_await starting;
}

io::Task<std::vector<pool::Lease>> Provisioner::start_template(const Order& order, FromTemplate wanted) {
  const std::vector<MountedVolume> volumes = order.volumes.value_or(std::vector<MountedVolume>());
  const bool needs_hardware = order.size.is_given() || !volumes.empty() || config_.quota_of(order.owner).memory;
  if (needs_hardware && !wanted->loaded)
    co_await templates_.until_loaded(wanted, order.wait.value_or(pool::Pool::kBuildWait));
  std::vector<pool::Lease> leases;
  if (!wanted->loaded) {
    leases.push_back(co_await pool_.acquire(*wanted, order.owner, order.wait));
    count_memory(order.owner, leases.front());
    if (order.workspace) co_await attach_workspace(order, leases.front());
    co_return leases;
  }

  const machine::LoadedSnapshot loaded = *wanted->loaded;
  wanted->last_used = Clock::now();
  const store::Hardware& hardware = loaded.origin->hardware();
  const Size usual = size_of_machines(*wanted->settings, hardware);
  Start start{size_from(order.size, usual), wanted, wanted->settings, {.memory = machine::Memory::copied}};
  require_within_bounds(start.size, hardware.size(), config_.builds);
  const bool has_disks = loaded.origin->backend->has_own_kernel();
  require_disks_for_writing(volumes, has_disks);
  const io::Permit quota = memory_quota_.take(order.owner, start.size.memory);
  co_await take_volumes(order, volumes, start);

  const VolumeDisks needed = has_disks ? workspaces::disks_for(volumes) : VolumeDisks{0, 0};
  const bool fits = can_shrink(hardware.size(), start.size, has_disks) && needed.fits_in(hardware.volume_disks);
  // Only a VMM that is launched with a volume can write to it.
  const bool is_from_pool =
      fits && needed.writable == 0 && (needed.read_only == 0 || loaded.origin->backend->swaps_disks());
  if (is_from_pool) {
    pool::Lease& lease = leases.emplace_back(co_await pool_.acquire(*wanted, order.owner, order.wait));
    const VolumeMounts mounts(start.volumes, {}, *lease.machine->origin());
    co_await fit_out(order, start, mounts, lease);
  } else {
    const templates::OtherSizes::Wanted other{start.size, needed.fits_in({}) ? VolumeDisks() : kMostVolumeDisks};
    start.from = loaded;
    if (!fits) start.from = co_await other_sizes_.obtain(order.owner, wanted, loaded.origin, other, order.wait);
    leases = co_await start_in_slots(order, start);
  }
  leases.front().quota = quota;
  co_return leases;
}

io::Task<std::vector<pool::Lease>> Provisioner::start_saved(const Order& order, const FromSaved& saved) {
  const store::Record& record = saved.entry.record;
  const store::Hardware& hardware = saved.entry.manifest->hardware;
  Start start{size_from(order.size, size_of_machines(*saved.settings, hardware)),
              templates_.home_of(order.owner, record.template_name), saved.settings, saved};
  const bool has_disks = saved.entry.manifest->file(store::kKernelRole) != nullptr;
  if (!can_shrink(hardware.size(), start.size, has_disks)) {
    throw Failure(Code::bad_request,
                  cat(record.title(), " was saved on hardware that cannot change, with ", hardware.vcpus, " vCPUs, ",
                      format_size(hardware.memory), " of memory and ", format_size(hardware.disk),
                      " of disk; ask for no more than that, or start from a template"));
  }
  const std::vector<MountedVolume> volumes = order.volumes.value_or(saved.settings->volumes);
  require_disks_for_writing(volumes, has_disks);
  std::vector<io::Permit> quota;
  for (uint32_t i = 0; i < saved.slot_request.count; ++i)
    quota.push_back(memory_quota_.take(order.owner, start.size.memory, saved.replaced_memory));
  co_await take_volumes(order, volumes, start);
  std::vector<pool::Lease> leases = co_await start_in_slots(order, start);
  for (size_t i = 0; i < leases.size(); ++i) leases[i].quota = quota.at(i);
  co_return leases;
}

io::Task<> Provisioner::take_volumes(const Order& order, std::vector<MountedVolume> wanted, Start& start) {
  const bool goes_on = start.saved.memory == machine::Memory::own && !start.saved.from_disk;
  for (const MountedVolume& one : wanted)
    start.volumes.push_back(co_await volumes_.take(order.owner, one, start.saved.own_volumes, goes_on));
}

// The slots come first, so that callers who wait hold no unpacked memory. They come all at once, as two callers who
// each held a part could wait for each other.
io::Task<std::vector<pool::Lease>> Provisioner::start_in_slots(const Order& order, Start& start) {
  pool::SlotRequest slot_request = start.saved.slot_request;
  slot_request.charge = start.size.memory + kMemoryAllowance;
  std::vector<pool::Lease> slots = co_await pool_.request_slots(*start.home, order.owner, order.wait, slot_request);
  const FromSaved& saved = start.saved;
  if (!start.from)
    start.from = co_await loader_.load(saved.entry, saved.from_disk, saved.entry.record.kind == store::kCheckpoint);

  io::Gate batch(loop_);  // after a failure, this cancels those that are left
  std::vector<io::Task<pool::Lease>> starts;
  const auto shared = std::make_shared<const std::pair<Order, Start>>(order, start);
  for (pool::Lease& lease : slots) starts.push_back(start_one(batch, std::move(lease), shared));
  std::vector<pool::Lease> leases;
  for (const io::Task<pool::Lease>& one : starts) leases.push_back(co_await one);
  co_return leases;
}

io::Task<pool::Lease> Provisioner::start_one(io::Gate& batch, pool::Lease lease,
                                             std::shared_ptr<const std::pair<Order, Start>> shared) {
  const auto inside = co_await batch.enter();
  const Order& order = shared->first;
  const Start& start = shared->second;
  const FromSaved& saved = start.saved;
  io::Permit start_permit = co_await starts_.acquire();
  io::Timer timer(loop_);
  timer.after(kLongestStartPermit, [&start_permit] { start_permit.reset(); });
  lease.settings = start.settings;
  const VolumeMounts mounts(start.volumes, saved.from_disk ? std::vector<MountedVolume>() : start.settings->volumes,
                            *start.from->origin);
  pool::Pool::OwnStart how{saved.name.empty() ? new_sandbox_id() : saved.name, *start.from,
                           saved.from_disk ? machine::Memory::own : saved.memory, mounts.files_at_launch()};
  if (mounts.replaces_mounts()) how.before_processes = [&] { return mount_volumes(order, start, mounts, lease); };
  if (saved.make_way && mounts.writes_from_launch()) co_await saved.make_way();
  co_await mounts.begin_writing(volumes_, true);
  const io::Task<> starting = pool_.start_in(lease, how);
  if (lease.machine) mounts.note_machine(lease.machine);
  const Status started = co_await starting.result();
  start_permit.reset();
  if (!started.ok()) explain_failed_start(saved, started.error());
  co_await fit_out(order, start, mounts, lease);
  co_return std::move(lease);
}

void Provisioner::explain_failed_start(const FromSaved& saved, const Error& error) {
  if (error.code != Code::sandbox_lost) throw Failure(error);
  const store::Record& record = saved.entry.record;
  const bool is_new = record.kind.empty() || (record.kind == store::kSandbox && saved.name.empty());
  const std::string title = record.kind.empty() ? "the sandbox" : is_new ? "a copy" : record.title();
  disk_.require_room(title + " did not start");
  throw Failure(Code::unavailable, cat(title, " did not start: ", error.message, "; try again",
                                       is_new ? "" : ", or boot its disk with `from_disk` (--from-disk)"));
}

// The workspace comes before the volumes, as one of those may be inside it.
io::Task<> Provisioner::fit_out(const Order& order, const Start& start, const VolumeMounts& mounts,
                                pool::Lease& lease) {
  const Size whole = lease.machine->origin()->hardware().size();
  const Size saved = lease.settings->shrunk.value_or(whole);
  const Size size = order.size.is_given() ? start.size : saved;
  // A boot from a disk has kept only the size of that disk.
  const Size now = start.saved.from_disk ? Size{whole.vcpus, whole.memory, saved.disk} : saved;
  if (size != now) co_await lease.machine->resize(size, now);
  if (size != saved) {
    change_settings(
        lease, [&](TemplateConfig& settings) { settings.shrunk = size != whole ? std::optional(size) : std::nullopt; });
  }
  if (order.workspace) {
    for (const MountedVolume& one : mounts.replaces_mounts() ? mounts.mounts() : std::vector<MountedVolume>()) {
      if (is_within(one.path, protocol::kWorkspaceFolder))
        throw Failure(Code::conflict, cat("a workspace would hide volume ", one.volume, "; give that another path"));
    }
    co_await attach_workspace(order, lease);
  }
  if (!mounts.replaces_mounts()) co_await mount_volumes(order, start, mounts, lease);
  if (mounts.mounts() != lease.settings->volumes)
    change_settings(lease, [&](TemplateConfig& settings) { settings.volumes = mounts.mounts(); });
  lease.volumes = mounts.uses();
}

io::Task<> Provisioner::mount_volumes(const Order& order, const Start& start, const VolumeMounts& mounts,
                                      pool::Lease& lease) {
  if (start.saved.make_way) co_await start.saved.make_way();
  co_await mounts.begin_writing(volumes_, false);
  co_await mounts.mount(loop_, volumes_.workers(), lease.machine, order.user.value_or(lease.settings->user));
}

io::Task<> Provisioner::attach_workspace(const Order& order, pool::Lease& lease) {
  const protocol::guest::Workspace how{order.user.value_or(lease.settings->user), order.read_only};
  co_await workspaces_.attach(order.workspace.value(), lease.machine, how);
  change_settings(lease, [](TemplateConfig& settings) {
    settings.cwd = protocol::kWorkspaceFolder;
    settings.has_workspace = true;
  });
}

void Provisioner::require_room_for_copies(const Owner& owner, const std::string& template_name, uint64_t copies,
                                          uint64_t originals) const {
  const auto home = templates_.home_of(owner, template_name);
  if (copies + originals <= home->max) return;
  throw Failure(Code::bad_request, cat("template ", home->name(), " has a max of ", home->max,
                                       ", which leaves no room for ", copies, " copies; fork fewer, or raise max"));
}

void Provisioner::count_shared_memory() {
  ticker_.after(kCountEvery, [this] { count_shared_memory(); });
  pool_.set_shared_memory(loader_.tidy());
}

}  // namespace sandpool::sandboxes
