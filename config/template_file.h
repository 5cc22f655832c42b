// The TOML file that `sandpool template build` reads. docs/templates.md has its keys.
#pragma once

#include <set>

#include "config/config.h"

namespace sandpool {

/// Paths on the host are absolute.
struct TemplateFile {
  /// It has `run` or `copy`.
  struct Step {
    std::vector<std::string> run;
    std::string copy;
    std::string to = ".";
    std::vector<std::string> exclude;
    std::string user = "root";
    Millis timeout{0};  ///< None of its own.
    std::optional<std::vector<std::string>> network;
  };

  TemplateConfig settings;
  /// The keys that the file has. The image or the daemon decides the others.
  std::set<std::string, std::less<>> given;
  std::string image_file;
  std::string root;
  std::vector<Step> steps;
};

/// Throws a Failure that names the file, line and key. Relative paths are taken from the folder of `file`.
TemplateFile parse_template_file(std::string_view text, const std::string& file);

}  // namespace sandpool
