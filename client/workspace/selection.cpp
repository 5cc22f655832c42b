#include "client/workspace/selection.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool {
namespace {

/// If the pattern is a path as a shell would complete it, the one that was meant.
std::optional<std::string> meant_by_host_path(const Fd& root, const std::string& given) {
  namespace fs = std::filesystem;
  const size_t wild = given.find_first_of("*?[\\");
  const size_t end = wild == std::string::npos ? given.find_last_not_of('/') + 1 : given.rfind('/', wild);
  if (end == std::string::npos || given.find('/') > given.find_last_not_of('/')) return {};
  const std::string top = fs::path(folders::path_of(root)) / "";
  const std::string plain = given.substr(0, end);
  std::error_code error;
  if (fs::exists(fs::symlink_status(top + plain, error))) return {};
  const std::string on_host = fs::canonical(plain, error);
  if (error || !(on_host + "/").starts_with(top)) return {};
  return on_host.substr(top.size() - 1) + given.substr(end);
}

bool has_bare_comma(std::string_view pattern) {
  for (size_t i = 0; i < pattern.size(); i += pattern[i] == '\\' ? 2 : 1) {
    if (pattern[i] == ',') return true;
  }
  return false;
}

// An `exclude` that matches nothing by mistake would send what it was meant to keep back.
Ignores patterns_of(const Fd& root, const std::vector<std::string>& patterns) {
  Ignores all;
  for (const std::string& given : patterns) {
    const auto refuse = [&](const std::string& why) {
      throw Failure(Code::bad_request, cat("the pattern ", quote(given), " ", why));
    };
    const std::string pattern = given.starts_with("./") ? given.substr(1) : given;
    if (pattern.find_first_not_of("/ ") == std::string::npos || pattern.find('\n') != std::string::npos ||
        cat("/", pattern, "/").find("/../") != std::string::npos) {
      refuse("names nothing in the workspace; write it like a line of .gitignore");
    }
    if (const auto meant = meant_by_host_path(root, given))
      refuse("is a path on the host, but patterns start from the workspace's folder; write " + quote(*meant));
    if (has_bare_comma(pattern)) refuse("has a comma; give each pattern by itself, or write \\, for a comma in a name");
    all.add(pattern.starts_with('#') ? "\\" + pattern : pattern);
  }
  return all;
}

/// Says which repository an error is about.
void in_repository(const std::string& path, const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& failure) {
    Error error = failure.error();
    error.message = cat("cannot send the git repository ", quote(path), ": ", printable(error.message));
    throw Failure(error);
  }
}

}  // namespace

Selection::Selection(const Fd& root, const WorkspaceFiles& files)
    : root_(root),
      first_{.includes = patterns_of(root, files.include),
             .excludes = patterns_of(root, files.exclude),
             .included = files.ignored} {
  enter_repository_above(first_);
}

