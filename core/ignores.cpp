#include "core/ignores.h"

#include <fnmatch.h>

#include <algorithm>
#include <span>

#include "core/text.h"

namespace sandpool {
namespace {

constexpr std::string_view kAnyFolders = "**";

std::vector<std::string_view> pattern_lines(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::vector<std::string_view> lines;
  for (std::string_view line : split(text, '\n')) {
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.starts_with('#')) lines.push_back(line.substr(0, line.find('\0')));
  }
  return lines;
}

}  // namespace

void Ignores::add(std::string_view text) {
  for (const std::string_view line : pattern_lines(text)) {
    size_t end = 0;  // of the last character that is not a bare space
    for (size_t at = 0; at < line.size(); ++at) {
      if (line[at] != ' ') end = (line[at] == '\\' ? ++at : at) + 1;
    }
    add_pattern(line.substr(0, end), "");
  }
}

void Ignores::add_attributes(std::string_view text) {
  for (std::string_view line : pattern_lines(text)) {
    line = trim(line);
    if (const size_t gap = line.find_first_of(" \t"); gap != std::string_view::npos && !line.starts_with('#'))
      add_pattern(line.substr(0, gap), line.substr(gap));
  }
}

void Ignores::add_pattern(std::string_view line, std::string_view attributes) {
  Pattern pattern{{}, line.starts_with('!'), line.ends_with('/'), std::string(attributes)};
  if (pattern.negated) line.remove_prefix(1);
  if (pattern.only_folders) line.remove_suffix(1);
  if (line.empty()) return;
  if (line.find('/') == std::string_view::npos) pattern.parts.emplace_back(kAnyFolders);
  for (std::string_view part : split(line.substr(line.starts_with('/') ? 1 : 0), '/')) {
    if (part.empty()) return;
    if (part.size() > 2 && part.find_first_not_of('*') == std::string_view::npos) part = kAnyFolders;
    if (part != kAnyFolders || pattern.parts.empty() || pattern.parts.back() != kAnyFolders)
      pattern.parts.emplace_back(part);
  }
  rules_.push_back({std::make_shared<const Pattern>(std::move(pattern))});
}

bool Ignores::matches(const std::string& part, const std::string& name) const {
  return fnmatch(part.c_str(), name.c_str(), any_case ? FNM_CASEFOLD : 0) == 0;
}

bool Ignores::covers(const std::string& name, bool is_folder) const {
  for (size_t left = rules_.size(); left-- > 0;) {
    const Pattern& pattern = *rules_[left].pattern;
    const auto rest = std::span(pattern.parts).subspan(rules_[left].matched);
    const bool ends_here = rest.size() == 1 || (rest.size() == 2 && rest[0] == kAnyFolders);
    if (ends_here && (is_folder || !pattern.only_folders) && matches(rest.back(), name)) return !pattern.negated;
  }
  return false;
}

Ignores Ignores::inside(const std::string& name) const {
  Ignores below;
  below.any_case = any_case;
  // A pattern with several ** can reach one of its parts in many ways.
  const auto keep = [&](Rule rule) {
    auto other = below.rules_.rbegin();
    while (other != below.rules_.rend() && other->pattern == rule.pattern && *other != rule) ++other;
    if (other == below.rules_.rend() || *other != rule) below.rules_.push_back(std::move(rule));
  };
  for (const Rule& rule : rules_) {
    const std::vector<std::string>& parts = rule.pattern->parts;
    size_t next = rule.matched;
    if (parts[next] == kAnyFolders) keep({rule.pattern, next++});
    if (next + 1 < parts.size() && matches(parts[next], name)) keep({rule.pattern, next + 1});
  }
  return below;
}

std::string Ignores::text() const {
  std::string all;
  for (const Rule& rule : rules_) {
    const Pattern& pattern = *rule.pattern;
    const auto rest = std::span(pattern.parts).subspan(rule.matched);
    const bool bare = rest.size() == 2 && rest[0] == kAnyFolders && rest[1][0] != '#' && rest[1][0] != '!';
    all += cat(pattern.negated ? "!" : "", bare ? rest[1] : "/" + join(rest, "/"), pattern.only_folders ? "/" : "",
               pattern.attributes, "\n");
  }
  return all;
}

}  // namespace sandpool
