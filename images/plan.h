// What a build has to do to make a root file system, with every variable filled in.
#pragma once

#include <variant>

#include "images/image_settings.h"

namespace sandpool::images {

/// Some files of the build's context, or of a stage.
struct Selection {
  std::optional<size_t> stage;
  protocol::Strings paths;  ///< They may have wildcards.
  bool unpacks = false;     ///< A tar archive among them stands for its contents.
  /// In place of all that: one file, named by the only path.
  std::optional<std::string> text;
  bool keeps_times = true;
};

struct CopyStep {
  std::vector<Selection> sources;
  std::string to;     ///< Absolute. A slash at its end makes it a folder.
  std::string owner;  ///< Empty keeps the owners.
  std::string mode;   ///< In octal. Empty keeps the modes.
};

struct FolderStep {
  std::string path;
  std::string owner;
};

struct RunStep {
  /// What the command sees at that path, and what it leaves there is not kept.
  struct Mount {
    std::string path;
    std::optional<Selection> files;  ///< Otherwise an empty folder.
    std::string owner = "0";
    std::string mode;
  };

  protocol::Strings argv;
  protocol::StringMap env;
  std::string cwd;
  std::string user;
  std::vector<Mount> mounts;
  /// Otherwise those of the whole build.
  std::optional<protocol::Strings> network;
  std::optional<Millis> timeout;
  bool is_cached = true;
  bool is_offline = false;  ///< It has --network=none.
};

struct Step {
  std::string title;
  std::variant<RunStep, CopyStep, FolderStep> work;
};

/// It starts from an earlier stage, from an image, from sandpool's Debian, or else empty.
struct Stage {
  std::optional<size_t> parent;
  std::string image;
  bool on_debian = false;
  std::vector<Step> steps;
  ImageSettings settings;
};

struct Plan {
  /// Each comes after those that it needs, and the last is the result.
  std::vector<Stage> stages;
  /// The Dockerfile itself says how to tell that its command is ready, so that is meant to keep running.
  bool has_health_check = false;
  protocol::Strings unused_arguments;
};

}  // namespace sandpool::images
