#include "sandboxes/sandboxes.h"

#include <algorithm>

#include "core/logs/audit.h"

namespace sandpool::sandboxes {
namespace {

constexpr std::string_view kEndedByShutdown = "ended because the daemon shut down";

}  // namespace

std::string key_of(const Owner& owner, const std::string& idempotency_key) {
  return cat(owner.uid, ":", owner.tenant.size(), ":", owner.tenant, idempotency_key);
}

Sandboxes::Sandboxes(io::Loop& loop, const Config& config, const templates::Registry& templates,
                     workspaces::Workspaces& workspaces, Launcher& launcher, machine::Saver& saver,
                     store::AsyncStore& store, network::HostNetwork& network)
    : config_(config),
      templates_(templates),
      workspaces_(workspaces),
      shared_{loop,
              launcher,
              saver,
              store,
              network,
              {config, "sandboxes", &Quota::sandboxes},
              std::bind_front(&Sandboxes::forget, this)},
      expiry_(loop) {
  recover_stored();
}

void Sandboxes::recover_stored() {
  for (const store::Record* listed : shared_.store.list(store::kSandbox)) {
    store::Record record = *listed;
    if (record.damaged) {  // it is kept, so that its owner hears of that and decides
      record.context.terms.detached = true;
      record.context.user = TemplateConfig().user;
      record.created_ms = wall_clock().count();
      record.expires_ms = (wall_clock() + kLongestDuration).count();
    }
    record.context.terms.detached ? add(Sandbox::recover(shared_, record)) : shared_.store.erase_later(record.id);
  }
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
  live_.emplace(info.id, sandbox);
  by_expiry_.emplace(info.expires, sandbox.get());
  arm_expiry();
  if (!info.terms.detached) by_holder_.emplace(info.holder, sandbox.get());
  if (info.terms.idempotency_key) by_key_.emplace(key_of(info.owner, *info.terms.idempotency_key), sandbox);
}

void Sandboxes::forget(Sandbox& sandbox, std::string_view how) {
  const Sandbox::Info& info = sandbox.info();
  audit::record("lease_ended", info.owner, {{"sandbox", info.id}, {"how", how}});
  live_.erase(info.id);
  by_expiry_.erase({info.expires, &sandbox});
  by_holder_.erase({info.holder, &sandbox});
  if (info.terms.idempotency_key) by_key_.erase(key_of(info.owner, *info.terms.idempotency_key));
  ended_.emplace(info.id, Ended{info.owner, sandbox.ending().value()});
  ended_order_.push_back(info.id);
  if (ended_order_.size() <= kRemembered) return;
  ended_.erase(ended_order_.front());
  ended_order_.pop_front();
}

Sandboxes::Handle Sandboxes::lookup(const Owner& owner, const std::string& id) const {
  const auto found = live_.find(id);
  return found != live_.end() && found->second->info().owner == owner ? found->second : nullptr;
}

Error Sandboxes::why_missing(const Owner& owner, const std::string& id) const {
  if (const auto gone = ended_.find(id); gone != ended_.end() && gone->second.owner == owner) return gone->second.error;
  return {Code::not_found, cat("there is no sandbox ", quote(id), "; list yours, or acquire one")};
}

std::vector<Sandboxes::Handle> Sandboxes::all() const {
  std::vector<Handle> found;
  found.reserve(live_.size());
  for (const auto& entry : live_) found.push_back(entry.second);
  return found;
}

std::vector<Sandboxes::Handle> Sandboxes::list(const Owner& owner) const {
  std::vector<Handle> found = all();
  std::erase_if(found, [&](const Handle& one) { return one->info().owner != owner; });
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
  while (true) {
    const auto next = by_holder_.lower_bound({holder, nullptr});
    if (next == by_holder_.end() || next->first != holder) return;
    next->second->end("ended with the connection that acquired it, as it was not detached");
  }
}

void Sandboxes::end_attached() {
  while (!by_holder_.empty()) by_holder_.begin()->second->end(kEndedByShutdown);
}

void Sandboxes::end_all() {
  for (const Handle& sandbox : all()) {
    sandbox->info().terms.detached&& has_copy(sandbox->state())
        ? sandbox->end("is on disk until the daemon is back", Event::left_on_disk)
        : sandbox->end(kEndedByShutdown);
  }
}

}  // namespace sandpool::sandboxes
