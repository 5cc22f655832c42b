#include "client/workspace/git_config.h"

#include <strings.h>

#include <algorithm>
#include <filesystem>

#include "client/workspace/folders.h"
#include "client/workspace/git.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::git {
namespace {

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

std::string in_quotes(std::string_view text) {
  std::string out = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || letter == '\n') out += '\\';
    out += letter == '\n' ? 'n' : letter;
  }
  return out + '"';
}

}  // namespace

std::optional<std::string> without_credentials(std::string_view url) {
  constexpr size_t kNone = std::string_view::npos;
  const size_t colon = url.find(':');
  if (colon != kNone && url.substr(colon).starts_with("::")) return {};  // a helper's own command line
  const std::string_view scheme =
      colon != kNone && url.substr(colon).starts_with("://") ? url.substr(0, colon + 3) : "";
  std::string_view rest = url.substr(scheme.size());
  const size_t at = rest.substr(0, rest.find('/')).rfind('@');
  const std::string_view user = at == kNone ? "" : rest.substr(0, at + 1);
  rest.remove_prefix(user.size());
  if (rest.find('@') != kNone) return {};
  return cat(scheme, user == "git@" ? user : "", rest.substr(0, rest.find_first_of("?#")));
}

Config::Config(std::string git_folder) : git_folder_(std::move(git_folder)) {
  // Git does not ask who owns a folder that is named.
  const std::string output = run("/", {"--git-dir", git_folder_, "config", "--list", "--show-scope", "-z"}, "", true);
  const auto fields = records(output, '\0');
  for (size_t at = 0; at + 1 < fields.size(); at += 2) {
    const std::string_view pair = fields[at + 1];
    const size_t end = pair.find('\n');
    settings_.push_back({!is_among(fields[at], {"system", "global", "command"}), std::string(pair.substr(0, end)),
                         std::string(end == std::string_view::npos ? "true" : pair.substr(end + 1))});
    last_[settings_.back().key] = settings_.back();
  }
}

std::string Config::get(const std::string& key) const { return last_.contains(key) ? last_.at(key).value : ""; }

bool Config::is_on(const std::string& key) const {
  const auto is_value = [value = get(key)](const char* word) { return strcasecmp(value.c_str(), word) == 0; };
  return std::ranges::none_of(std::array{"", "false", "no", "off", "0"}, is_value);
}

bool Config::is_partial_clone() const {
  return std::ranges::any_of(settings_, [](const Setting& setting) {
    return setting.key.ends_with(".promisor") || setting.key == "extensions.partialclone";
  });
}

Config::File Config::file(const std::string& key, const std::string& usual, const std::string& work_tree) const {
  const std::string home = environment("XDG_CONFIG_HOME");
  std::string path =
      last_.contains(key) ? get(key) : cat(home.empty() ? environment("HOME") + "/.config" : home, "/git/", usual);
  if (last_.contains(key) && (path.starts_with('~') || path.starts_with('%')))
    path = run("/", {"--git-dir", git_folder_, "config", "--type=path", "-z", key}, "", true);
  std::error_code missing;
  const auto real = std::filesystem::canonical(resolve_path(work_tree, path.substr(0, path.find('\0'))), missing);
  if (!std::filesystem::is_regular_file(real, missing)) return {};
  const auto is_in_name = [name = real.filename().string()](auto word) { return name.find(word) != name.npos; };
  return {folders::read_named_file(real),
          !last_.contains(key) || !last_.at(key).own ||
              std::ranges::any_of(std::array{"ignore", "exclude", "attributes"}, is_in_name)};
}

std::string Config::format() const {
  return get("extensions.objectformat") == "sha256"
             ? "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n"
             : "[core]\n\trepositoryformatversion = 0\n";
}

std::string Config::for_sandbox(bool remotes) const {
  std::string text;
  for (const auto& [own, key, given] : settings_) {
    const size_t first = key.find('.');
    const size_t last = key.rfind('.');
    if (first == std::string::npos) continue;
    const std::string section = key.substr(0, first);
    const std::string subsection = first == last ? "" : key.substr(first + 1, last - first - 1);
    const std::string name = key.substr(last + 1);
    const std::string kind = cat(section, first == last ? "." : ".*.", name);
    const bool is_url = is_among(kind, {"remote.*.url", "branch.*.remote", "submodule.*.url"});
    const bool of_remotes = is_url || is_among(kind, {"remote.*.fetch", "remote.*.promisor", "branch.*.merge",
                                                      "submodule.active", "submodule.*.active", "submodule.*.ignore"});
    // A remote's name can be a URL too.
    const bool allowed =
        is_among(kind, {"core.autocrlf", "core.eol", "core.filemode", "core.symlinks", "core.ignorecase"}) ||
        (own && is_among(kind, {"user.name", "user.email"})) ||
        (own && remotes && of_remotes && subsection.find(':') == std::string::npos);
    const std::optional<std::string> value = is_url ? without_credentials(given) : given;
    if (allowed && value)
      text += cat("[", section, first == last ? "" : " " + in_quotes(subsection), "]\n\t", name, " = ",
                  in_quotes(*value), "\n");
  }
  return text;
}

}  // namespace sandpool::git
