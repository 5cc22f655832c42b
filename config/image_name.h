// The name of a container image: [REGISTRY/]REPOSITORY[:TAG][@DIGEST].
#pragma once

#include <string>

namespace sandpool {

/// Stands for the registry of the names that have none.
inline constexpr std::string_view kDefaultRegistry = "default";

struct ImageName {
  /// Throws `bad_request`.
  explicit ImageName(std::string_view text);

  /// With the tag `latest` if it had none. As in Docker, a digest takes the place of any tag.
  std::string whole;
  std::string registry;

  bool is_on_loopback() const;
};

}  // namespace sandpool
