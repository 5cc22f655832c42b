// Finds a repository's data, and reads what every use of the workspace needs to know.
#include "client/workspace/repository.h"

#include <fcntl.h>
#include <xxhash.h>

#include <filesystem>

#include "client/workspace/git.h"
#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::git {
namespace {

namespace fs = std::filesystem;

std::string line_in(const Fd& folder, std::string_view path) {
  const std::string text = folders::read_file(folder, path).value_or("");
  return text.substr(0, text.find_last_not_of("\r\n") + 1);
}

bool has_entry(const Fd& folder, const char* name) {
  struct stat status {};
  return fstatat(folder.get(), name, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

bool is_linked(const Fd& git_folder) {
  return has_entry(git_folder, "commondir") && base_name(parent_path(folders::path_of(git_folder))) == "worktrees";
}

Failure link_at(const std::string& path) {
  return {Code::unsupported,
          cat("its ", quote(".git/" + path), " is a link, and none is followed; use a clone, or give --exclude .git")};
}

std::string digest_of(std::string_view bytes) {
  const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
  return cat(digest.high64, "-", digest.low64, " ");
}

}  // namespace

bool is_git_folder(const Fd& folder) {
  return has_entry(folder, "HEAD") &&
         ((has_entry(folder, "objects") && has_entry(folder, "refs")) || is_linked(folder));
}

bool is_bare_repository(const Fd& folder) {
  const std::string head = is_git_folder(folder) ? line_in(folder, "HEAD") : "";
  return head.starts_with("ref: ") || (head.size() >= 40 && head.find_first_not_of("0123456789abcdef") >= 40);
}

Repository::Repository(const Source& source, std::string scratch)
    : bare(source.bare),
      prefix(source.prefix),
      rules(source.rules),
      sent_rules(source.sent_rules),
      scratch_(std::move(scratch)),
      work_tree_(folders::path_of(source.top)),
      with_history_(source.with_history) {
  const Fd own = source.unread ? Fd() : bare ? folders::open_folder(source.top, ".") : find_git_folder(source);
  const bool linked = own && is_linked(own);
  const Fd common = folders::open_folder(own, linked ? "../.." : ".");
  if (own) {
    make_stand_in(own, common, linked);
    const std::string listing =
        bare ? "" : ask({"ls-files", "-z", "--stage", "--debug", "--", prefix.empty() ? "." : prefix});
    entries_ = parse_index(listing, prefix);
    state += digest_of(listing);
  } else if (!source.unread) {
    config_ = Config(scratch_);  // which is no repository, so this has the user's settings alone
  }
  tracked_.reserve(entries_.size());
  for (const IndexEntry& entry : entries_) {
    tracked_.insert(entry.path);
    std::string folder = entry.path + (S_ISREG(entry.mode) || S_ISLNK(entry.mode) ? "" : "/");
    while (folder.resize(folder.rfind('/') + 1), !folder.empty() && tracked_.insert(folder).second) folder.pop_back();
  }
  read_rules(source.top, common);
  if (!own || (!prefix.empty() && entries_.empty())) with_history_ = false;
  state += digest_of(cat(prefix, "\n", with_history_, config_.format(), config_.for_sandbox(true), sent_rules.text(),
                         attributes_.text(), first_attributes_.text()));
}

// A folder from a stranger could name any repository of this host, so one that lies elsewhere must name it in turn.
Fd Repository::find_git_folder(const Source& source) {
  const Fd& top = source.top;
  if (Fd own = folders::open_folder(top, ".git")) return is_git_folder(own) ? std::move(own) : Fd();
  const std::string line = line_in(top, ".git");
  const std::string named = resolve_path(work_tree_, line.starts_with("gitdir: ") ? line.substr(8) : ".git");
  Fd own(open(named.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!own || !is_git_folder(own)) {
    if (source.nested || !with_history_ || !line.starts_with("gitdir: ")) return {};
    throw Failure(Code::bad_request,
                  cat("its .git leads to ", quote(named),
                      ", where there is no repository; if that has moved, run `git worktree repair` in it. Or give "
                      "--exclude .git, and exclude whatever only its info/exclude names"));
  }
  const std::string real = folders::path_of(own);
  const bool linked = is_linked(own);
  if ((linked ? parent_path(parent_path(real)) : real).starts_with(work_tree_ + "/")) return own;
  const std::string back = linked ? parent_path(line_in(own, "gitdir")) : Config(real).get("core.worktree");
  if (std::error_code missing; !back.empty() && fs::equivalent(resolve_path(real, back), work_tree_, missing))
    return own;
  is_vouched_for_ = false;
  if (!with_history_) return own;
  throw Failure(
      Code::bad_request,
      cat("its .git leads to ", quote(real), ", which does not name it as its work tree; if it is, run `git ",
          linked ? "worktree repair" : "config core.worktree \"$PWD\"", "` in it, or else give --exclude .git"));
}

void Repository::make_stand_in(const Fd& own, const Fd& common, bool linked) {
  const std::string shared = scratch_ + "/in";
  stand_in_ = linked ? shared + "/worktrees/own" : shared;
  make_folders(shared + "/refs", 0755);
  make_folders(shared + "/objects/pack", 0755);
  for (const char* path : {"packed-refs", "refs", "reftable", "shallow"}) copy(common, path, shared);
  for (const char* path : {"HEAD", "MERGE_HEAD"}) copy(own, path, stand_in_);
  if (linked) copy(own, "reftable", stand_in_);
  if (linked) write_file(stand_in_ + "/commondir", "../..\n");
  // Their bytes change at each `git status`, so it is their listing that counts.
  const size_t before_index = state.size();
  for (const folders::Found& found : folders::list(own, "")) {
    if (found.name == "index" || found.name.starts_with("sharedindex.")) copy(own, found.name, stand_in_);
  }
  state.resize(before_index);

  config_ = Config(folders::path_of(own));
  const bool has_tables = config_.get("extensions.refstorage") == "reftable";
  write_file(
      shared + "/config",
      config_.format() + (has_tables ? "[core]\nrepositoryformatversion=1\n[extensions]\nrefstorage=reftable\n" : ""));
  if (with_history_ && fs::is_symlink(folders::path_of(common) + "/objects")) throw link_at("objects");
  fs::create_directory_symlink(folders::path_of(common) + "/objects", scratch_ + "/objects");
  write_file(shared + "/objects/info/alternates", "../../objects\n");
}

void Repository::copy(const Fd& folder, const std::string& path, const std::string& to) {
  const auto copy_one = [&](const folders::Found& found) {
    if (S_ISLNK(found.status.st_mode) && with_history_) throw link_at(found.path);
    if (const auto bytes = folders::read_file(folder, found.path)) {
      write_file(cat(to, "/", found.path), *bytes);
      state += digest_of(found.path + *bytes);
    }
  };
  folders::Found found{folder.get(), path, path, {}};
  if (folders::has_changed(fstatat(folder.get(), path.c_str(), &found.status, AT_SYMLINK_NOFOLLOW), path)) return;
  S_ISDIR(found.status.st_mode) ? folders::walk(folders::open_folder(folder, path), path + "/", copy_one)
                                : copy_one(found);
}

void Repository::read_rules(const Fd& top, const Fd& common) {
  const auto text = [](const Fd& folder, const std::string& path) {
    return folders::read_file(folder, path).value_or("");
  };
  const auto add_rules = [&](const std::string& lines, bool may_be_sent = true) {
    rules.add(lines);
    if (may_be_sent) sent_rules.add(lines);
  };
  rules.any_case = sent_rules.any_case = config_.is_on("core.ignorecase");
  const Config::File users_rules = config_.file("core.excludesfile", "ignore", work_tree_);
  add_rules(users_rules.text, users_rules.may_be_sent);
  // Rules that lie behind a link still keep files at home.
  const auto own_rules = folders::read_file(common, "info/exclude");
  if (common) {
    add_rules(own_rules ? *own_rules : folders::read_named_file(folders::path_of(common) + "/info/exclude"),
              own_rules && is_vouched_for_);
  }

  const Config::File users_attributes = config_.file("core.attributesfile", "attributes", work_tree_);
  if (users_attributes.may_be_sent) attributes_.add_attributes(users_attributes.text);
  first_attributes_.add_attributes(text(common, "info/attributes"));
  if (common) {
    write_file(scratch_ + "/in/info/attributes", first_attributes_.text());
    write_file(scratch_ + "/attributes", users_attributes.text);
  }

  std::string folder;
  for (const std::string_view part : records(prefix, '/')) {
    const std::string name(part);
    add_rules(text(top, folder + ".gitignore"));
    attributes_.add_attributes(text(top, folder + ".gitattributes"));
    ignored = ignored || rules.covers(name, true);
    for (Ignores* each : {&rules, &sent_rules, &attributes_, &first_attributes_}) *each = each->inside(name);
    folder += name + "/";
  }
}

std::string Repository::ask(std::vector<std::string> arguments, std::string_view input) const {
  arguments.insert(arguments.begin(), {"--git-dir", stand_in_, "--work-tree", work_tree_, "-c",
                                       cat("core.attributesFile=", scratch_, "/attributes")});
  return run(work_tree_, std::move(arguments), input);
}

}  // namespace sandpool::git
