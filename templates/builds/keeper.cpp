#include "templates/builds/keeper.h"

#include <algorithm>
#include <filesystem>

#include "store/manifest_writer.h"
#include "templates/snapshots.h"

namespace sandpool::templates {
namespace {

store::Pin put_in(store::Store& store, const store::BaseSnapshot& base, bool is_plain_debian, const store::Pin& lender,
                  const std::stop_token& stop) {
  store::ManifestWriter writer(store, store::ManifestWriter::Purpose::checkpoint);
  if (lender) writer.borrow_from(lender);
  for (const auto& [role, file] : base.files)
    role == store::kRootRole && !is_plain_debian ? writer.add_root(file, stop) : writer.add_file(role, file, stop);
  for (const auto& [name, file] : base.parts) store::read_file(writer, name, file);
  return writer.finish(base.hardware);
}

void require_within_quota(const std::string& root, std::optional<uint64_t> storage) {
  const uint64_t size = std::filesystem::file_size(root);
  if (size <= storage.value_or(size)) return;
  throw Failure(Code::quota_exceeded, cat("its files alone take ", format_size(size),
                                          ", which is more than your quota of storage; make it smaller, or have the "
                                          "operator raise quota.storage for you"));
}

}  // namespace

Keeper::OfOwner& Keeper::of(const Owner& owner) {
  const std::lock_guard lock(mutex_);
  return owners_[owner];
}

store::Pin Keeper::open_if_sound(const store::Record& record) const {
  try {
    const store::Pin manifest = store_.open(record.id).manifest;
    for (const store::Blob& file : manifest->files) store_.blobs().check_file(file);
    store_.blobs().check_pages(*manifest);
    store_.blobs().require_undamaged(*manifest);
    return manifest;
  } catch (const Failure&) {
    return nullptr;  // it would only have saved time and room
  }
}

// The one with the most layers in common, and of those the latest. With none in common, its memory is still much alike.
store::Pin Keeper::likeliest(const store::Record& record, const std::vector<store::Record>& others,
                             OfOwner& own) const {
  std::erase_if(own.latest, [](const auto& one) { return one.second.expired(); });
  const auto likeness = [&](const store::Record& other) {
    return std::pair(std::ranges::mismatch(record.layers, other.layers).in1, other.backend == record.backend);
  };
  const store::Record* best = nullptr;
  store::Pin manifest;
  const auto consider = [&](const store::Record& other, const store::Pin& pinned) {
    if (!other.built || (best != nullptr && likeness(other) < likeness(*best))) return;
    best = &other;
    manifest = pinned;
  };
  for (const store::Record& other : others) consider(other, nullptr);
  for (const auto& [other, pinned] : own.latest) consider(other, pinned.lock());
  return manifest || best == nullptr ? manifest : open_if_sound(*best);
}

store::Pin Keeper::keep(const Builder& built, const TemplateConfig& settings, store::Record& record,
                        const std::vector<store::Record>& others, const std::function<bool()>& make_room) {
  const BuildSite& site = built.site();
  record.layers = built.root().digests();
  record.build_key = images::digest(snapshot_inputs(site.debian, built.root().key(), settings, site.backend));
  for (const store::Record& other : others) {
    if (other.build_key != record.build_key || site.recipe.fresh) continue;
    if (store::Pin same = open_if_sound(other)) return same;
  }

  const io::OwnedFolder work(site.new_path());
  const std::string root = (built.is_plain_debian() ? site.debian.folder : work.path()) + "/root.erofs";
  if (!built.is_plain_debian()) {
    built.root().pack(work.path());
    require_within_quota(root, site.recipe.storage);
  }
  boot_and_save(site.debian, root, settings, site.backend, work.path(), site.control);
  const store::BaseSnapshot base = open_snapshot(site.debian, root, settings, site.backend, work.path());

  site.control.progress("storing the template");
  OfOwner& own = of(record.owner);
  const std::lock_guard lock(own.storing);
  while (true) {
    try {
      const store::Pin lender = likeliest(record, others, own);  // afresh, as it may be what makes room
      store::Pin manifest = put_in(store_, base, built.is_plain_debian(), lender, site.control.stop);
      own.latest.emplace_back(record, manifest);
      return manifest;
    } catch (const Failure& failure) {
      if (failure.error().code != Code::no_space || !make_room()) throw;
    }
  }
}

}  // namespace sandpool::templates
