#include "sandboxes/provisioner.h"

#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::sandboxes {
namespace {

constexpr Millis kCountEvery{500};

}  // namespace

Provisioner::Provisioner(io::Loop& loop, const templates::Registry& templates, templates::ImageTemplates& images,
                         pool::Pool& pool, machine::Loader& loader, workspaces::Workspaces& workspaces,
                         machine::DiskWatch& disk)
    : loop_(loop),
      templates_(templates),
      images_(images),
      pool_(pool),
      loader_(loader),
      workspaces_(workspaces),
      disk_(disk),
      starts_(loop, pool.parallel_starts()),
      ticker_(loop) {
  count_shared_memory();
}

io::Task<std::vector<pool::Lease>> Provisioner::provision(Order order) {
  if (const auto* image = std::get_if<FromImage>(&order.source)) {
    const FromTemplate made = co_await images_.obtain(order.owner, image->name, order.wait);
    order.source = made;
  }
  std::vector<pool::Lease> leases;
  if (const auto* saved = std::get_if<FromSaved>(&order.source)) {
    leases = co_await start_saved(order, *saved);
  } else {
    leases.push_back(co_await pool_.acquire(*std::get<FromTemplate>(order.source), order.owner, order.wait));
  }
  if (order.workspace) co_await attach_workspace(order, leases.front());
  co_return leases;
}

// The slots come first, so that callers who wait hold no unpacked memory. They come all at once, as two callers who
// each held a part could wait for each other.
io::Task<std::vector<pool::Lease>> Provisioner::start_saved(const Order& order, const FromSaved& saved) {
  const store::Record& record = saved.entry.record;
  pool::SlotRequest slot_request = saved.slot_request;
  slot_request.charge = saved.entry.manifest->hardware.memory + kMemoryAllowance;
  const auto home = templates_.home_of(order.owner, record.template_name);
  std::vector<pool::Lease> slots = co_await pool_.request_slots(*home, order.owner, order.wait, slot_request);
  const machine::LoadedSnapshot from =
      co_await loader_.load(saved.entry, saved.from_disk, record.kind == store::kCheckpoint);

  io::Gate batch(loop_);  // after a failure, this cancels those that are left
  std::vector<io::Task<pool::Lease>> starts;
  for (pool::Lease& lease : slots) starts.push_back(start_one(batch, std::move(lease), saved, from));
  std::vector<pool::Lease> leases;
  for (const io::Task<pool::Lease>& start : starts) leases.push_back(co_await start);
  co_return leases;
}

io::Task<pool::Lease> Provisioner::start_one(io::Gate& batch, pool::Lease lease, FromSaved saved,
                                             machine::LoadedSnapshot from) {
  const auto inside = co_await batch.enter();
  io::Permit start_permit = co_await starts_.acquire();
  io::Timer timer(loop_);
  timer.after(kLongestStartPermit, [&start_permit] { start_permit.reset(); });
  lease.settings = saved.settings;
  const std::string name = saved.name.empty() ? new_sandbox_id() : saved.name;
  const machine::Memory memory = saved.from_disk ? machine::Memory::own : saved.memory;
  const Status started = co_await pool_.start_in(lease, name, from, memory).result();
  if (started.ok()) co_return std::move(lease);
  if (started.error().code != Code::sandbox_lost) throw Failure(started.error());

  const bool is_fork = saved.entry.record.kind == store::kSandbox && saved.name.empty();
  const std::string title = is_fork ? "a copy" : saved.entry.record.title();
  disk_.require_room(title + " did not start");
  throw Failure(Code::unavailable, cat(title, " did not start: ", started.error().message, "; try again",
                                       is_fork ? "" : ", or boot its disk with `from_disk` (--from-disk)"));
}

io::Task<> Provisioner::attach_workspace(const Order& order, pool::Lease& lease) {
  const protocol::guest::Workspace how{order.workspace_user.value_or(lease.settings->user), order.read_only};
  co_await workspaces_.attach(order.workspace.value(), lease.machine, how);
  const auto settings = std::make_shared<TemplateConfig>(*lease.settings);
  settings->cwd = protocol::kWorkspaceFolder;
  settings->has_workspace = true;
  lease.settings = settings;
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
