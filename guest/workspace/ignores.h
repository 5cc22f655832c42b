// The patterns of .gitignore files.
#pragma once

#include <string>
#include <vector>

namespace sandpool::guest::workspace {

class Ignores {
 public:
  /// The lines of a file in `folder`, which is empty or ends with a slash. Later ones come first.
  void add(const std::string& folder, std::string_view text);
  /// It does not look at the folders on the way.
  bool covers(const std::string& path, bool is_folder) const;

 private:
  struct Pattern {
    std::string folder;
    std::vector<std::string> parts;
    bool negated;
    bool only_folders;
  };
  std::vector<Pattern> patterns_;
};

}  // namespace sandpool::guest::workspace
