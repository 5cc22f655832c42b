#include "workspaces/workspaces.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/logs/log.h"
#include "images/layers.h"
#include "io/files.h"
#include "workspaces/delivery.h"

namespace sandpool::workspaces {
namespace {

constexpr size_t kLongestWorkspaceName = 256;
constexpr Millis kDropEvery{1000};

Fd receive_archive(const Fd& input, uint64_t limit, const std::string& folder) {
  Fd file = io::nameless_file(folder);
  std::string buffer(256 * kKiB, '\0');
  uint64_t size = 0;
  while (const size_t got =
             check(TEMP_FAILURE_RETRY(read(input.get(), buffer.data(), buffer.size())), "cannot read the input")) {
    require_workspace_fits(size += got, limit);
    write_all(file.get(), {buffer.data(), got}, folder);
  }
  // A reader of tar takes one that is cut off between two files for whole.
  constexpr size_t kBlock = 512;
  buffer.resize(2 * kBlock);
  const auto is_zeros = [&](uint64_t at) { return read_at(file, at, buffer, folder) == std::string(2 * kBlock, '\0'); };
  if (size >= buffer.size() && is_zeros(size - buffer.size()) && (is_zeros(0) || buffer.substr(257, 5) == "ustar"))
    return file;
  throw Failure(Code::bad_request, "its data is not a whole tar archive; send all of one, and do not compress it");
}

/// Versions of one folder differ only after their last slash.
std::string family_of(const std::string& name) { return name.substr(0, name.rfind('/') + 1); }

}  // namespace

void require_workspace_fits(uint64_t size, uint64_t limit) {
  if (size <= limit) return;
  throw Failure(Code::too_large, cat("the files come to more than ", format_size(limit),
                                     "; send a folder with fewer, or have the operator raise workspaces.size"));
}

Workspaces::Workspaces(const sandboxes::Means& means, std::string folder)
    : means_(means),
      folder_(std::move(folder)),
      turns_(means.loop, kPackedAtOnce),
      reading_turns_(means.loop, kPackedAtOnce),
      ticker_(means.loop),
      packers_(means.loop, kPackedAtOnce),
      readers_(means.loop, kPackedAtOnce) {
  drop_old();
}

const store::Record* Workspaces::lookup(const Owner& owner, const std::string& name) const {
  const auto all = means_.shelf.list(store::kWorkspace, &owner);
  const auto found = std::ranges::find(all, name, &store::Record::name);
  return found != all.end() ? *found : nullptr;
}

const store::Record& Workspaces::use(const Owner& owner, const std::string& name) {
  const store::Record* record = lookup(owner, name);
  if (record == nullptr)
    throw Failure(Code::not_found, cat("you have no workspace ", quote(name), "; send it with `put_workspace`"));
  last_used_[record->id] = Clock::now();
  return *record;
}

io::Future<uint64_t> Workspaces::put(Order order) {
  if (order.name.empty() || order.name.size() > kLongestWorkspaceName)
    throw Failure(Code::bad_request, cat("field 'workspace' needs 1 to ", kLongestWorkspaceName, " bytes"));
  const auto key = std::make_pair(order.owner, order.name);
  const size_t own = std::ranges::count_if(under_way_, [&](const auto& one) { return one.first.first == order.owner; });
  if (own == kMostPuts && !under_way_.contains(key))
    throw Failure(Code::overloaded, cat(kMostPuts, " workspaces of yours are being sent; wait for one to end"));
  if (!under_way_.try_emplace(key).second) {
    throw Failure(Code::conflict,
                  cat("workspace ", quote(order.name), " is being sent already; wait for it with `find_workspace`"));
  }
  const std::shared_ptr<void> tell_waiters(nullptr, [&](void* /*none*/) {
    const auto ended = under_way_.extract(key);
    for (const auto& waiter : ended.mapped()) waiter(kOk);
  });
  bool late = false;
  io::Timer deadline(means_.loop);
  deadline.after(kLongestPut, [&] {
    *order.cancelled = late = true;
    shutdown(order.input->get(), SHUT_RDWR);
  });
  try {
    co_return co_await pack(order);
  } catch (const Failure& failure) {
    if (late)
      throw Failure(Code::timeout,
                    cat("the workspace was not packed in ", format_duration(kLongestPut), "; send less"));
    if (*order.cancelled) throw Failure(Code::cancelled, "the request was cancelled");
    throw Failure(failure.error().code, cat("the workspace cannot be packed: ", failure.what()));
  }
}

io::Future<uint64_t> Workspaces::pack(Order order) {
  const auto busy = means_.shelf.keep_open();
  const io::Gate::Permit turn = co_await turns_.enter(order.owner);
  const uint64_t limit = means_.config.workspaces.size;
  std::set<bool> has_disks;
  for (const vmm::Choice& choice : means_.pool.backends()) has_disks.insert(choice.backend->has_own_kernel());

  store::Record record{.id = "ws-" + hex(random_bytes(12)),
                       .kind = std::string(store::kWorkspace),
                       .owner = order.owner,
                       .name = order.name};
  store::Pin manifest;
  const images::BuildControl control{*order.cancelled, [](std::string_view /*step*/) {}};
  co_await io::on_worker(packers_, [&] {
    const Fd archive = receive_archive(*order.input, limit, folder_);
    store::ManifestWriter writer(means_.shelf.store(), store::ManifestWriter::Purpose::checkpoint);
    const auto add = [&](std::string_view role, const Fd& file) {
      writer.add_file(role, file, control.cancelled);
      record.bytes += size_of(file);
    };
    if (has_disks.contains(true)) {
      const io::OwnedFolder work(cat(folder_, "/", new_sandbox_id()));
      add(store::kWorkspaceRole,
          images::pack_workspace(jail::Jail::of(means_.config), archive, limit, work.path(), control));
    }
    if (has_disks.contains(false)) add(store::kArchiveRole, archive);
    manifest = writer.finish({});
  });
  co_await means_.shelf.claim(order.owner, manifest);
  if (const store::Record* old = lookup(order.owner, order.name)) record.id = old->id;
  last_used_[record.id] = Clock::now();
  co_await means_.shelf.replace(record, manifest);
  log::info("workspace packed", {{"id", record.id}, {"uid", order.owner.uid}, {"bytes", record.bytes}});
  drop_old();
  co_return record.bytes;
}

io::Future<uint64_t> Workspaces::find(Owner owner, std::string name) {
  if (const auto putting = under_way_.find({owner, name}); putting != under_way_.end()) {
    if (putting->second.size() == kMostFinds)
      throw Failure(Code::overloaded, cat(kMostFinds, " requests are waiting for this workspace; try again later"));
    const io::Promise<> ended(means_.loop);
    putting->second.push_back(ended.callback());
    co_await ended.future();
  }
  co_return use(owner, name).bytes;
}

io::Future<> Workspaces::remove(const Owner& owner, const std::string& name) {
  return means_.shelf.erase(use(owner, name).id);
}

// The entry is opened at once, so that it stays however long its caller waits for a sandbox.
std::function<io::Future<pool::Pool::Grant>(pool::Pool::Grant)> Workspaces::furnisher(const Owner& owner,
                                                                                      const protocol::Acquire& terms) {
  const store::Record record = use(owner, terms.workspace.value());
  return [this, record, opening = means_.shelf.open(record), terms](pool::Pool::Grant grant) {
    return furnish(std::move(grant), record, opening, terms);
  };
}

io::Future<pool::Pool::Grant> Workspaces::furnish(pool::Pool::Grant grant, store::Record record,
                                                  io::Future<store::Entry> opening, protocol::Acquire terms) {
  const auto busy = means_.shelf.keep_open();
  const pool::Pool::Slot& slot = means_.pool.leased(grant.slot());
  if (slot.origin->manifest && slot.origin->manifest->file(store::kWorkspaceRole) != nullptr)
    throw Failure(Code::conflict, "its checkpoint or template has a workspace already; leave 'workspace' out");
  const bool has_disks = slot.origin->backend->has_own_kernel();
  const protocol::guest::Workspace how{terms.user.value_or(slot.settings->user), terms.read_only.value_or(false)};
  const std::shared_ptr<channel::Agent> agent = slot.sandbox->agent();

  io::Gate::Permit turn = co_await reading_turns_.enter(record.owner);
  store::Entry entry;
  std::string path;
  try {
    entry = co_await opening;
    co_await io::on_worker(readers_, [&] {
      path = means_.shelf.store().blobs().check_file(*entry.manifest,
                                                     has_disks ? store::kWorkspaceRole : store::kArchiveRole);
    });
  } catch (const Failure& failure) {
    if (failure.error().code != Code::corrupt && failure.error().code != Code::not_found) throw;
    means_.shelf.erase(record.id);
    throw Failure(
        Code::not_found,
        cat(record.title(), " was dropped, as it is damaged or is not packed for this back end; send it again"));
  }
  if (!has_disks) turn.reset();
  try {
    auto arriving = has_disks ? means_.pool.leased(grant.slot()).sandbox->insert_workspace(readers_, path)
                              : call_guest(means_.loop, agent, "unpack_workspace", how, &readers_, path);
    co_await arriving;
    turn.reset();
    auto mounting = call_guest(means_.loop, agent, "open_workspace", how);
    co_await mounting;
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("the sandbox cannot take the workspace: ", failure.what()));
  }
  means_.pool.note_workspace(grant.slot(), has_disks ? entry.manifest : nullptr);
  co_return std::move(grant);
}

// Sandboxes and checkpoints keep what they use, so dropping one only means that it must be sent again.
void Workspaces::drop_old() {
  ticker_.after(kDropEvery, [this] { drop_old(); });
  std::multimap<TimePoint, const store::Record*, std::greater<>> latest_first;
  std::map<std::string, TimePoint> kept;
  for (const store::Record* record : means_.shelf.list(store::kWorkspace))
    latest_first.emplace(last_used_.try_emplace(record->id, Clock::now()).first->second, record);
  std::map<Owner, size_t> counts;
  std::set<std::pair<Owner, std::string>> families;
  const WorkspaceLimits& limits = means_.config.workspaces;
  for (const auto& [used, record] : latest_first) {
    const std::string family = family_of(record->name);
    const bool superseded = !family.empty() && !families.emplace(record->owner, family).second;
    if (elapsed(used) < (superseded ? std::min(kSupersededFor, limits.keep) : limits.keep) &&
        ++counts[record->owner] <= limits.max) {
      kept.emplace(record->id, used);
    } else if (!under_way_.contains({record->owner, record->name})) {
      means_.shelf.erase(record->id);
    }
  }
  last_used_ = std::move(kept);
}

}  // namespace sandpool::workspaces
