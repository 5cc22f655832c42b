#include "workspaces/workspaces.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/logs/log.h"
#include "core/scope_exit.h"
#include "images/layers.h"
#include "images/reviser.h"
#include "io/files.h"
#include "store/manifest_writer.h"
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

Workspaces::Workspaces(io::Loop& loop, const Config& config, store::AsyncStore& store,
                       const templates::Registry& templates, std::string folder)
    : loop_(loop),
      config_(config),
      store_(store),
      templates_(templates),
      folder_(std::move(folder)),
      packing_(loop, kPackedAtOnce),
      reading_(loop, kPackedAtOnce),
      ticker_(loop),
      packers_(loop, kPackedAtOnce),
      readers_(loop, kPackedAtOnce) {
  drop_old();
}

const store::Record* Workspaces::lookup(const Owner& owner, const std::string& name) const {
  const auto all = store_.list(store::kWorkspace, &owner);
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

io::Task<uint64_t> Workspaces::put(Owner owner, protocol::PutWorkspace request, Fd input) {
  const std::string& name = request.workspace;
  if (name.empty() || name.size() > kLongestWorkspaceName)
    throw Failure(Code::bad_request, cat("field 'workspace' needs 1 to ", kLongestWorkspaceName, " bytes"));
  const auto key = std::make_pair(owner, name);
  const size_t own = std::ranges::count_if(under_way_, [&](const auto& one) { return one.first.first == owner; });
  if (own == kMostPuts && !under_way_.contains(key))
    throw Failure(Code::overloaded, cat(kMostPuts, " workspaces of yours are being sent; wait for one to end"));
  if (!under_way_.try_emplace(key, loop_).second) {
    throw Failure(Code::conflict,
                  cat("workspace ", quote(name), " is being sent already; wait for it with `find_workspace`"));
  }
  const ScopeExit tell_waiters([&] { under_way_.extract(key).mapped().notify_all(kOk); });
  co_return co_await io::with_timeout(
      loop_, pack(owner, request, input), kLongestPut,
      cat("the workspace was not packed in ", format_duration(kLongestPut), "; send less"));
}

io::Task<uint64_t> Workspaces::pack(const Owner& owner, const protocol::PutWorkspace& request, const Fd& input) {
  const std::string& name = request.workspace;
  store::Pin base;
  if (request.base) {
    const Opened opened = open(owner, *request.base);
    const store::Entry entry = co_await opened.entry;
    base = entry.manifest;
  }
  const io::Permit permit = co_await packing_.acquire(owner);
  const uint64_t limit = config_.workspaces.size;
  std::set<bool> has_disks;
  for (const vmm::Choice& choice : templates_.backends()) has_disks.insert(choice.backend->has_own_kernel());

  store::Record record{
      .id = "ws-" + hex(random_bytes(12)), .kind = std::string(store::kWorkspace), .owner = owner, .name = name};
  store::Pin manifest;
  const auto job = [&](const std::stop_token& stop) {
    const std::stop_callback end_input(stop, [&] { shutdown(input.get(), SHUT_RDWR); });
    const images::BuildControl control{stop};
    const Fd archive = receive_archive(input, limit, folder_);
    store::ManifestWriter writer(store_.blocking(), store::ManifestWriter::Purpose::checkpoint);
    const io::OwnedFolder work(cat(folder_, "/", new_sandbox_id()));
    const jail::Jail& jail = jail::Jail::of(config_);
    if (base) {
      images::Reviser reviser(jail, archive, limit, work.path(), control);
      const auto old = [&](std::string_view role) { return store_.blocking().blobs().check_file(*base, role); };
      if (has_disks.contains(true))
        writer.receive_file(store::kWorkspaceRole, reviser.revise_image(old(store::kWorkspaceRole)));
      if (has_disks.contains(false))
        writer.add_file(store::kArchiveRole, reviser.revise_archive(old(store::kArchiveRole)), stop);
    } else {
      if (has_disks.contains(true))
        writer.add_file(store::kWorkspaceRole, images::pack_workspace(jail, archive, limit, work.path(), control),
                        stop);
      if (has_disks.contains(false)) writer.add_file(store::kArchiveRole, archive, stop);
    }
    if (request.listing) {
      std::string_view rest = request.listing->data;
      writer.receive_file(store::kListingRole, [&] { return std::exchange(rest, {}); });
    }
    manifest = writer.finish({});
    for (const store::Blob& file : manifest->files) record.bytes += store_.blocking().blobs().size(file.name);
  };
  Status packed = co_await packers_.run(job).result();
  if (packed.ok()) packed = co_await store_.claim(owner, manifest).result();
  if (!packed.ok()) throw Failure(packed.error().code, "the workspace cannot be packed: " + packed.error().message);
  if (const store::Record* old = lookup(owner, name)) record.id = old->id;
  last_used_[record.id] = Clock::now();
  co_await store_.replace(record, manifest);
  log::info("workspace packed", {{"id", record.id}, {"uid", owner.uid}, {"bytes", record.bytes}});
  drop_old();
  co_return record.bytes;
}

io::Task<uint64_t> Workspaces::find(Owner owner, std::string name) {
  if (const auto putting = under_way_.find({owner, name}); putting != under_way_.end()) {
    if (putting->second.waiting() == kMostFinds)
      throw Failure(Code::overloaded, cat(kMostFinds, " requests are waiting for this workspace; try again later"));
    co_await putting->second.wait();
  }
  co_return use(owner, name).bytes;
}

io::Task<protocol::LatestWorkspace> Workspaces::latest(Owner owner, std::string name) {
  std::pair<TimePoint, std::string> newest;
  for (const store::Record* record : store_.list(store::kWorkspace, &owner)) {
    if (family_of(record->name) == family_of(name)) newest = std::max(newest, {last_used_[record->id], record->name});
  }
  const Opened opened = open(owner, newest.second.empty() ? name : newest.second);
  auto listing = co_await check_file(opened, store::kListingRole).result();
  if (!listing.ok()) throw Failure(Code::not_found, cat(opened.record.title(), " has no listing; send a whole one"));
  const auto read = [&] { return read_text(listing.value().second); };
  std::string text = co_await readers_.run(read);
  co_return protocol::LatestWorkspace{{opened.record.name}, {std::move(text)}};
}

io::Task<> Workspaces::remove(const Owner& owner, const std::string& name) { return store_.erase(use(owner, name).id); }

Workspaces::Opened Workspaces::open(const Owner& owner, const std::string& name) {
  const store::Record record = use(owner, name);
  return {record, store_.open(record)};
}

// Gives its manifest, and the path of the file.
io::Task<std::pair<store::Pin, std::string>> Workspaces::check_file(const Opened& workspace, std::string_view role) {
  const store::Entry entry = co_await workspace.entry;
  std::string path = co_await readers_.run([&] { return store_.blocking().blobs().check_file(*entry.manifest, role); });
  co_return std::pair(entry.manifest, std::move(path));
}

io::Task<> Workspaces::attach(Opened workspace, std::shared_ptr<machine::Machine> machine,
                              protocol::guest::Workspace how) {
  const machine::Origin& origin = *machine->origin();
  if (origin.manifest && origin.manifest->file(store::kWorkspaceRole) != nullptr)
    throw Failure(Code::conflict, "its checkpoint or template has a workspace already; leave 'workspace' out");
  const bool has_disks = origin.backend->has_own_kernel();

  io::Permit permit = co_await reading_.acquire(workspace.record.owner);
  const std::string_view role = has_disks ? store::kWorkspaceRole : store::kArchiveRole;
  auto checked = co_await check_file(workspace, role).result();
  if (!checked.ok() && (checked.error().code == Code::corrupt || checked.error().code == Code::not_found)) {
    store_.erase_later(workspace.record.id);
    throw Failure(Code::not_found, cat(workspace.record.title(),
                                       " was dropped, as it is damaged or is not packed for this back end; send it "
                                       "again"));
  }
  const auto& [manifest, path] = checked.value();
  if (!has_disks) permit.reset();
  const io::Task<> arriving =
      has_disks ? machine->insert_workspace(readers_, manifest, path)
                : unpack_in_guest(loop_, readers_, machine->agent(), "unpack_workspace", protocol::to_map(how), path);
  Status taken = co_await arriving.result();
  permit.reset();
  const auto mount = [&] { return mount_in_guest(loop_, machine->agent(), how); };
  if (taken.ok()) taken = co_await mount().result();
  if (!taken.ok()) throw Failure(taken.error().code, "the sandbox cannot take the workspace: " + taken.error().message);
}

// Sandboxes and checkpoints keep what they use, so dropping one only means that it must be sent again.
void Workspaces::drop_old() {
  ticker_.after(kDropEvery, [this] { drop_old(); });
  std::multimap<TimePoint, const store::Record*, std::greater<>> latest_first;
  std::map<std::string, TimePoint> kept;
  for (const store::Record* record : store_.list(store::kWorkspace))
    latest_first.emplace(last_used_.try_emplace(record->id, Clock::now()).first->second, record);
  std::map<Owner, size_t> counts;
  std::set<std::pair<Owner, std::string>> families;
  const WorkspaceLimits& limits = config_.workspaces;
  for (const auto& [used, record] : latest_first) {
    const std::string family = family_of(record->name);
    const bool superseded = !family.empty() && !families.emplace(record->owner, family).second;
    if (elapsed(used) < (superseded ? std::min(kSupersededFor, limits.keep) : limits.keep) &&
        ++counts[record->owner] <= limits.max) {
      kept.emplace(record->id, used);
    } else if (!under_way_.contains({record->owner, record->name})) {
      store_.erase_later(record->id);
    }
  }
  last_used_ = std::move(kept);
}

}  // namespace sandpool::workspaces
