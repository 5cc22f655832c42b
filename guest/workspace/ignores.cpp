#include "guest/workspace/ignores.h"

#include <fnmatch.h>

#include <span>

#include "core/text.h"

namespace sandpool::guest::workspace {
namespace {

bool matches(std::span<const std::string> pattern, std::span<const std::string_view> path) {
  if (pattern.empty() || path.empty()) return pattern.empty() && path.empty();
  if (pattern[0] == "**")
    return pattern.size() == 1 || matches(pattern.subspan(1), path) || matches(pattern, path.subspan(1));
  return fnmatch(pattern[0].c_str(), std::string(path[0]).c_str(), 0) == 0 &&
         matches(pattern.subspan(1), path.subspan(1));
}

}  // namespace

void Ignores::add(const std::string& folder, std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  for (std::string_view line : split(text, '\n')) {
    while (line.ends_with('\r') || (line.ends_with(' ') && !line.ends_with("\\ "))) line.remove_suffix(1);
    if (line.empty() || line.starts_with('#')) continue;
    Pattern pattern{folder, {}, line.starts_with('!'), line.ends_with('/')};
    if (pattern.negated) line.remove_prefix(1);
    if (pattern.only_folders) line.remove_suffix(1);
    if (line.find('/') == std::string_view::npos) pattern.parts.emplace_back("**");
    for (const std::string_view part : split(line.substr(line.starts_with('/') ? 1 : 0), '/'))
      pattern.parts.emplace_back(part);
    if (!line.empty()) patterns_.push_back(std::move(pattern));
  }
}

bool Ignores::covers(const std::string& path, bool is_folder) const {
  for (size_t left = patterns_.size(); left-- > 0;) {
    const Pattern& pattern = patterns_[left];
    if ((is_folder || !pattern.only_folders) && path.starts_with(pattern.folder) &&
        matches(pattern.parts, split(std::string_view(path).substr(pattern.folder.size()), '/')))
      return !pattern.negated;
  }
  return false;
}

}  // namespace sandpool::guest::workspace
