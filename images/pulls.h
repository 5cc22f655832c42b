// Gets an image from its registry, with skopeo in a jail. All of it blocks.
#pragma once

#include "config/image_name.h"
#include "images/cache.h"
#include "images/image_settings.h"
#include "jail/jail.h"

namespace sandpool::images {

/// A downloaded layer is kept for this long after its last use, for the next image on the same base.
inline constexpr Millis kLayersKeptFor = std::chrono::hours(1);

/// What one owner may pull, and as whom.
struct PullRights {
  /// It is the daemon's own user, so any registry will do, with that user's logins and settings.
  bool is_own_user = false;
  std::vector<std::string> registries;
  std::string auth_file;
};

struct PulledImage {
  struct Layer {
    Fd file;
    std::string digest;  ///< As a `Digester` gives it.
  };

  std::vector<Layer> layers;
  ImageSettings settings;
};

/// Throws `permission_denied`.
void require_may_pull(const PullRights& rights, const ImageName& name);

class Puller {
 public:
  /// Layers are kept in a folder of `root` that only this `scope` uses. An image may take `limit` bytes.
  Puller(const jail::Jail& jail, const std::string& root, const std::string& scope, PullRights rights, uint64_t limit);

  /// `work` is a folder that it may make and remove. Without `details`, the settings lack what only Docker's own
  /// format has, which takes another request.
  PulledImage pull(const ImageName& name, bool details, const std::string& work, const BuildControl& control) const;

 private:
  void run_skopeo(const ImageName& name, bool details, const std::string& work, const BuildControl& control) const;
  PulledImage::Layer keep(const Fd& downloaded, const std::string& digest) const;

  const jail::Jail& jail_;
  std::string folder_;
  PullRights rights_;
  uint64_t limit_;
};

/// Removes the layers under `root` that have not been used for `kLayersKeptFor`, and the oldest beyond `most` bytes. It
/// leaves those of an owner who is pulling.
void drop_old_layers(const std::string& root, uint64_t most);

}  // namespace sandpool::images
