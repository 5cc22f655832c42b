#include "templates/client_templates.h"

#include "config/quotas.h"
#include "core/text.h"
#include "store/settings.h"

namespace sandpool::templates {
namespace {

constexpr uint64_t kUsualWarm = 2;

std::string new_template_id() { return cat("tp-", hex(random_bytes(12))); }

void take_context(const store::Record& record, TemplateConfig& settings) {
  const std::shared_ptr<TemplateConfig> stored = store::settings_of(record, true);
  settings.network = stored->network;
  settings.secrets = stored->secrets;
  settings.after_copy = stored->after_copy;
  settings.has_workspace = stored->has_workspace;
  settings.shrunk = stored->shrunk;
  std::tie(settings.env, settings.cwd, settings.user, settings.prime, settings.python, settings.python_prime) =
      std::tie(stored->env, stored->cwd, stored->user, stored->prime, stored->python, stored->python_prime);
}

}  // namespace

ClientTemplates::ClientTemplates(io::Loop& loop, const Config& config, Registry& registry, store::AsyncStore& store,
                                 machine::Loader& loader)
    : loop_(loop), config_(config), registry_(registry), store_(store), loader_(loader), tasks_(loop) {
  store_.set_room_maker([this](const Owner& owner) { return drop_image(owner); });
}

void ClientTemplates::add_stored() {
  for (const store::Record* record : store_.list(store::kTemplate)) {
    registry_.add(version_of(*record), record->owner, record->sleeps);
    registry_.all().back()->last_used -= wall_clock() - Millis(std::max(record->created_ms, record->used_ms));
  }
  tasks_.spawn(keep_room_in_store());
}

Version ClientTemplates::version_of(const store::Record& record, std::optional<machine::LoadedSnapshot> loaded) {
  const auto settings =
      std::make_shared<TemplateConfig>(TemplateConfig{.name = record.name, .backend = record.backend});
  settings->warm = record.warm;
  settings->warm_max = std::max(record.warm, record.warm_max);
  settings->spare = record.spare;
  settings->max = record.max;
  // The version is kept while the template sleeps, and must then hold no snapshot.
  const auto first = std::make_shared<std::optional<machine::LoadedSnapshot>>(std::move(loaded));
  const auto obtain = [this, record, settings, first](bool /*replaces*/, const Version::OnStep& /*it is quick*/) {
    return load(record, settings, std::exchange(*first, std::nullopt));
  };
  const char* kind = !record.image.empty() ? "image" : record.built ? "built" : "promoted";
  return {{settings, record.isolation, kind, record.image, record.sleeps}, obtain};
}

// The rest of the settings come with the entry, before any sandbox can use them.
io::Task<machine::LoadedSnapshot> ClientTemplates::load(store::Record record, std::shared_ptr<TemplateConfig> settings,
                                                        std::optional<machine::LoadedSnapshot> loaded) {
  if (loaded) {
    take_context(record, *settings);
    co_return *loaded;
  }
  store::Entry entry = co_await store_.open(record);
  take_context(entry.record, *settings);
  entry.record.used_ms = wall_clock().count();
  if (!record.image.empty()) tasks_.spawn(store_.update(entry.record));
  co_return co_await loader_.load(entry, false, false);
}

std::shared_ptr<void> ClientTemplates::hold(const Owner& owner, const std::string& name) {
  const auto [entry, is_free] = held_.emplace(owner, name);
  if (!is_free)
    throw Failure(Code::conflict, cat("template ", name, " is being made or deleted; wait for that to end"));
  return {nullptr, [this, entry = entry](void* /*none*/) { held_.erase(entry); }};
}

void ClientTemplates::require_room(const Owner& owner) const {
  store_.require_room(owner, store::kTemplate, "");
  if (store_.count(store::kTemplate) + registry_.count_retired() < config_.checkpoints.templates) return;
  throw Failure(Code::no_space,
                "deleted templates count against checkpoints.templates until their sandboxes have ended; release "
                "those, or raise it");
}

std::shared_ptr<void> ClientTemplates::reserve(const Owner& owner, const std::string& name) {
  const auto old = registry_.lookup(owner, name);
  if (old && !old->owner)
    throw Failure(Code::permission_denied, cat("template ", name, " is the daemon's own; choose another name"));
  const bool is_at_quota = store_.list(store::kTemplate, &owner).size() >= config_.quota_of(owner).templates;
  if (!old && idle_images(is_at_quota ? &owner : nullptr).empty()) require_room(owner);
  if (config_.quota_of(owner).templates == 0) refuse_over_quota("templates", "1", "1", "0");
  return hold(owner, name);
}

io::Task<bool> ClientTemplates::install(store::Entry entry, machine::LoadedSnapshot loaded) {
  store::Record& record = entry.record;
  const auto old = registry_.lookup(record.owner, record.name);
  if (old && old->owner) {
    record.id = store_.find(record.owner, store::kTemplate, record.name).id;
    co_await store_.replace(record, entry.manifest);
    registry_.replace(old, version_of(record, loaded));
    co_return true;
  }
  co_await make_room_for_template(record.owner);
  record.id = new_template_id();
  co_await store_.put(record, entry.manifest);
  registry_.add(version_of(record, loaded), record.owner);
  co_return false;
}

io::Task<store::Record> ClientTemplates::promote(Owner owner, protocol::Promote request) {
  if (registry_.lookup(owner, request.template_name))
    throw Failure(Code::conflict, cat("there is a template ", request.template_name, " already; choose another name"));
  const auto name = hold(owner, request.template_name);
  const store::Record checkpoint = store_.find(owner, store::kCheckpoint, request.checkpoint);
  const auto home = registry_.home_of(owner, checkpoint.template_name);
  const uint64_t max = request.max.value_or(home->max);
  const uint64_t warm = request.warm.value_or(std::min(kUsualWarm, max));
  if (max < 1 || max > home->max)
    throw Failure(Code::bad_request,
                  cat("field 'max' must be from 1 to ", home->max, ", which is that of template ", home->name()));
  if (warm > max) throw Failure(Code::bad_request, cat("field 'warm' is more than the max of ", max, "; lower it"));
  store::Entry entry = co_await store_.open(checkpoint);
  if (!entry.record.context.volumes.empty()) {
    throw Failure(Code::conflict, cat(checkpoint.title(),
                                      " has volumes, and a template has none; acquire it with an empty "
                                      "list of volumes (--volume none), and promote a checkpoint of that"));
  }
  co_await make_room_for_template(owner);
  require_room(owner);
  co_await loader_.load(entry, false);  // so that one that cannot be used is refused now

  store::Record& record = entry.record;
  record.id = new_template_id();
  record.kind = store::kTemplate;
  record.name = request.template_name;
  record.warm = record.warm_max = warm;
  record.spare = 0;
  record.built = false;
  record.sleeps = request.warm.value_or(0) == 0;
  record.max = max;
  record = co_await store_.put(record, entry.manifest);
  registry_.add(version_of(record), owner);
  co_return record;
}

io::Task<> ClientTemplates::remove(Owner owner, std::string name) {
  const auto held = hold(owner, name);
  const auto old = registry_.find(owner, name);
  if (!old->owner)
    throw Failure(Code::permission_denied,
                  cat("template ", name, " is the daemon's own; remove it from its configuration instead"));
  const std::string id = store_.find(owner, store::kTemplate, name).id;
  co_await store_.erase(id);
  registry_.retire(old);
}

}  // namespace sandpool::templates
