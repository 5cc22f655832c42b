#include "store/async_store.h"

#include <algorithm>

#include "config/quotas.h"
#include "core/logs/log.h"

namespace sandpool::store {
namespace {

/// What only a running sandbox or a failed request needed goes this soon after it.
constexpr Millis kCollectEvery{1000};

}  // namespace

void refuse(const Record& record, const Error& error) {
  if (error.code != Code::corrupt) throw Failure(error.code, cat(record.title(), " cannot be used: ", error.message));
  throw Failure(error.code, cat(record.title(), " is damaged: ", error.message, "; ",
                                record.kind == kSandbox ? "restore a checkpoint into it, or release it"
                                                        : "delete it, and use another"));
}

AsyncStore::AsyncStore(io::Loop& loop, const Config& config, const std::string& folder, const Store::InUse& in_use)
    : config_(config),
      store_(folder, config.checkpoints.quota, in_use),
      collector_(loop),
      deletions_(loop, 2),
      tasks_(loop),
      writer_(loop, 1),
      sweeper_(loop, 1) {
  for (Record& record : store_.records()) {
    if (record.damaged) log::error("an entry of the checkpoint store is damaged", {{"id", record.id}});
    last_created_ms_ = std::max(last_created_ms_, record.created_ms);
    records_[record.id].record = record;
  }
  collect_later();
}

uint64_t AsyncStore::next_created_ms() {
  return last_created_ms_ = std::max<uint64_t>(wall_clock().count(), last_created_ms_ + 1);
}

void AsyncStore::collect_later() {
  collector_.after(kCollectEvery, [this] { store_.may_have_garbage() ? tasks_.spawn(collect()) : collect_later(); });
}

io::Task<> AsyncStore::collect() {
  const Status status = co_await sweeper_.run([this] { store_.collect(); }).result();
  if (!status.ok()) log::warning("cannot tidy the checkpoint store", {{"error", status.error().message}});
  collect_later();
}

const AsyncStore::Kept* AsyncStore::lookup(const Owner& owner, std::string_view kind, const std::string& name) const {
  const auto fits = [&](const Kept& kept) { return kept.record.kind == kind && kept.record.owner == owner; };
  if (const auto found = records_.find(name); found != records_.end() && fits(found->second)) return &found->second;
  for (const auto& [id, kept] : records_) {
    if (!name.empty() && kept.record.name == name && fits(kept)) return &kept;
  }
  return nullptr;
}

const Record& AsyncStore::find(const Owner& owner, std::string_view kind, const std::string& name) const {
  if (const Kept* kept = lookup(owner, kind, name); kept != nullptr && kept->listed) return kept->record;
  throw Failure(Code::not_found, cat("you have no ", kind, " ", quote(name), "; list yours, and give an id or a name"));
}

std::vector<const Record*> AsyncStore::list(std::string_view kind, const Owner* owner) const {
  std::vector<const Record*> found;
  for (const auto& [id, kept] : records_) {
    if (kept.listed && kept.record.kind == kind && (owner == nullptr || kept.record.owner == *owner))
      found.push_back(&kept.record);
  }
  std::ranges::sort(found, {}, &Record::created_ms);
  return found;
}

size_t AsyncStore::count(std::string_view kind) const {
  return std::ranges::count_if(records_, [&](const auto& entry) { return entry.second.record.kind == kind; });
}

void AsyncStore::require_room(const Owner& owner, std::string_view kind, const std::string& name) const {
  if (const Kept* taken = lookup(owner, kind, name))
    throw Failure(Code::conflict,
                  cat("the name is taken by ", taken->record.title(), "; delete that, or choose another"));
  const bool is_template = kind == kTemplate;
  const uint32_t allowed = is_template ? config_.quota_of(owner).templates : config_.quota_of(owner).checkpoints;
  const size_t held = std::ranges::count_if(records_, [&](const auto& entry) {
    return entry.second.record.kind == kind && entry.second.record.owner == owner;
  });
  if (held >= allowed) refuse_over_quota(cat(kind, "s"), cat(held), "1", cat(allowed));
  const uint32_t most = is_template ? config_.checkpoints.templates : config_.checkpoints.max;
  if (count(kind) < most) return;
  throw Failure(Code::no_space, cat("the store has its limit of ", most, " ", kind,
                                    "s; delete some, or raise checkpoints.", is_template ? "templates" : "max"));
}

bool AsyncStore::is_current(const Record& record) const {
  const auto found = records_.find(record.id);
  return found != records_.end() && found->second.record.created_ms == record.created_ms;
}

AsyncStore::Allowance AsyncStore::allowance_of(const Owner& owner) const {
  const std::optional<uint64_t> most = config_.quota_of(owner).storage;
  return {most, most && other_storage_ ? other_storage_(owner) : 0};
}

// `more` is a part of what else the owner has.
void AsyncStore::require_storage(const Owner& owner, const Manifest& manifest, const Allowance& allowance,
                                 uint64_t more) {
  if (!allowance.most) return;
  const auto [now, then] = store_.usage_of(owner, manifest);
  if (then + allowance.other <= *allowance.most) return;
  refuse_over_quota("storage", format_size(now + allowance.other - more), format_size(then - now + more),
                    format_size(*allowance.most));
}

uint64_t AsyncStore::storage_left(const Owner& owner) const {
  const Allowance allowance = allowance_of(owner);
  return allowance.most ? *allowance.most - std::min(*allowance.most, allowance.other) : UINT64_MAX;
}

io::Task<> AsyncStore::require_room_for_other(Owner owner, uint64_t bytes) {
  const Allowance allowance = allowance_of(owner);
  const auto check = [&] { require_storage(owner, {}, allowance, bytes); };
  const bool could_fit = allowance.other <= allowance.most.value_or(UINT64_MAX);  // or else no image need make way
  const io::Task<> checked = could_fit ? within_quota(owner, check) : writer_.run(check);
  co_await checked;
}

io::Task<> AsyncStore::within_quota(Owner owner, std::function<void()> change) {
  co_await io::RunToEnd();
  while (true) {
    Status status = co_await writer_.run([&] { change(); }).result();
    if (status.ok()) co_return;
    const bool may_help = status.error().code == Code::quota_exceeded && make_room_;
    const io::Task<bool> made = may_help ? make_room_(owner) : io::Task<bool>::ready(false);
    const bool has_room = co_await made;
    if (!has_room) status.value();
  }
}

io::Task<Entry> AsyncStore::open(Record record) {
  const auto inside = co_await tasks_.enter();
  Result<Entry> entry = co_await writer_.run([&] { return store_.open(record.id); }).result();
  if (!entry.ok()) refuse(record, entry.error());
  co_return std::move(entry.value());
}

io::Task<Record> AsyncStore::put(Record record, Pin manifest) {
  co_await io::RunToEnd();
  if (record.kind != kSandbox) {
    require_room(record.owner, record.kind, record.name);
    record.created_ms = next_created_ms();
  }
  record.parent = if_kept(record.parent);
  record.backend = manifest->hardware.traits.backend;
  record.isolation = manifest->hardware.traits.isolation;
  Kept& unlisted = records_[record.id] = {record, false};  // which holds its name, and follows its parent's deletion
  unlisted.record.context = {};
  const Allowance most = allowance_of(record.owner);
  try {
    const io::Task<> written = within_quota(record.owner, [&] {
      // A sandbox is saved regardless, as it might otherwise be lost. The quota of sandboxes bounds those. A
      // template is made of what has been let in already.
      if (record.kind == kCheckpoint) require_storage(record.owner, *manifest, most);
      store_.put(record, manifest);
    });
    co_await written;
  } catch (const Failure&) {
    records_.erase(record.id);
    throw;
  }
  const auto kept = records_.find(record.id);
  if (kept == records_.end()) throw Failure(Code::not_found, record.title() + " was deleted meanwhile");
  kept->second.listed = true;
  co_return kept->second.record;
}

io::Task<Record> AsyncStore::replace(Record record, Pin manifest) {
  co_await io::RunToEnd();
  record.created_ms = next_created_ms();
  co_await writer_.run([&] { store_.put(record, manifest); });
  (records_[record.id].record = record).context = {};
  co_return record;
}

io::Task<> AsyncStore::claim(Owner owner, Pin manifest) {
  const Allowance most = allowance_of(owner);
  if (!most.most) co_return;
  co_await io::RunToEnd();
  const io::Task<> claimed = within_quota(owner, [&] {
    require_storage(owner, *manifest, most);
    store_.claim(owner, manifest);
  });
  co_await claimed;
}

io::Task<> AsyncStore::update(Record record) {
  co_await io::RunToEnd();
  co_await writer_.run([&] { store_.update(record); });
}

// In memory first, so that a change which follows at once builds on this one.
io::Task<> AsyncStore::set_labels(std::string id, protocol::StringMap labels) {
  co_await io::RunToEnd();
  protocol::StringMap former = std::exchange(records_.at(id).record.labels, labels);
  const auto write = [&] {
    Record record = store_.open(id).record;
    record.labels = labels;
    store_.update(record);
  };
  Status written = co_await writer_.run(write).result();
  if (const auto kept = records_.find(id); !written.ok() && kept != records_.end())
    kept->second.record.labels = std::move(former);
  written.value();
}

io::Task<> AsyncStore::erase(std::string id) {
  co_await io::RunToEnd();
  const auto inside = co_await tasks_.enter();
  auto gone = records_.extract(id);
  for (auto& [other, kept] : records_) {
    if (gone && kept.record.parent == id) kept.record.parent = gone.mapped().record.parent;
  }
  // Other ids are used again, so their changes must keep their order.
  io::Permit turn;
  if (gone && gone.mapped().record.kind == kCheckpoint) turn = co_await deletions_.acquire(gone.mapped().record.owner);
  try {
    co_await writer_.run([&] { store_.erase(id); });
  } catch (const Failure& failure) {
    log::error("cannot delete from the checkpoint store", {{"id", id}, {"error", failure.what()}});
    if (gone) records_.insert(std::move(gone));
    throw;
  }
  // Whoever deletes something expects its space to be free then. A sandbox that wakes or ends need not wait for that.
  if (gone && gone.mapped().record.kind == kSandbox) co_return tasks_.spawn(sweep());
  co_await sweep();
}

// What this fails to remove is found at the next start.
io::Task<> AsyncStore::sweep() {
  co_await io::RunToEnd();
  try {
    co_await sweeper_.run([&] {
      store_.collect();
      store_.reserve_space();
    });
  } catch (const Failure& failure) {
    log::warning("cannot tidy the checkpoint store", {{"error", failure.what()}});
  }
}

}  // namespace sandpool::store
