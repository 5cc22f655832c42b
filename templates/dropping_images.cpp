// The part of the clients' templates that deletes those made of images when their room is needed.
#include <algorithm>

#include "core/logs/log.h"
#include "templates/client_templates.h"

namespace sandpool::templates {
namespace {

constexpr Millis kLookAtStoreEvery{1000};
/// Beyond this share of the store, images make way before a checkpoint could find it full.
constexpr uint64_t kCrowdedPercent = 80;
/// For the machines of one that was awake to end, and let go of its pages.
constexpr Millis kLettingGo{1500};

}  // namespace

std::vector<std::shared_ptr<Template>> ClientTemplates::idle_images(const Owner* owner) const {
  std::vector<std::shared_ptr<Template>> idle;
  for (const auto& one : registry_.all()) {
    if (one->image.empty() || (owner != nullptr && one->owner != *owner)) continue;
    if (!registry_.is_in_use(*one) && !one->building && !held_.contains({one->owner.value(), one->name()}))
      idle.push_back(one);
  }
  std::ranges::sort(idle, {}, &Template::last_used);
  return idle;
}

// It leaves the registry first, so that nobody acquires it while its entry goes.
io::Task<bool> ClientTemplates::drop_image(std::optional<Owner> owner) {
  co_await io::RunToEnd();
  const auto idle = idle_images(owner ? &*owner : nullptr);
  if (idle.empty()) co_return false;
  const std::shared_ptr<Template>& oldest = idle.front();
  const bool was_awake = oldest->loaded.has_value();
  log::info("dropping an image to make room", {{"template", oldest->name()}});
  const std::string id = store_.find(oldest->owner.value(), store::kTemplate, oldest->name()).id;
  registry_.retire(oldest);
  co_await store_.erase(id);
  if (was_awake) co_await io::sleep(loop_, kLettingGo);
  co_return true;
}

void ClientTemplates::drop_images_then(std::function<void(bool)> done) { tasks_.spawn(drop_images(std::move(done))); }

// Each try at storing a large root takes seconds, so a quarter of them go at once.
io::Task<> ClientTemplates::drop_images(std::function<void(bool)> done) {
  bool has_dropped = false;
  for (size_t left = idle_images(nullptr).size() / 4 + 1; left > 0; --left) {
    Result<bool> dropped = co_await drop_image(std::nullopt).result();
    has_dropped = has_dropped || (dropped.ok() && dropped.value());
  }
  done(has_dropped);
}

io::Task<> ClientTemplates::make_room_for_template(Owner owner) {
  while (true) {
    const bool is_at_quota = store_.list(store::kTemplate, &owner).size() >= config_.quota_of(owner).templates;
    if (!is_at_quota && store_.count(store::kTemplate) + registry_.count_retired() < config_.checkpoints.templates)
      co_return;
    const std::optional<Owner> whose = is_at_quota ? std::optional(owner) : std::nullopt;
    const bool dropped = co_await drop_image(whose);
    if (!dropped) co_return;
  }
}

io::Task<> ClientTemplates::keep_room_in_store() {
  while (true) {
    co_await io::sleep(loop_, kLookAtStoreEvery);
    if (store_.blocking().usage().bytes <= config_.checkpoints.quota / 100 * kCrowdedPercent) continue;
    const auto idle = idle_images(nullptr);
    if (!idle.empty() && idle.front()->wake) co_await drop_image(std::nullopt).result();
  }
}

}  // namespace sandpool::templates
