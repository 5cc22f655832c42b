// Getting an OCI image's layers and settings, through skopeo. It runs as the user, with the user's logins.
#pragma once

#include <functional>

#include "core/fd.h"
#include "protocol/fields.h"

namespace sandpool::cli {

struct Image {
  std::vector<Fd> layers;
  protocol::StringMap env;
  std::string cwd;
  std::string user;
};

/// From a registry, or else from `file`, in which `name` picks one of several. Layers that were fetched before are not
/// fetched again. Throws Failure.
Image get_image(const std::string& name, const std::string& file,
                const std::function<void(std::string_view)>& progress);

}  // namespace sandpool::cli
