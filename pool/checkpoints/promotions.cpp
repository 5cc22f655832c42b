#include "pool/checkpoints/promotions.h"

#include "core/text.h"

namespace sandpool::pool {
namespace {

constexpr uint64_t kUsualWarm = 2;

}  // namespace

Promotions::Promotions(const Means& means) : means_(means) {
  for (const store::Record* record : means_.shelf.list(store::kTemplate)) add_pool(*record);
}

void Promotions::add_pool(const store::Record& record) {
  const auto settings =
      std::make_shared<TemplateConfig>(TemplateConfig{.name = record.name, .backend = record.backend});
  settings->warm = settings->warm_max = record.warm;
  settings->max = record.max;
  settings->spare = 0;
  means_.pool.add_template({.settings = settings,
                            .isolation = record.isolation,
                            .owner = record.owner,
                            .obtain = [this, record, settings](size_t /*pool*/) { return load(record, settings); }});
}

// The rest of the settings come with the entry, before any sandbox can use them.
io::Future<Template> Promotions::load(store::Record record, std::shared_ptr<TemplateConfig> settings) {
  const store::Entry entry = co_await means_.shelf.open(record);
  const std::shared_ptr<TemplateConfig> stored = settings_of(entry.record, true);
  settings->env = stored->env;
  settings->cwd = stored->cwd;
  settings->user = stored->user;
  settings->prime = stored->prime;
  co_return co_await means_.loader.load(entry, false, false);
}

io::Future<store::Record> Promotions::promote(Owner owner, protocol::Promote request) {
  const auto busy = means_.shelf.keep_open();
  const Sources& sources = means_.pool.sources();
  if (sources.lookup(owner, request.template_name))
    throw Failure(Code::conflict, cat("there is a template ", request.template_name, " already; choose another name"));
  const store::Record checkpoint = means_.shelf.find(owner, store::kCheckpoint, request.checkpoint);
  const TemplateConfig& home = *sources[means_.pool.home_of(owner, checkpoint.template_name)].settings;
  const uint64_t max = request.max.value_or(home.max);
  const uint64_t warm = request.warm.value_or(std::min(kUsualWarm, max));
  if (max < 1 || max > home.max)
    throw Failure(Code::bad_request,
                  cat("field 'max' must be from 1 to ", home.max, ", which is that of template ", home.name));
  if (warm > max) throw Failure(Code::bad_request, cat("field 'warm' is more than the max of ", max, "; lower it"));
  means_.shelf.require_room(owner, store::kTemplate, request.template_name);
  if (means_.shelf.count(store::kTemplate) + means_.pool.retired_templates() >= means_.config.checkpoints.templates) {
    throw Failure(Code::no_space,
                  "deleted templates count against checkpoints.templates until their sandboxes have ended; release "
                  "those, or raise it");
  }
  store::Entry entry = co_await means_.shelf.open(checkpoint);
  co_await means_.loader.load(entry, false);  // so that one that cannot be used is refused now

  store::Record& record = entry.record;
  record.id = cat("tp-", hex(random_bytes(12)));
  record.kind = store::kTemplate;
  record.name = request.template_name;
  record.warm = warm;
  record.max = max;
  record = co_await means_.shelf.put(record, entry.manifest);
  add_pool(record);
  co_return record;
}

io::Future<> Promotions::remove(Owner owner, std::string name) {
  const size_t pool = means_.pool.sources().find(owner, name);
  if (!means_.pool.sources()[pool].owner)
    throw Failure(Code::permission_denied,
                  cat("template ", name, " is the daemon's own; remove it from its configuration instead"));
  const std::string id = means_.shelf.find(owner, store::kTemplate, name).id;
  co_await means_.shelf.erase(id);
  means_.pool.retire_template(pool);
  co_return kOk;
}

}  // namespace sandpool::pool