// As git does, it looks no further than the folder's own file system.
void Selection::enter_repository_above(Folder& root) {
  const std::string path = folders::path_of(root_);
  struct stat own {};
  struct stat status {};
  if (fstatat(root_.get(), ".git", &status, AT_SYMLINK_NOFOLLOW) == 0 || git::is_bare_repository(root_)) return;
  fstat(root_.get(), &own);
  for (size_t end = path.size(); end > 0 && path != "/";) {
    end = path.rfind('/', end - 1);
    const Fd above(open(path.substr(0, end + 1).c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (fstat(above.get(), &status) < 0 || status.st_dev != own.st_dev) return;
    if (fstatat(above.get(), ".git", &status, AT_SYMLINK_NOFOLLOW) < 0) continue;
    if (S_ISDIR(status.st_mode) && !git::is_git_folder(folders::open_folder(above, ".git"))) continue;
    enter_repository(root, above, false, path.substr(end + 1) + "/");
    // A folder that is ignored as a whole is no part of that repository, and was asked for by name.
    if (root.repository->ignored && !root.repository->tracks_any()) root.repository = nullptr;
    return;
  }
}

void Selection::enter_repository(Folder& folder, const Fd& top, bool bare, const std::string& prefix) {
  const std::string inner = folder.path.substr(folder.repository_start);
  const bool nested = folder.repository != nullptr && !folder.repository->tracks(inner.substr(0, inner.size() - 1));
  const bool with_history = !folder.excludes.covers(".git", true);
  const bool unread = !with_history && (bare || (first_.included && !find_program("git")));
  const Ignores none;
  const git::Repository::Source source{
      top, bare, prefix, nested ? folder.rules : none, nested ? folder.sent_rules : none, with_history, unread, nested};
  in_repository(folders::path_of(top), [&] {
    const std::string own_scratch = cat(scratch(), "/", repositories_.size());
    folder.repository = &repositories_.try_emplace(folder.path, source, own_scratch).first->second;
  });
  folder.repository_start = folder.path.size();
  folder.rules = folder.repository->rules;
  folder.sent_rules = folder.repository->sent_rules;
  folder.ignored = folder.repository->ignored;
}

void Selection::walk(const folders::Visit& visit) { walk(root_, first_, visit); }

void Selection::walk(const Fd& opened, Folder folder, const folders::Visit& visit) {
  const std::vector<folders::Found> all = folders::list(opened, folder.path);
  const auto has = [&](std::string_view name) {
    return std::ranges::binary_search(all, name, {}, &folders::Found::name);
  };
  const bool tracked =
      folder.repository != nullptr && folder.repository->tracks(folder.path.substr(folder.repository_start));
  if (has("HEAD") && !has(".git") && !tracked && git::is_bare_repository(opened)) {
    if (folder.sent) enter_repository(folder, opened, true);
    return;
  }
  if (has(".git") && folder.sent) enter_repository(folder, opened, false);
  if (folder.repository != nullptr && !folder.ignored && has(".gitignore")) {
    const std::string text = folders::read_file(opened, ".gitignore").value_or("");
    folder.rules.add(text);
    folder.sent_rules.add(text);
    // As in the .venv of newer tools, which ignores itself.
    if (folder.rules.covers(".gitignore", false) || folder.excludes.covers(".gitignore", false))
      unsent_rules_[folder.path] = text;
  }
  // The temporary folder may lie in the workspace.
  const std::string own_scratch = scratch_ ? base_name(scratch_->path()) : "";
  for (const folders::Found& found : all) {
    if (found.name != ".git" && found.name != own_scratch) consider(opened, folder, found, visit);
  }
}

void Selection::consider(const Fd& opened, const Folder& folder, const folders::Found& found,
                         const folders::Visit& visit) {
  git::Repository* const repository = folder.repository;
  const std::string& name = found.name;
  const bool is_folder = S_ISDIR(found.status.st_mode);
  const std::string inner = found.path.substr(folder.repository_start);
  if (folder.excludes.covers(name, is_folder)) {
    if (repository != nullptr) repository->excluded.insert(inner);
    return;
  }
  const bool tracked = repository != nullptr && repository->tracks(is_folder ? inner + "/" : inner);
  const bool ignored =
      repository != nullptr && (is_folder || !tracked) && (folder.ignored || folder.rules.covers(name, is_folder));
  const bool included = folder.included || folder.includes.covers(name, is_folder);
  const bool sent = tracked || !ignored || included;
  const bool noted = sent && ignored && !tracked;
  if (noted && !folder.noted) ignored_.push_back(found.path);
  if (sent) visit(found);
  if (sent && repository != nullptr && S_ISREG(found.status.st_mode)) repository->sent_files[inner] = found.status;
  if (!is_folder) return;
  Ignores includes = folder.includes.inside(name);
  if (!sent && (includes.empty() || faccessat(opened.get(), name.c_str(), R_OK | X_OK, AT_EACCESS) < 0)) return;
  walk(
      folders::open_folder(opened, name),
      {found.path + "/", repository, folder.repository_start, folder.rules.inside(name), folder.sent_rules.inside(name),
       std::move(includes), folder.excludes.inside(name), ignored, included, sent, noted || folder.noted},
      visit);
}

std::string Selection::state() const {
  std::string all = notes();
  for (const auto& [path, repository] : repositories_)
    all += cat(path, repository.state, join(repository.excluded, "\n"));
  return all;
}

std::vector<Selection::GitFolder> Selection::make_git_folders(const Listing& earlier, OldObjects old_objects) {
  const git::Config none;
  const git::Config& applier = repositories_.contains("") ? repositories_.at("").config() : none;
  std::vector<GitFolder> all;
  for (auto& one : repositories_) {
    const std::string& path = one.first;
    git::Repository& repository = one.second;
    in_repository(cat(folders::path_of(root_), "/", path), [&] {
      const bool builds_on = repository.make_git_folder(applier, value_in(earlier, kHistoryKey + path), old_objects);
      if (repository.made().empty()) return;
      all.push_back({path, path + (repository.bare ? "" : ".git/"), repository.made(), repository.prefix,
                     repository.history, builds_on});
    });
  }
  return all;
}

std::string Selection::notes() const {
  std::string all;
  const auto note = [&](std::string_view kind, std::string_view path, std::string_view value) {
    for (const std::string_view field : {kind, path, value}) all.append(field).push_back('\0');
  };
  for (const auto& [path, repository] : repositories_) {
    if (repository.bare) continue;
    if (path.empty()) note("prefix", repository.prefix, repository.config().get("extensions.objectformat"));
    if (!path.empty() || repository.prefix.empty() || first_.repository != nullptr)
      note(repository.rules.any_case ? "repository-any-case" : "repository", path, repository.sent_rules.text());
  }
  for (const std::string& path : ignored_) note("ignored", path, "");
  for (const auto& [path, text] : unsent_rules_) note("rules", path, text.substr(0, text.find('\0')));
  return all;
}

std::string Selection::make_notes() {
  std::string all = notes();
  for (const auto& [path, repository] : repositories_) {
    for (const auto& [file, id] : repository.cleaned) {
      for (const std::string& field : {std::string("cleaned"), path + file, id}) all.append(field).push_back('\0');
    }
  }
  std::string folder = scratch() + "/notes";
  git::write_file(cat(folder, "/", base_name(protocol::kWorkspaceNotes)), cat(protocol::kWorkspaceNotesVersion, all));
  return folder;
}

const std::string& Selection::scratch() { return (scratch_ ? *scratch_ : scratch_.emplace()).path(); }

}  // namespace sandpool
