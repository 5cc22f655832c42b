// Works out what a Dockerfile's instructions mean. It does no I/O.
#pragma once

#include <functional>

#include "images/dockerfile/syntax.h"
#include "images/plan.h"

namespace sandpool::images::dockerfile {

inline constexpr size_t kMostStages = 64;
inline constexpr size_t kMostPlannedSteps = 256;

struct Request {
  std::string target;  ///< Empty means the last stage.
  protocol::StringMap arguments;
  /// It is asked only for the images that the target needs.
  std::function<ImageSettings(const std::string& image)> settings_of;
};

/// Throws a Failure that names the line.
Plan plan(const Syntax& syntax, const Request& request);

}  // namespace sandpool::images::dockerfile
