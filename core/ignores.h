// The patterns of git's ignore and attributes files, as they apply in one folder.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace sandpool {

class Ignores {
 public:
  /// The lines of an ignore file in this folder. Later ones come first.
  void add(std::string_view text);
  /// Likewise for an attributes file, whose lines go on after their patterns.
  void add_attributes(std::string_view text);

  bool covers(const std::string& name, bool is_folder) const;
  /// The patterns that can still match in the folder `name`, whether or not that is covered itself.
  Ignores inside(const std::string& name) const;
  bool empty() const { return rules_.empty(); }
  /// A file that would say the same if it were in this folder.
  std::string text() const;

  bool any_case = false;

 private:
  struct Pattern {
    std::vector<std::string> parts;
    bool negated = false;
    bool only_folders = false;
    std::string attributes;
  };
  struct Rule {
    std::shared_ptr<const Pattern> pattern;
    size_t matched = 0;  ///< How many of its parts the folders above have used up.
    bool operator==(const Rule&) const = default;
  };

  void add_pattern(std::string_view line, std::string_view attributes);
  bool matches(const std::string& part, const std::string& name) const;

  std::vector<Rule> rules_;
};

}  // namespace sandpool
