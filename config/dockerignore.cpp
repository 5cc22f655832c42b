#include "config/dockerignore.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"

namespace sandpool {
namespace {

constexpr std::string_view kAnyFolders = "**";

/// How many of a rule's parts may have been used up after each part of the path. All of them, once that has been so.
std::set<size_t> follow(const std::vector<std::string>& rule, std::string_view path) {
  std::set<size_t> reached{0};
  for (const std::string_view part : split(path, '/')) {
    std::set<size_t> next;
    for (auto at = reached.begin(); at != reached.end(); ++at) {
      if (*at == rule.size()) return {*at};
      if (rule[*at] == kAnyFolders) {
        next.insert(*at);
        reached.insert(*at + 1);
      } else if (fnmatch(rule[*at].c_str(), std::string(part).c_str(), 0) == 0) {
        next.insert(*at + 1);
      }
    }
    reached = std::move(next);
  }
  return reached;
}

void add_files(const std::filesystem::path& root, const std::string& folder, const IgnoreRules& rules,
               std::vector<std::string>& out) {
  std::error_code error;
  std::set<std::filesystem::directory_entry> entries(std::filesystem::directory_iterator(root / folder, error), {});
  if (error) throw Failure(errno_error("cannot read " + printable((root / folder).string()), error.value()));
  for (const auto& entry : entries) {
    const std::string path = folder + entry.path().filename().string();
    const bool is_ignored = rules.ignores(path);
    const size_t before = out.size();
    out.push_back(path);
    if (std::filesystem::is_directory(entry.symlink_status()) && (!is_ignored || rules.may_keep_within(path)))
      add_files(root, path + "/", rules, out);
    if (is_ignored && out.size() == before + 1) out.pop_back();
  }
}

}  // namespace

IgnoreRules::IgnoreRules(std::string_view text) {
  if (text.find('\0') != std::string_view::npos || !is_utf8(text))
    throw Failure(Code::bad_request, ".dockerignore is in UTF-16 or another encoding; save it as UTF-8");
  const char line_end = text.find('\n') != std::string_view::npos ? '\n' : '\r';
  for (std::string_view line : split(text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0), line_end)) {
    if (line.starts_with('#') || (line = trim(line)).empty()) continue;
    Rule rule{line.starts_with('!')};
    for (const auto& written : std::filesystem::path(trim(line.substr(rule.keeps ? 1 : 0))).lexically_normal()) {
      const std::string part = written;
      if (part.starts_with(kAnyFolders) && part != kAnyFolders) rule.parts.emplace_back(kAnyFolders);
      if (!part.empty() && part != "/") rule.parts.push_back(part);
    }
    if (!rule.parts.empty() && rule.parts.back() == kAnyFolders) rule.parts.emplace_back("*");
    if (!rule.parts.empty()) rules_.push_back(std::move(rule));
  }
}

bool IgnoreRules::ignores(std::string_view path) const {
  const auto last = std::find_if(rules_.rbegin(), rules_.rend(), [&](const Rule& rule) {
    return follow(rule.parts, path).contains(rule.parts.size());
  });
  return last != rules_.rend() && !last->keeps;
}

bool IgnoreRules::may_keep_within(std::string_view folder) const {
  return std::ranges::any_of(rules_,
                             [&](const Rule& rule) { return rule.keeps && !follow(rule.parts, folder).empty(); });
}

std::vector<std::string> context_files(const std::string& folder, const std::string& dockerfile) {
  const std::string text = read_text(dockerfile);
  const auto has = [&](const char* word) { return strcasestr(text.c_str(), word) != nullptr; };
  std::vector<std::string> files;
  if (!has("copy") && !has("add") && !has("--mount")) return files;
  std::string rules = dockerfile + ".dockerignore";
  if (!std::filesystem::exists(rules)) rules = folder + "/.dockerignore";
  add_files(folder, "", IgnoreRules(std::filesystem::exists(rules) ? read_text(rules) : ""), files);
  return files;
}

}  // namespace sandpool
