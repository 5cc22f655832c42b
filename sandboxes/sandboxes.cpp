#include "sandboxes/sandboxes.h"

#include <algorithm>

#include "core/logs/audit.h"

namespace sandpool::sandboxes {
namespace {

constexpr std::string_view kEndedByShutdown = "ended because the daemon shut down";
constexpr Millis kNoteEvery{1000};

}  // namespace

std::string key_of(const Owner& owner, const std::string& idempotency_key) {
  return cat(owner.uid, ":", owner.tenant.size(), ":", owner.tenant, idempotency_key);
}

Sandboxes::Sandboxes(io::Loop& loop, const Config& config, const templates::Registry& templates,
                     workspaces::Workspaces& workspaces, Provisioner& provisioner, machine::Saver& saver,
                     store::AsyncStore& store, network::HostNetwork& network, network::Secrets& secrets,
                     supervisor::Supervisor& supervisor, Endings& endings)
    : config_(config),
      templates_(templates),
      workspaces_(workspaces),
      endings_(endings),
      shared_{loop,
              provisioner,
              saver,
              store,
              network,
              secrets,
              supervisor,
              {config, "sandboxes", &Quota::sandboxes},
              std::bind_front(&Sandboxes::forget, this),
              {loop, 2 * size_t{io::usable_cores()}}},
      expiry_(loop),
      reclaim_(loop),
      ticker_(loop) {
  note_live();
}

// On a timer, which keeps it out of a warm acquire. Most sandboxes end before they are noted.
void Sandboxes::note_live() {
  ticker_.after(kNoteEvery, [this] { note_live(); });
  const TimePoint since = std::exchange(noted_until_, Clock::now());
  for (const auto& [id, sandbox] : live_) {
    if (sandbox->info().began >= since && !sandbox->info().one_shot)
      endings_.note_live(id.second, sandbox->info().owner);
  }
}

void Sandboxes::add_recovered(const Handle& sandbox) {
  add(sandbox);
  if (!sandbox->info().terms.detached) await_owners();
}

void Sandboxes::await_owners() {
  const Millis limit = config_.limits.reclaim;
  reclaim_.at(reclaim_by_ = Clock::now() + limit, [this, limit] {
    end_all_held_by(kNoHolder, cat("was not reclaimed within ", format_duration(limit),
                                   " of the daemon's restart (limits.reclaim), and it was not detached"));
  });
}

void Sandboxes::reclaim(const Handle& sandbox, HolderId holder) {
  const Sandbox::Info& info = sandbox->info();
  if (info.terms.detached || info.holder == holder) return;
  if (info.holder != kNoHolder)
    throw Failure(Code::conflict,
                  cat("sandbox ", info.id, " belongs to a connection that is still open; use it as it is"));
  hand_again(sandbox, holder);
}

std::optional<Millis> Sandboxes::time_to_reclaim(const Sandbox& sandbox) const {
  if (sandbox.info().terms.detached || sandbox.info().holder != kNoHolder) return {};
  return elapsed(Clock::now(), reclaim_by_);
}

void Sandboxes::add(const Handle& sandbox) {
  const Sandbox::Info& info = sandbox->info();
  if (audit::enabled()) {
    std::vector<log::Field> fields{
        {"sandbox", info.id}, {"template", info.settings->name}, {"isolation", info.isolation}};
    if (!info.parent.empty()) fields.emplace_back("checkpoint", info.parent);
    if (!info.copy_of.empty()) fields.emplace_back("copy_of", info.copy_of);
    audit::record("lease_began", info.owner, fields);
  }
  live_.emplace(OwnersId(info.owner, info.id), sandbox);
  if (info.terms.name) by_name_.emplace(OwnersId(info.owner, *info.terms.name), sandbox);
  if (info.terms.detached || !info.previews.empty()) visitable_.emplace(info.id, sandbox);
  by_expiry_.emplace(info.expires, sandbox.get());
  arm_expiry();
  if (!info.terms.detached) by_holder_.emplace(info.holder, sandbox.get());
  if (info.terms.idempotency_key) by_key_.emplace(key_of(info.owner, *info.terms.idempotency_key), sandbox);
}

void Sandboxes::forget(Sandbox& sandbox, std::string_view how) {
  const Sandbox::Info& info = sandbox.info();
  audit::record("lease_ended", info.owner, {{"sandbox", info.id}, {"how", how}});
  if (info.terms.name) by_name_.erase({info.owner, *info.terms.name});
  live_.erase({info.owner, info.id});
  visitable_.erase(info.id);
  by_expiry_.erase({info.expires, &sandbox});
  by_holder_.erase({info.holder, &sandbox});
  if (info.terms.idempotency_key) by_key_.erase(key_of(info.owner, *info.terms.idempotency_key));
  if (!info.one_shot && !sandbox.is_left_on_disk()) endings_.add(info.id, info.owner, sandbox.ending().value());
}

io::Task<> Sandboxes::set_previews(const Handle& sandbox, std::vector<protocol::Preview> previews) {
  sandbox->require_live();
  visitable_.emplace(sandbox->id(), sandbox);
  return sandbox->set_previews(std::move(previews));
}

Sandboxes::Handle Sandboxes::visitable(const std::string& id) const {
  const auto found = visitable_.find(id);
  return found != visitable_.end() ? found->second : nullptr;
}

Sandboxes::Handle Sandboxes::lookup(const Owner& owner, const std::string& id) const {
  if (const auto named = by_name_.find({owner, id}); named != by_name_.end()) return named->second;
  const std::vector<Handle> found = abbreviated_by(owner, id);
  return found.size() == 1 ? found[0] : nullptr;
}

std::vector<Sandboxes::Handle> Sandboxes::abbreviated_by(const Owner& owner, const std::string& start) const {
  std::vector<Handle> found;
  if (!is_start_of_id(start)) return found;
  for (auto next = live_.lower_bound({owner, start}); next != live_.end() && found.size() < 2; ++next) {
    if (next->first.first != owner || !next->first.second.starts_with(start)) break;
    found.push_back(next->second);
  }
  return found;
}

void Sandboxes::require_free_name(const Caller& caller) const {
  const auto named = caller.terms.name ? by_name_.find({caller.owner, *caller.terms.name}) : by_name_.end();
  if (named == by_name_.end()) return;
  throw Failure(Code::conflict, cat("sandbox ", named->second->id(), " already has the name ", named->first.second,
                                    "; release it, or choose another name"));
}

Error Sandboxes::why_missing(const Owner& owner, const std::string& id) const {
  if (auto ending = endings_.find(owner, id)) return std::move(*ending);
  if (const std::vector<Handle> found = abbreviated_by(owner, id); found.size() > 1) {
    return {Code::conflict,
            cat(quote(id), " is the start of both ", found[0]->id(), " and ", found[1]->id(), "; give more of the id")};
  }
  return {Code::not_found, cat("there is no sandbox ", quote(id), "; list yours, or acquire one")};
}

std::vector<Sandboxes::Handle> Sandboxes::all() const {
  std::vector<Handle> found;
  found.reserve(live_.size());
  for (const auto& entry : live_) found.push_back(entry.second);
  return found;
}

std::vector<Sandboxes::Handle> Sandboxes::list(const Owner& owner) const {
  std::vector<Handle> found;
  for (auto next = live_.lower_bound({owner, ""}); next != live_.end() && next->first.first == owner; ++next)
    found.push_back(next->second);
  std::ranges::sort(found, {}, [](const Handle& one) { return one->info().began; });
  return found;
}

void Sandboxes::on_checkpoint_deleted(const store::Record& checkpoint) {
  for (const auto& [id, sandbox] : live_) {
    if (sandbox->info().parent == checkpoint.id) sandbox->set_parent(checkpoint.parent);
  }
}

io::Task<> Sandboxes::set_ttl(Sandbox& sandbox, Millis ttl) {
  const TimePoint expires = Clock::now() + ttl;
  by_expiry_.erase({sandbox.info().expires, &sandbox});
  by_expiry_.emplace(expires, &sandbox);
  arm_expiry();
  return sandbox.set_expiry(expires);
}

// The timer is left to fire early rather than moved, which keeps system calls out of a warm acquire.
void Sandboxes::arm_expiry() {
  if (by_expiry_.empty() || (expiry_at_ && *expiry_at_ <= by_expiry_.begin()->first)) return;
  expiry_at_ = by_expiry_.begin()->first;
  expiry_.at(*expiry_at_, [this] {
    expiry_at_.reset();
    while (!by_expiry_.empty() && by_expiry_.begin()->first <= Clock::now())
      by_expiry_.begin()->second->end("reached the end of its time to live");
    arm_expiry();
  });
}

void Sandboxes::end_held_by(HolderId holder) {
  end_all_held_by(holder, "ended with the connection that acquired it, as it was not detached");
}

void Sandboxes::end_all_held_by(HolderId holder, std::string_view how) {
  while (Sandbox* next = first_held_by(holder)) next->end(how);
}

void Sandboxes::let_go_held_by(HolderId holder) {
  while (Sandbox* next = first_held_by(holder)) hand_again(next->shared_from_this(), kNoHolder);
  await_owners();
}

Sandbox* Sandboxes::first_held_by(HolderId holder) const {
  const auto next = by_holder_.lower_bound({holder, nullptr});
  return next != by_holder_.end() && next->first == holder ? next->second : nullptr;
}

void Sandboxes::end_attached() {
  while (!by_holder_.empty()) by_holder_.begin()->second->end(kEndedByShutdown);
}

void Sandboxes::end_all() {
  for (const Handle& sandbox : all()) {
    const bool stays = sandbox->info().terms.detached && has_copy(sandbox->state());
    stays ? sandbox->end("is on disk until the daemon is back", Event::left_on_disk) : sandbox->end(kEndedByShutdown);
  }
}

}  // namespace sandpool::sandboxes
