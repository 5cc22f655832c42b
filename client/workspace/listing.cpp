#include "client/workspace/listing.h"

#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool {

std::string stamp_of(const struct stat& status) {
  if (S_ISDIR(status.st_mode)) return cat(status.st_mode);
  return cat(status.st_mode, " ", status.st_ino, " ", status.st_size, " ", status.st_mtime, " ",
             status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec);
}

void append_entry(std::string& encoded, std::string_view key, std::string_view value) {
  encoded.append(key).append(1, '\0').append(value).append(1, '\0');
}

Listing parse_listing(std::string_view encoded) {
  Listing listing;
  if (!encoded.starts_with(protocol::kWorkspaceListingVersion)) return listing;
  const auto fields = split(encoded.substr(protocol::kWorkspaceListingVersion.size()), '\0');
  listing.reserve(fields.size() / 2);
  for (size_t at = 0; at + 1 < fields.size(); at += 2) listing.emplace(fields[at], fields[at + 1]);
  return listing;
}

std::string value_in(const Listing& listing, const std::string& key) {
  const auto found = listing.find(key);
  return found != listing.end() ? found->second : "";
}

}  // namespace sandpool
