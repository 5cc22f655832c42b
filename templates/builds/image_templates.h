// The templates that acquires make of images: one build for all who ask at once, and dropping them to make room.
#pragma once

#include "templates/builds/builds.h"

namespace sandpool::templates {

/// The same for the same image, and unlike any other's.
std::string template_name_for(const ImageName& image);

class ImageTemplates {
 public:
  /// For each owner. Their builds take turns.
  static constexpr size_t kMostAwaited = 1024;

  ImageTemplates(io::Loop& loop, const Config& config, const Registry& registry, Builds& builds);

  /// Null if it has not been made.
  std::shared_ptr<Template> lookup(const Owner& owner, const std::string& image) const;
  /// If this is cancelled, a build that has begun goes on.
  io::Task<std::shared_ptr<Template>> obtain(Owner owner, std::string image, std::optional<Millis> wait);
  io::Task<> close() { return tasks_.close({Code::shutting_down, "the daemon is shutting down"}); }

 private:
  using Key = std::pair<Owner, std::string>;
  struct Awaited {
    io::Condition<> done;
    size_t callers = 0;
  };

  io::Task<> build(Key key, Recipe recipe);

  io::Loop& loop_;
  const Config& config_;
  const Registry& registry_;
  Builds& builds_;
  std::map<Key, std::shared_ptr<Awaited>> awaited_;
  io::Gate tasks_;
};

}  // namespace sandpool::templates
