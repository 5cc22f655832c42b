#include "templates/client_templates.h"

#include "core/text.h"

namespace sandpool::templates {
namespace {

constexpr uint64_t kUsualWarm = 2;

std::string new_template_id() { return cat("tp-", hex(random_bytes(12))); }

void take_context(const store::Record& record, TemplateConfig& settings) {
  const std::shared_ptr<TemplateConfig> stored = machine::settings_of(record, true);
  settings.network = stored->network;
  settings.after_copy = stored->after_copy;
  std::tie(settings.env, settings.cwd, settings.user, settings.prime, settings.python, settings.python_prime) =
      std::tie(stored->env, stored->cwd, stored->user, stored->prime, stored->python, stored->python_prime);
}

}  // namespace

ClientTemplates::ClientTemplates(const sandboxes::Means& means) : means_(means) {
  for (const store::Record* record : means_.shelf.list(store::kTemplate))
    means_.pool.add_template(version_of(*record), record->owner);
}

Version ClientTemplates::version_of(const store::Record& record, std::optional<LoadedSnapshot> loaded) {
  const auto settings =
      std::make_shared<TemplateConfig>(TemplateConfig{.name = record.name, .backend = record.backend});
  settings->warm = record.warm;
  settings->warm_max = std::max(record.warm, record.warm_max);
  settings->spare = record.spare;
  settings->max = record.max;
  const auto obtain = [this, record, settings, loaded = std::move(loaded)](size_t /*pool*/,
                                                                           const Version::Cancelled& /*it is quick*/) {
    return load(record, settings, loaded);
  };
  return {{settings, record.isolation, record.built ? "built" : "promoted"}, obtain};
}

// The rest of the settings come with the entry, before any sandbox can use them.
io::Future<LoadedSnapshot> ClientTemplates::load(store::Record record, std::shared_ptr<TemplateConfig> settings,
                                                 std::optional<LoadedSnapshot> loaded) {
  if (loaded) {
    take_context(record, *settings);
    co_return *loaded;
  }
  const store::Entry entry = co_await means_.shelf.open(record);
  take_context(entry.record, *settings);
  co_return co_await means_.loader.load(entry, false, false);
}

std::shared_ptr<void> ClientTemplates::hold(const Owner& owner, const std::string& name) {
  const auto [place, is_free] = held_.emplace(owner, name);
  if (!is_free)
    throw Failure(Code::conflict, cat("template ", name, " is being made or deleted; wait for that to end"));
  return {nullptr, [this, place = place](void* /*none*/) { held_.erase(place); }};
}

void ClientTemplates::require_room(const Owner& owner, const std::string& name) const {
  means_.shelf.require_room(owner, store::kTemplate, name);
  if (means_.shelf.count(store::kTemplate) + means_.pool.retired_templates() < means_.config.checkpoints.templates)
    return;
  throw Failure(Code::no_space,
                "deleted templates count against checkpoints.templates until their sandboxes have ended; release "
                "those, or raise it");
}

std::shared_ptr<void> ClientTemplates::reserve(const Owner& owner, const std::string& name) {
  const auto pool = means_.pool.sources().lookup(owner, name);
  if (pool && !means_.pool.sources()[*pool].owner)
    throw Failure(Code::permission_denied, cat("template ", name, " is the daemon's own; choose another name"));
  if (!pool) require_room(owner, name);
  if (means_.config.quota_of(owner).templates == 0) refuse_over_quota("templates", "1", "1", "0");
  return hold(owner, name);
}

io::Future<bool> ClientTemplates::install(store::Entry entry, LoadedSnapshot loaded) {
  store::Record& record = entry.record;
  const auto pool = means_.pool.sources().lookup(record.owner, record.name);
  if (pool && means_.pool.sources()[*pool].owner) {
    record.id = means_.shelf.find(record.owner, store::kTemplate, record.name).id;
    co_await means_.shelf.replace(record, entry.manifest);
    means_.pool.replace_template(*pool, version_of(record, loaded));
    co_return true;
  }
  record.id = new_template_id();
  co_await means_.shelf.put(record, entry.manifest);
  means_.pool.add_template(version_of(record, loaded), record.owner);
  co_return false;
}

io::Future<store::Record> ClientTemplates::promote(Owner owner, protocol::Promote request) {
  const auto busy = means_.shelf.keep_open();
  const Registry& sources = means_.pool.sources();
  if (sources.lookup(owner, request.template_name))
    throw Failure(Code::conflict, cat("there is a template ", request.template_name, " already; choose another name"));
  const auto name = hold(owner, request.template_name);
  const store::Record checkpoint = means_.shelf.find(owner, store::kCheckpoint, request.checkpoint);
  const pool::PoolCounts home = means_.pool.counts(means_.pool.home_of(owner, checkpoint.template_name));
  const uint64_t max = request.max.value_or(home.sizes.max);
  const uint64_t warm = request.warm.value_or(std::min(kUsualWarm, max));
  if (max < 1 || max > home.sizes.max)
    throw Failure(Code::bad_request,
                  cat("field 'max' must be from 1 to ", home.sizes.max, ", which is that of template ", home.name));
  if (warm > max) throw Failure(Code::bad_request, cat("field 'warm' is more than the max of ", max, "; lower it"));
  require_room(owner, request.template_name);
  store::Entry entry = co_await means_.shelf.open(checkpoint);
  co_await means_.loader.load(entry, false);  // so that one that cannot be used is refused now

  store::Record& record = entry.record;
  record.id = new_template_id();
  record.kind = store::kTemplate;
  record.name = request.template_name;
  record.warm = record.warm_max = warm;
  record.spare = 0;
  record.built = false;
  record.max = max;
  record = co_await means_.shelf.put(record, entry.manifest);
  means_.pool.add_template(version_of(record), owner);
  co_return record;
}

io::Future<> ClientTemplates::remove(Owner owner, std::string name) {
  const auto held = hold(owner, name);
  const size_t pool = means_.pool.sources().find(owner, name);
  if (!means_.pool.sources()[pool].owner)
    throw Failure(Code::permission_denied,
                  cat("template ", name, " is the daemon's own; remove it from its configuration instead"));
  const std::string id = means_.shelf.find(owner, store::kTemplate, name).id;
  co_await means_.shelf.erase(id);
  means_.pool.retire_template(pool);
  co_return kOk;
}

}  // namespace sandpool::templates
