#include "config/quotas.h"

#include "core/error.h"
#include "core/text.h"

namespace sandpool {

void refuse_over_quota(std::string_view key, const std::string& held, const std::string& wanted,
                       const std::string& most) {
  throw Failure(Code::quota_exceeded,
                cat("your quota of ", key, " is ", most, ", and you have ", held, " and ask for ", wanted,
                    " more; hold or ask for less, or have the operator raise quota.", key, " for you"));
}

void QuotaCounter::require_room(const Owner& owner, uint64_t count) const {
  const uint32_t most = config_.quota_of(owner).*limit_;
  const auto found = held_->find(owner);
  const uint64_t held = found != held_->end() ? found->second : 0;
  if (most != Quota::kNone && held + count > most) refuse_over_quota(key_, cat(held), cat(count), cat(most));
}

std::vector<QuotaCounter::Permit> QuotaCounter::take_many(const Owner& owner, uint64_t count) {
  require_room(owner, count);
  std::vector<Permit> taken(count);
  for (Permit& permit : taken) permit = add(owner);
  return taken;
}

QuotaCounter::Permit QuotaCounter::add(const Owner& owner) {
  ++(*held_)[owner];
  return {held_.get(), [held = held_, owner](void* /*the same*/) {
            if (--held->at(owner) == 0) held->erase(owner);
          }};
}

QuotaCounter::Permit MemoryQuota::take(const Owner& owner, uint64_t bytes, uint64_t freed) {
  if (const std::optional<uint64_t> most = config_.quota_of(owner).memory) {
    const uint64_t held = held_->contains(owner) ? held_->at(owner) : 0;
    if (held + bytes > *most + freed)
      refuse_over_quota("memory", format_size(held), format_size(bytes), format_size(*most));
  }
  return add(owner, bytes);
}

QuotaCounter::Permit MemoryQuota::add(const Owner& owner, uint64_t bytes) {
  (*held_)[owner] += bytes;
  return {held_.get(), [held = held_, owner, bytes](void* /*the same*/) {
            if (((*held)[owner] -= bytes) == 0) held->erase(owner);
          }};
}

std::optional<Error> WorkLimit::why_full(const Owner& owner) const {
  const size_t own = under_way_.count(owner);
  if (own < most_ / 2 && under_way_.size() < most_) return {};
  return Error{Code::overloaded,
               cat(own == most_ / 2 ? own : most_, " ", what_, " are under way; wait for one to end")};
}

std::shared_ptr<void> WorkLimit::take(const Owner& owner) {
  if (const auto why = why_full(owner)) throw Failure(*why);
  return {nullptr, [this, entry = under_way_.insert(owner)](void* /*none*/) { under_way_.erase(entry); }};
}

}  // namespace sandpool
