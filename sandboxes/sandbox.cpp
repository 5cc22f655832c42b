#include "sandboxes/sandbox.h"

#include "config/mirrors.h"
#include "core/logs/log.h"
#include "sandboxes/endings.h"
#include "store/settings.h"

namespace sandpool::sandboxes {
namespace {

uint64_t to_wall_clock(TimePoint time) { return (wall_clock() + elapsed(Clock::now(), time)).count(); }
TimePoint from_wall_clock(uint64_t time_ms) { return Clock::now() + (Millis(time_ms) - wall_clock()); }

/// For the machine of a sandbox that goes on without it.
void give_up(pool::Lease& lease, const Error& why) {
  clear_journal(*lease.machine->vmm().journal());
  lease.end(why);
}

}  // namespace

bool lacks_authority(const network::Secrets& secrets, const Owner& owner, const protocol::Acquire& terms,
                     const TemplateConfig& settings) {
  return network::needs_authority(terms.network ? *terms.network : settings.network,
                                  terms.secrets ? *terms.secrets : settings.secrets, terms.headers) &&
         !secrets.has_authority(owner);
}

Sandbox::Sandbox(Shared& shared, Info info, State state)
    : shared_(shared), info_(std::move(info)), state_(state), turns_(shared.loop, 1), operations_(shared.loop) {}

std::shared_ptr<Sandbox> Sandbox::create(Shared& shared, Info info, pool::Lease lease) {
  info.id = lease.machine->name();
  info.warm = lease.warm;
  auto sandbox = std::make_shared<Sandbox>(shared, std::move(info), State::running);
  sandbox->adopt(std::move(lease));
  sandbox->write_journal(*sandbox->lease_, false, true);
  return sandbox;
}

std::shared_ptr<Sandbox> Sandbox::recover(Shared& shared, const store::Record& record) {
  auto sandbox = std::make_shared<Sandbox>(shared,
                                           Info{.id = record.id,
                                                .owner = record.owner,
                                                .terms = record.context.terms,
                                                .began = from_wall_clock(record.created_ms),
                                                .expires = from_wall_clock(record.expires_ms),
                                                .parent = record.parent,
                                                .quota = shared.quota.add(record.owner),  // even beyond the quota
                                                .settings = store::settings_of(record, false),
                                                .isolation = record.isolation},
                                           State::on_disk);
  sandbox->info_.size = record.context.size.value_or(Size());
  if (record.context.previews) sandbox->info_.previews = *record.context.previews;
  sandbox->take_volumes_again();
  return sandbox;
}

void Sandbox::take_volumes_again() {
  for (const MountedVolume& mount : info_.settings->volumes) {
    info_.volumes.push_back(
        shared_.provisioner.volumes().take_again(info_.owner, mount, id(), lease_ ? lease_->machine : nullptr));
  }
}

void Sandbox::apply_defaults(protocol::Actor& actor) const {
  if (!actor.user) actor.user = info_.terms.user.value_or(info_.settings->user);
  const std::string start = resolve_path(info_.settings->cwd, info_.terms.cwd.value_or(""));
  const std::string cwd = resolve_path(start, actor.cwd.value_or(""));
  actor.cwd = cwd.empty() ? std::nullopt : std::optional(cwd);
}

void Sandbox::apply_defaults(protocol::Command& command) const {
  apply_defaults(static_cast<protocol::Actor&>(command));
  for (const std::string& name : secrets()) command.env.emplace(name, network::placeholder_for(info_.owner, name));
  command.env.insert(info_.terms.env.begin(), info_.terms.env.end());
  command.env.insert(info_.settings->env.begin(), info_.settings->env.end());
  if (trusts_proxy_) command.env.insert(network::trust_variables().begin(), network::trust_variables().end());
}

void Sandbox::require_live() const {
  if (ending()) throw Failure(*ending());
}

io::Task<Sandbox::Turn> Sandbox::take_turn(Calls calls) {
  if (turns_.waiting() >= kMostWaiting)
    throw Failure(Code::overloaded,
                  cat(kMostWaiting, " requests are waiting for sandbox ", id(), "; send fewer at once"));
  if (awaited_rejoin_) awaited_rejoin_->cancel({Code::cancelled, "somebody is waiting"});
  const size_t blockers = calls == Calls::wait ? 1 : 0;
  call_blockers_ += blockers;
  const std::shared_ptr<io::Permit> turn(new io::Permit,
                                         [self = shared_from_this(), blockers](const io::Permit* permit) {
                                           self->call_blockers_ -= blockers;
                                           delete permit;
                                         });
  *turn = co_await turns_.acquire();
  co_return turn;
}

void Sandbox::change(Event event) {
  require_live();
  const Change change = change_for(state_, event).value();
  if (change.to != State::ended) {
    const bool was_running = std::exchange(state_, change.to) == State::running;
    if (was_running != (state_ == State::running)) update_journal();
    return;
  }
  end("was lost, as it had neither a machine nor a saved copy", event);
  require_live();
}

void Sandbox::end(std::string_view how, Event event) {
  if (ending()) return;
  log::info("lease ended", {{"sandbox", id()},
                            {"template", info_.settings->name},
                            {"uid", info_.owner.uid},
                            {"ms", elapsed(info_.began).count()},
                            {"how", how}});
  const std::string message = cat("sandbox ", id(), " ", how, "; acquire another");
  finish(event, how, {Code::not_found, message}, {Code::sandbox_lost, message});
}

io::Task<> Sandbox::release(std::string how) {
  const auto self = shared_from_this();
  const std::shared_ptr<machine::Machine> writer =
      lease_ && lease_->machine->writes_volume() ? lease_->machine : nullptr;
  end(how);
  if (erasure_) co_await *erasure_;
  if (!writer) co_return;
  co_await writer->until_stopped();
  if (writer->last_flush().ok()) co_return;
  throw Failure(Code::io_error, cat("sandbox ", id(), " has ended, but its volumes may lack what it had not synced: ",
                                    writer->last_flush().error().message));
}

void Sandbox::on_machine_lost(const Error& error) {
  if (!has_copy(state_)) return finish(Event::machine_lost, "was lost", error, error);
  change(Event::machine_lost);
  drop_machine(error);
}

void Sandbox::finish(Event event, std::string_view how, const Error& for_later_requests, const Error& for_open_calls) {
  const auto self = shared_from_this();
  const Change change = change_for(state_, event).value();
  state_ = change.to;
  was_lost_ = change.is_loss;
  is_left_on_disk_ = event == Event::left_on_disk;
  if (change.erases_copy) erasure_ = shared_.store.erase(id());
  operations_.cancel(with_time(for_later_requests));
  io::contain([&] {
    if (!lease_) return;
    clear_journal(*lease_->machine->vmm().journal());
    if (!is_left_on_disk_) write_journal(*lease_, false, true);
  });
  info_.quota.reset();
  info_.volumes.clear();
  shared_.on_ended(*this, how);
  drop_machine(for_open_calls);
}

void Sandbox::adopt(pool::Lease lease, const Error& why) {
  lease.machine->require_live();
  connect_network(lease, info_.terms.network ? *info_.terms.network : lease.settings->network);
  std::optional<pool::Lease> old = std::move(lease_);
  hold(std::move(lease));
  if (old) give_up(*old, why);
}

void Sandbox::hold(pool::Lease lease) {
  const machine::Origin& origin = *lease.machine->origin();
  info_.settings = lease.settings;
  info_.isolation = origin.backend->isolation();
  info_.size = lease.settings->shrunk.value_or(origin.hardware().size());
  info_.volumes = std::move(lease.volumes);
  if (lease.settings->shrunk) lease.hold_to(info_.size);
  lease.on_lost([this](const Error& error) { on_machine_lost(error); });
  lease_.emplace(std::move(lease));
  note_use();
}

void Sandbox::drop_machine(const Error& why) {
  std::optional<pool::Lease> old = std::move(lease_);
  lease_.reset();
  if (old) ending() ? old->end(why) : give_up(*old, why);
}

void Sandbox::connect_network(const pool::Lease& lease, const protocol::Strings& rules,
                              network::SurvivingHelpers survived) {
  // With no network, the agent can tell which names were refused, but nothing sees an address.
  const bool reports_addresses = has_mirror_by_address(lease.settings->env);
  if (rules.empty() && !reports_addresses && !refusals_) return;  // it has never had one
  if (!info_.dns) info_.dns = std::make_shared<network::DnsHistory>();
  auto refusals = std::make_shared<network::RefusalLog>();
  network::Firewall::Settings firewall{id(), info_.owner, parse_network_rules(rules), info_.dns, refusals};
  firewall.on_resolved = [self = weak_from_this()] {
    if (const auto live = self.lock()) live->update_journal();
  };
  firewall.reports_addresses = reports_addresses;
  firewall.secrets = info_.terms.secrets.value_or(lease.settings->secrets);
  if (info_.terms.headers) firewall.headers = network::parse_header_rules(*info_.terms.headers);
  trusts_proxy_ = network::needs_authority(rules, firewall.secrets, info_.terms.headers);
  if (trusts_proxy_) firewall.keyring = shared_.secrets.keyring_of(info_.owner);
  firewall.bandwidth = info_.terms.bandwidth.value_or(firewall.bandwidth);
  firewall.traffic = traffic_ = traffic_ ? traffic_ : firewall.traffic;
  lease.machine->connect(shared_.network, std::move(firewall), {.supervisor = &shared_.supervisor, .rules = rules},
                         std::move(survived));
  refusals_ = std::move(refusals);
}

store::Record Sandbox::new_record(std::string_view kind, std::string id) const {
  store::Record record{.id = std::move(id),
                       .kind = std::string(kind),
                       .owner = info_.owner,
                       .parent = info_.parent,
                       .sandbox = info_.id,
                       .template_name = info_.settings->name,
                       .context = store::context_of(*info_.settings, info_.terms)};
  if (kind != store::kSandbox) static_cast<protocol::LeaseTerms&>(record.context.terms) = {};
  return record;
}

store::Record Sandbox::own_record() const {
  store::Record record = new_record(store::kSandbox, id());
  record.created_ms = to_wall_clock(info_.began);
  record.expires_ms = to_wall_clock(info_.expires);
  record.context.size = info_.size;
  if (!info_.previews.empty()) record.context.previews = info_.previews;
  record.backend = info_.settings->backend;
  record.isolation = info_.isolation;
  return record;
}

void Sandbox::set_parent(std::string checkpoint) {
  info_.parent = std::move(checkpoint);
  update_journal();
}

io::Task<> Sandbox::set_expiry(TimePoint expires) {
  info_.expires = expires;
  return update_records();
}

io::Task<> Sandbox::set_labels(protocol::StringMap labels) {
  info_.terms.labels = std::move(labels);
  return update_records();
}

io::Task<> Sandbox::set_previews(std::vector<protocol::Preview> previews) {
  info_.previews = std::move(previews);
  return update_records();
}

io::Task<> Sandbox::update_records() {
  update_journal();
  return has_copy(state_) ? shared_.store.update(own_record()) : io::Task<>::ready(kOk);
}

}  // namespace sandpool::sandboxes
