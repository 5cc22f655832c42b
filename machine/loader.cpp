#include "machine/loader.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "core/logs/log.h"
#include "machine/blocking_machine.h"
#include "store/manifest_writer.h"
#include "vmm/clone_files.h"

namespace sandpool::machine {
namespace {

constexpr size_t kLoaders = 4;

uint64_t data_in(const store::Part& part) {
  uint64_t pages = 0;
  for (const store::Run& run : part.runs) pages += run.count;
  return pages * kPageSize;
}

uint64_t data_in(const store::Manifest& manifest) {
  uint64_t bytes = 0;
  for (const store::Part& part : manifest.parts) bytes += part.name != store::kRootRole ? data_in(part) : 0;
  return bytes;
}

const store::Part* disk_of(const store::Manifest& manifest) { return manifest.part(store::kScratchFile); }

}  // namespace

Loader::Loader(io::Loop& loop, const Config& config, const vmm::Choices& backends, store::AsyncStore& store,
               std::string folder)
    : loop_(loop),
      config_(config),
      store_(store),
      folder_(std::move(folder)),
      tasks_(loop),
      disposer_(new Disposer{{}, &workers_}),
      workers_(loop, kLoaders) {
  for (const vmm::Choice& choice : backends) backends_.emplace(choice.backend->name(), choice.backend);
}

Loader::~Loader() {
  stopping_.request_stop();
  const std::lock_guard lock(disposer_->mutex);
  disposer_->workers = nullptr;
}

io::Task<LoadedSnapshot> Loader::load(store::Entry entry, bool from_disk, bool keep) {
  // What is ready counts only while the files that it came from are as they were, so damage never goes unmentioned.
  const std::string key = cat(entry.manifest->id, from_disk ? " disk " : " ", entry.stamp);
  const auto [found, is_new] = cache_.try_emplace(key, Cached{io::Condition<LoadedSnapshot>(loop_)});
  Cached& cached = found->second;
  cached.used = Clock::now();
  if (cached.loaded) co_return *cached.loaded;
  if (is_new) {
    cached.id = keep ? entry.record.id : "";
    cached.bytes = data_in(*entry.manifest);
    tasks_.spawn(load_into_cache(key, entry.manifest, from_disk));
  }
  Result<LoadedSnapshot> loaded = co_await cached.ready.wait().result();
  if (!loaded.ok()) refuse(entry.record, loaded.error());
  co_return std::move(loaded.value());
}

// It is a task of its own, as several callers may wait for it and any of them may leave.
io::Task<> Loader::load_into_cache(std::string key, store::Pin manifest, bool from_disk) {
  co_await io::RunToEnd();
  ++loading_;
  Result<LoadedSnapshot> result =
      co_await workers_.run([&] { return unpack(from_disk ? boot(manifest) : manifest); }).result();
  Cached& cached = cache_.at(key);
  cached.ready.notify_all(result);
  if (result.ok()) {
    cached.loaded = result.value();
    origins_.push_back(result.value().origin);
  }
  if (!result.ok() || cached.id.empty()) cache_.erase(key);
  evict();
  if (--loading_ == 0 && next_prefetch_) prefetch(*std::exchange(next_prefetch_, std::nullopt));
}

void Loader::prefetch(const store::Record& record) {
  if (stopping_.stop_requested()) return;
  loading_ > 0 ? void(next_prefetch_ = record) : tasks_.spawn(open_and_load(record));
}

io::Task<> Loader::open_and_load(store::Record record) {
  const store::Entry entry = co_await store_.open(record);
  if (stopping_.stop_requested() || data_in(*entry.manifest) > config_.checkpoints.cache / 2) co_return;
  const Result<LoadedSnapshot> loaded = co_await load(entry, false).result();
  if (!loaded.ok()) log::warning("cannot get a checkpoint ready", {{"error", loaded.error().message}});
}

std::shared_ptr<const Origin> Loader::take_over(Origin origin) {
  const store::Traits& traits = origin.hardware().traits;
  origin.backend = backend_named(traits.backend);
  if (origin.backend->isolation() != traits.isolation) {
    throw Failure(Code::unsupported, cat("it has the isolation ", traits.isolation, ", and ", traits.backend,
                                         " is now set up for ", origin.backend->isolation()));
  }
  const auto shared = std::make_shared<const Origin>(std::move(origin));
  origins_.push_back(shared);
  return shared;
}

void Loader::forget(const std::string& id) {
  if (next_prefetch_ && next_prefetch_->id == id) next_prefetch_.reset();
  for (auto& [key, cached] : cache_) {
    if (cached.id == id) cached.id.clear();
  }
  evict();
}

void Loader::stop() {
  stopping_.request_stop();
  next_prefetch_.reset();
}

void Loader::evict() {
  std::vector<std::pair<TimePoint, std::string>> newest_first;
  for (const auto& [key, cached] : cache_) {
    if (cached.loaded) newest_first.emplace_back(cached.used, key);
  }
  std::ranges::sort(newest_first, std::greater());
  uint64_t room = config_.checkpoints.cache;
  for (const auto& [used, key] : newest_first) {
    const Cached& cached = cache_.at(key);
    // One that was deleted while it was being opened is caught here.
    const bool wanted = !store_.if_kept(cached.id).empty() && elapsed(used) < kKeptFor && cached.bytes <= room;
    wanted ? void(room -= cached.bytes) : void(cache_.erase(key));
  }
}

uint64_t Loader::tidy() {
  evict();
  std::erase_if(origins_, [](const auto& origin) { return origin.expired(); });
  shared_bytes_ = 0;
  for (const auto& origin : origins_) {
    if (const auto live = origin.lock()) shared_bytes_ += live->shared_bytes;
  }
  return shared_bytes_;
}

std::shared_ptr<const vmm::Backend> Loader::backend_named(const std::string& name) {
  const std::lock_guard lock(backends_mutex_);
  if (!backends_.contains(name)) backends_.emplace(name, vmm::choose_backend(config_, name).backend);
  if (!vmm::is_allowed(config_, *backends_.at(name))) {
    throw Failure(Code::unsupported, cat("it would have the isolation ", backends_.at(name)->isolation(),
                                         " here, which require_isolation does not list"));
  }
  return backends_.at(name);
}

Fd Loader::unpack_part(const store::Manifest& manifest, const store::Part& part, bool in_memory) {
  const std::string where = in_memory ? "its memory" : folder_;
  Fd file = in_memory ? io::memory_file(part.name) : io::nameless_file(folder_);
  check(ftruncate(file.get(), static_cast<off_t>(part.size)), "cannot write", where);
  store_.blocking().blobs().read(
      manifest, part, [&](uint64_t offset, std::string_view pages) { write_at(file, offset, pages, where); });
  if (in_memory) io::seal(file);
  return file;
}

template <class T>
std::shared_ptr<const T> Loader::ending_on_worker(std::shared_ptr<const T> object) const {
  const T* same = object.get();
  auto dispose = [object = std::move(object), disposer = disposer_](const T* /*the same*/) mutable {
    const std::lock_guard lock(disposer->mutex);
    if (disposer->workers != nullptr) disposer->workers->post([last = std::move(object)] {});
    object.reset();
  };
  return {same, std::move(dispose)};
}

std::shared_ptr<const Fd> Loader::unpack_root(const store::Manifest& manifest) {
  std::unique_lock lock(roots_mutex_);
  std::erase_if(roots_, [](const auto& one) { return one.second.expired(); });
  std::shared_ptr<Root> root = roots_[manifest.root_id].lock();
  if (!root) roots_[manifest.root_id] = root = std::make_shared<Root>();
  lock = std::unique_lock(root->unpacking, std::defer_lock);
  lock.lock();
  if (!root->file) {
    const auto file = std::make_shared<const Fd>(unpack_part(manifest, *manifest.part(store::kRootRole), false));
    check(fchmod(file->get(), jail::kSharedMode), "cannot protect a root in", folder_);
    root->file = ending_on_worker(file);
  }
  return {root, root->file.get()};
}

vmm::MachineSpec Loader::spec_of(const store::Manifest& manifest, std::shared_ptr<const Fd>& root) {
  store::Blobs& blobs = store_.blocking().blobs();
  const store::Hardware& hardware = manifest.hardware;
  if (manifest.part(store::kRootRole) != nullptr) root = unpack_root(manifest);
  vmm::MachineSpec spec{static_cast<uint32_t>(hardware.vcpus), hardware.memory, hardware.disk,
                        root ? io::fd_path(root->get()) : blobs.check_file(manifest, store::kRootRole)};
  spec.volume_disks = hardware.volume_disks;
  if (const store::Blob* workspace = manifest.file(store::kWorkspaceRole))
    spec.workspace = blobs.check_file(*workspace);
  return spec;
}

vmm::MachineSpec Loader::spec_to_boot(const store::Manifest& manifest, std::shared_ptr<const Fd>& root) {
  vmm::MachineSpec spec = spec_of(manifest, root);
  spec.agent = libexec_path("sandpool-agent");
  if (disk_of(manifest) == nullptr) return spec;
  spec.kernel = store_.blocking().blobs().check_file(manifest, store::kKernelRole);
  spec.initramfs = store_.blocking().blobs().check_file(manifest, store::kInitramfsRole);
  return spec;
}

LoadedSnapshot Loader::unpack(const store::Pin& manifest) {
  Origin origin{.manifest = manifest, .manifest_file = io::memory_file("manifest")};
  write_at(origin.manifest_file, 0, store::encode(*manifest), "a manifest");
  std::string misfit;
  try {
    origin.backend = backend_named(manifest->hardware.traits.backend);
    misfit = store::misfit(manifest->hardware.traits, origin.backend->traits());
  } catch (const Failure& failure) {
    misfit = cat("it was saved on ", printable(manifest->hardware.traits.backend), ", and ", failure.what());
  }
  if (!misfit.empty()) {
    throw Failure(Code::incompatible,
                  cat("its memory cannot be restored here, as ", misfit, ". ",
                      disk_of(*manifest) != nullptr
                          ? "To boot from its disk, with its files but not its processes, start a sandbox with "
                            "`from_disk` (--from-disk)"
                          : "Its files are part of its memory, so it needs a host like the one that saved it"));
  }
  const vmm::MachineSpec spec = spec_of(*manifest, origin.root);
  store::Parts parts;
  for (const store::Part& part : manifest->parts) {
    if (part.name == store::kRootRole) continue;
    const bool in_memory = origin.backend->keeps_in_memory(part.name);
    parts[part.name] = unpack_part(*manifest, part, in_memory);
    origin.shared_bytes += in_memory ? data_in(part) : 0;
  }
  auto snapshot = origin.backend->load(spec, std::move(parts));
  return {ending_on_worker(std::move(snapshot)), std::make_shared<Origin>(std::move(origin))};
}

void Loader::try_out(const store::Pin& manifest) {
  const LoadedSnapshot saved = unpack(manifest);
  BlockingMachine guest(*saved.snapshot, cat(folder_, "/", new_sandbox_id()),
                        {});  // a daemon that is stopping needs this too
  try {
    guest.start();
  } catch (const Failure& failure) {
    if (failure.error().code != Code::template_failed) throw;
    throw Failure(Code::conflict, cat("the sandbox was not saved, as its back end could not restore it. Close any "
                                      "socket that is in a multicast group, and try again. The cause: ",
                                      failure.what()));
  }
}

// The booted guest is saved and cloned like any other, so that it can be checkpointed like any other.
store::Pin Loader::boot(const store::Pin& manifest) {
  const store::Part* disk = disk_of(*manifest);
  if (disk == nullptr)
    throw Failure(Code::unsupported, "its files are part of its memory, so it has no disk to boot from");
  std::shared_ptr<const vmm::Backend> backend;
  try {
    backend = backend_named(manifest->hardware.traits.backend);
  } catch (const Failure& failure) {
    backend = backend_named(config_.backend);
    if (!backend->has_own_kernel()) {
      throw Failure(Code::unsupported, cat(backend->name(), " boots no disks, and as for ",
                                           printable(manifest->hardware.traits.backend), ", ", failure.what()));
    }
  }
  const Fd scratch = unpack_part(*manifest, *disk, false);
  std::shared_ptr<const Fd> root;
  vmm::MachineSpec spec = spec_to_boot(*manifest, root);
  spec.scratch = io::fd_path(scratch.get());
  const io::OwnedFolder parts(cat(folder_, "/", new_sandbox_id()));
  {
    BlockingMachine guest(*backend, spec, cat(folder_, "/", new_sandbox_id()), stopping_.get_token());
    guest.start();
    guest.save(parts.path());
  }

  store::ManifestWriter writer(store_.blocking(), store::ManifestWriter::Purpose::checkpoint, manifest);
  writer.drop_all();
  for (const auto& [name, file] : vmm::open_parts(parts.path())) store::read_file(writer, name, file);
  return writer.finish(vmm::hardware_of(spec, *backend));
}

}  // namespace sandpool::machine
