#include "templates/other_sizes.h"

#include "core/text.h"
#include "store/manifest_writer.h"
#include "store/settings.h"
#include "templates/configured.h"
#include "templates/snapshots.h"
#include "vmm/clone_files.h"

namespace sandpool::templates {
namespace {

constexpr Millis kTidySizesEvery{1000};

}  // namespace

OtherSizes::OtherSizes(io::Loop& loop, const Config& config, const Registry& registry, store::AsyncStore& store,
                       machine::Loader& loader, std::string folder)
    : config_(config),
      registry_(registry),
      store_(store),
      loader_(loader),
      folder_(std::move(folder)),
      loop_(loop),
      boots_(loop, kBootedAtOnce),
      ticker_(loop),
      workers_(loop, kBootedAtOnce),
      tasks_(loop) {}

io::Task<machine::LoadedSnapshot> OtherSizes::obtain(Owner owner, std::shared_ptr<const Template> of,
                                                     std::shared_ptr<const machine::Origin> usual, Wanted wanted,
                                                     std::optional<Millis> wait) {
  const Key key{usual->id(), wanted};
  const auto is_owners = [&](const auto& one) { return one.second.loader == owner; };
  if (!kept_.contains(key) && std::ranges::count_if(kept_, is_owners) == kMostAwaited)
    throw Failure(Code::overloaded, cat(kMostAwaited, " of your sizes wait to be booted; ask for fewer at once"));
  Kept& kept = kept_.try_emplace(key, Kept{io::Condition<machine::LoadedSnapshot>(loop_)}).first->second;
  kept.used = Clock::now();
  if (kept.loaded) co_return *kept.loaded;
  const std::shared_ptr<void> caller = kept.callers;
  const io::Task<machine::LoadedSnapshot> ready = kept.ready.wait();
  if (!kept.loader) tasks_.spawn(load(kept.loader.emplace(owner), of, key));
  const std::string late = cat("template ", of->name(), " is not ready at that size yet; try again, or wait longer");
  const io::Task<machine::LoadedSnapshot> waited = wait ? io::with_timeout(loop_, ready, *wait, late) : ready;
  co_return co_await waited;
}

io::Task<> OtherSizes::load(Owner owner, std::shared_ptr<const Template> of, Key key) {
  Kept& kept = kept_.at(key);
  Result<machine::LoadedSnapshot> loaded = Error{Code::cancelled, "nobody waits for it"};
  try {
    const io::Permit turn = co_await boots_.acquire(owner);
    if (kept.callers.use_count() == 1) throw Failure(loaded.error());
    const io::Task<machine::LoadedSnapshot> loading =
        of->owner ? load_built(*of, key.second, kept) : load_configured(*of, key.second);
    kept.loaded = co_await loading;
    loaded = *kept.loaded;
  } catch (const Failure& failure) {
    loaded = Error{failure.error().code, cat("template ", of->name(), " did not start at that size: ", failure.what())};
  }
  kept.loader.reset();
  kept.used = Clock::now();
  kept.ready.notify_all(loaded);
  if (!loaded.ok()) kept_.erase(key);
  tidy();
}

io::Task<machine::LoadedSnapshot> OtherSizes::load_configured(const Template& of, Wanted wanted) {
  const auto written = std::ranges::find(config_.templates, of.name(), &TemplateConfig::name);
  if (written == config_.templates.end()) throw Failure(Code::not_found, "it has been removed");
  const auto backend = registry_.backends().at(written - config_.templates.begin()).backend;
  Recipe recipe = configured_recipe(config_, *written);
  recipe.settings.vcpus = wanted.size.vcpus;
  std::tie(recipe.settings.memory, recipe.settings.disk, recipe.settings.volume_disks) =
      std::tie(wanted.size.memory, wanted.size.disk, wanted.volume_disks);
  recipe.is_other_size = true;
  co_return co_await workers_.run(
      [&](const std::stop_token& stop) { return prepare_template(config_, recipe, backend, {stop}); });
}

// It has the root, the kernel and the agent of the template itself.
io::Task<machine::LoadedSnapshot> OtherSizes::load_built(const Template& of, Wanted wanted, Kept& kept) {
  if (!kept.entry) {
    store::Entry entry = co_await store_.open(store_.find(of.owner.value(), store::kTemplate, of.name()));
    if (!entry.record.context.boot) {
      throw Failure(Code::unsupported, entry.record.built ? "an older sandpool built it; build it again"
                                                          : "it is a checkpoint, whose hardware cannot change; "
                                                            "promote one of that size");
    }
    const auto backend = loader_.backend_named(entry.record.backend);
    entry.manifest = co_await workers_.run([&](const std::stop_token& stop) {
      std::shared_ptr<const Fd> root;
      vmm::MachineSpec spec = loader_.spec_to_boot(*entry.manifest, root);
      spec.vcpus = wanted.size.vcpus;
      std::tie(spec.memory, spec.disk, spec.volume_disks) =
          std::tie(wanted.size.memory, wanted.size.disk, wanted.volume_disks);
      const io::OwnedFolder work(cat(folder_, "/", new_sandbox_id()));
      const store::Parts parts =
          boot_and_save(*backend, spec, *store::settings_of(entry.record, false), work.path(), {stop});
      store::ManifestWriter writer(store_.blocking(), store::ManifestWriter::Purpose::checkpoint, entry.manifest);
      writer.drop_all();
      for (const auto& [name, file] : parts) store::read_file(writer, name, file);
      return writer.finish(vmm::hardware_of(spec, *backend));
    });
    co_await store_.claim(entry.record.owner, entry.manifest);
    kept.entry = entry;
  }
  co_return co_await loader_.load(*kept.entry, false, false);
}

// Closing a snapshot's files would hold the loop up.
void OtherSizes::tidy() {
  std::multimap<TimePoint, Key, std::greater<>> latest_first;
  for (const auto& [key, kept] : kept_) {
    if (!kept.loader) latest_first.emplace(kept.used, key);
  }
  size_t count = 0;
  for (const auto& [used, key] : latest_first) {
    Kept& kept = kept_.at(key);
    const bool stays = ++count <= kMostKept && (!kept.entry || store_.is_current(kept.entry->record));
    if (kept.loaded && (!stays || count > kMostLoaded || elapsed(used) >= config_.limits.sleep_after))
      workers_.post([last = std::exchange(kept.loaded, std::nullopt)] {});
    if (!stays || (!kept.loaded && !kept.entry)) kept_.erase(key);
  }
  if (!kept_.empty()) ticker_.after(kTidySizesEvery, [this] { tidy(); });
}

}  // namespace sandpool::templates
