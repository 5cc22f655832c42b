#include "guest/workspace/refs.h"

#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"
#include "guest/files/files.h"
#include "guest/proc.h"

namespace sandpool::guest::workspace {
namespace {

void add_loose_refs(const std::string& git_folder, const std::string& name, Refs& refs) {
  struct stat status {};
  if (lstat((git_folder + name).c_str(), &status) < 0) return;
  if (S_ISDIR(status.st_mode)) {
    for (const std::string& inner : sorted_names(git_folder + name, "", SIZE_MAX))
      add_loose_refs(git_folder, cat(name, "/", inner), refs);
  } else if (const std::string id(trim(read_text(git_folder + name))); !id.empty() && !id.starts_with("ref:")) {
    refs[name] = id;
  }
}

Refs read_refs(const std::string& git_folder) {
  Refs refs;
  for_each_line(git_folder + "packed-refs", [&](std::string_view line) {
    if (const auto words = split(line, ' '); words.size() == 2 && words[1].starts_with("refs/"))
      refs[std::string(words[1])] = words[0];
  });
  add_loose_refs(git_folder, "refs", refs);
  return refs;
}

std::string id_in(const Refs& refs, const std::string& name) { return refs.contains(name) ? refs.at(name) : ""; }

bool same_head(const GitFolder& one, const GitFolder& other) {
  return one.head == other.head && one.commit == other.commit;
}

bool has_unfinished_work(const GitFolders& git) {
  const auto has = [](const GitFolder& folder, const char* name) {
    return access((folder.path + name).c_str(), F_OK) == 0;
  };
  return (has(git.working, "MERGE_HEAD") && !has(git.given, "MERGE_HEAD")) || has(git.working, "rebase-merge") ||
         has(git.working, "rebase-apply");
}

/// A guest that has made commits has git.
bool is_ancestor(const GitFolders& git, const std::string& older, const std::string& newer) {
  std::array<std::string, 8> words{
      "git", "--git-dir", git.working.path, "merge-base", "--is-ancestor", "--end-of-options", older, newer};
  std::array<char*, 9> argv{};
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  std::string objects = cat("GIT_ALTERNATE_OBJECT_DIRECTORIES=", git.incoming.path, "objects");
  const std::array<char*, 2> env{objects.data(), nullptr};
  pid_t child = 0;
  int status = 0;
  return posix_spawnp(&child, "git", nullptr, nullptr, argv.data(), env.data()) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

GitFolder::GitFolder(std::string its_path) : path(std::move(its_path)) {
  if (path.empty()) return;
  refs = read_refs(path);
  head = trim(read_text(path + "HEAD"));
  commit = head.starts_with("ref: ") ? id_in(refs, head.substr(5)) : head;
}

bool should_replace_head(const GitFolders& git, bool has_new_index) {
  return !same_head(git.incoming, git.given) ||
         (has_new_index && same_head(git.working, git.given) && !has_unfinished_work(git));
}

bool would_drop_commits(const GitFolders& git) {
  if (git.incoming.path.empty() || git.working.path.empty() || !should_replace_head(git, false)) return false;
  const std::string& own = git.working.commit;
  return has_unfinished_work(git) ||
         (!own.empty() && own != git.given.commit && !is_ancestor(git, own, git.incoming.commit));
}

void update_refs(const GitFolders& git, bool replaces_head) {
  const Refs& before = git.given.refs;
  const Refs& now = git.incoming.refs;
  const Refs& own = git.working.refs;
  Refs all = own;
  const auto keep = [&](const std::string& id) { all["refs/before-sync/" + id] = id; };
  if (replaces_head && git.working.head == git.working.commit) keep(git.working.commit);
  for (const auto& [name, id] : before) {
    if (!now.contains(name) && id_in(own, name) == id && (replaces_head || git.working.head != "ref: " + name))
      all.erase(name);
  }
  for (const auto& [name, id] : now) {
    const bool is_head = "ref: " + name == (replaces_head ? git.incoming : git.working).head;
    if (is_head ? !replaces_head : id == id_in(before, name)) continue;
    if (const std::string old = id_in(own, name); !old.empty() && old != id && old != id_in(before, name)) keep(old);
    all[name] = id;
  }
  std::string packed;
  for (const auto& [name, id] : all) packed += cat(id, " ", name, "\n");
  write_text(git.working.path + "packed-refs.new", packed);
  check(rename((git.working.path + "packed-refs.new").c_str(), (git.working.path + "packed-refs").c_str()),
        "cannot write the refs");
  for (const auto& ref : own) unlink((git.working.path + ref.first).c_str());
}

}  // namespace sandpool::guest::workspace
