// Makes the .git that a sandbox gets. It starts empty, so it has only what is named here.
#include <algorithm>
#include <filesystem>
#include <thread>

#include "client/workspace/git.h"
#include "client/workspace/repository.h"
#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::git {
namespace {

std::string first_line(const std::string& output) { return output.substr(0, output.find('\n')); }

}  // namespace

bool Repository::make_git_folder(const Config& applier, const std::string& earlier_history, OldObjects old_objects) {
  if (stand_in_.empty()) return false;
  if (!has_times_) has_times_ = !bare && note_conversions(applier);
  if (!with_history_) return false;
  const std::string out = made();
  std::filesystem::remove_all(out);
  for (const char* folder : {"/objects/pack", "/objects/info", "/refs/heads", "/refs/tags", "/hooks"})
    make_folders(out + folder, 0755);
  write_file(out + "/info/exclude", sent_rules.text());
  if (!first_attributes_.empty()) write_file(out + "/info/attributes", first_attributes_.text());
  if (!attributes_.empty()) write_file(out + "/info/outer-attributes", attributes_.text());
  write_file(out + "/config", cat(config_.format(), "[core]\n\tbare = ", bare ? "true\n" : "false\n",
                                  attributes_.empty() ? "" : "\tattributesFile = .git/info/outer-attributes\n",
                                  *has_times_ ? "\tcheckStat = minimal\n" : "", config_.for_sandbox(prefix.empty())));
  if (!bare) write_index();
  std::string head = first_line(ask({"rev-list", "--ignore-missing", "--no-walk", "HEAD", "--"}));
  if (!prefix.empty() && !head.empty()) head = rewrite_history(head);
  return write_objects(write_refs(first_line(ask({"branch", "--show-current"})), head), head, earlier_history,
                       old_objects);
}

// The sandbox has no filters, so its git can tell that a filtered file is unchanged only by its time and size. Returns
// whether any entry has kept those.
bool Repository::note_conversions(const Config& applier) {
  std::string paths;
  for (const auto& [path, status] : sent_files) paths.append(prefix).append(path).push_back('\0');
  const std::string output = ask({"check-attr", "-z", "--stdin", "filter", "ident", "working-tree-encoding"}, paths);
  const auto fields = records(output, '\0');
  const auto is_given = [](std::string_view value) { return value != "unspecified" && value != "unset"; };
  std::unordered_set<std::string> filtered;
  std::unordered_set<std::string> converted;
  for (size_t at = 0; at + 8 < fields.size(); at += 9) {
    const std::string path(fields[at].substr(prefix.size()));
    const std::string_view driver = fields[at + 2];
    const bool runs =
        is_given(driver) &&
        !(applier.get(cat("filter.", driver, ".clean")) + applier.get(cat("filter.", driver, ".process"))).empty();
    if (is_given(driver)) filtered.insert(path);
    if (runs && driver == "lfs") cleaned[path] = "lfs";
    // Git converts the ends of a large text's lines too, since its patch is a binary one.
    const bool large = static_cast<uint64_t>(sent_files.at(path).st_size) > protocol::kLargestTextInPatch;
    if ((runs || is_given(fields[at + 5]) || (large && !is_given(driver))) && !is_given(fields[at + 8]))
      converted.insert(path);
  }
  uint32_t newest = 0;
  for (IndexEntry& entry : entries_) {
    const auto file = sent_files.find(entry.path);
    const bool unchanged = file != sent_files.end() && entry.describes(file->second);
    if (unchanged && converted.contains(entry.path)) cleaned[entry.path] = entry.id;
    if (!unchanged || !filtered.contains(entry.path)) entry.seconds = entry.size = 0;
    newest = std::max(newest, entry.seconds);
  }
  // Git trusts a time only if its index is from a later second.
  using std::chrono::system_clock;
  std::this_thread::sleep_until(std::min(system_clock::from_time_t(newest), system_clock::now()) +
                                Millis(newest > 0 ? 1020 : 0));
  return newest > 0;
}

void Repository::write_index() {
  for (IndexEntry& entry : entries_) {
    for (size_t end = 0; !excluded.empty() && end != std::string::npos;) {
      end = entry.path.find('/', end + 1);
      if (excluded.contains(std::string_view(entry.path).substr(0, end))) entry.flags |= IndexEntry::kSkipWorkTree;
    }
  }
  write_file(stand_in_ + "/index", index_file(entries_, config_.get("extensions.objectformat") == "sha256" ? 32 : 20));
  ask({"update-index", "--force-write-index"});
  std::filesystem::copy_file(stand_in_ + "/index", made() + "/index");
}

// Stashes and tools' own refs are no part of the history, and may hold ignored files. Returns a line for each id.
std::string Repository::write_refs(const std::string& branch, const std::string& head) const {
  const std::string out = made();
  write_file(out + "/HEAD", cat(branch.empty() ? head : "ref: refs/heads/" + branch, "\n"));
  std::string tips = head.empty() ? "" : head + "\n";
  if (!prefix.empty()) {
    if (!branch.empty() && !head.empty()) write_file(cat(out, "/refs/heads/", branch), tips);
    return tips;
  }
  const std::string refs = ask({"for-each-ref", "--format=%(objectname) %(refname) %(symref)", "refs/heads",
                                "refs/tags", "refs/remotes", "refs/notes", "refs/pull", "refs/merge-requests"});
  std::string packed;
  for (const std::string_view line : records(refs, '\n')) {
    const auto words = split(line, ' ');
    if (words.at(2).empty()) {
      packed += cat(words[0], " ", words[1], "\n");
      tips += cat(words[0], "\n");
    } else {
      write_file(cat(out, "/", words[1]), cat("ref: ", words[2], "\n"));
    }
  }
  write_file(out + "/packed-refs", packed);
  if (std::filesystem::exists(stand_in_ + "/MERGE_HEAD")) {
    const std::string merging = ask({"rev-list", "--ignore-missing", "--no-walk", "MERGE_HEAD", "--"});
    write_file(out + "/MERGE_HEAD", merging);
    tips += merging;
  }
  if (std::filesystem::exists(scratch_ + "/in/shallow"))
    std::filesystem::copy_file(scratch_ + "/in/shallow", out + "/shallow");
  return tips;
}

// What `git log .` shows in a subfolder, as commits that have nothing but that folder. Returns the last one, if any.
std::string Repository::rewrite_history(const std::string& head) const {
  const std::string format = "--format=%H %P%x00author %an <%ae> %ad%ncommitter %cn <%ce> %cd%x00%B";
  std::string log;
  try {
    log = ask({"log", "-z", "--date=raw", format, "--reverse", "--topo-order", "--parents", head, "--", prefix});
  } catch (const Failure&) {
    if (!config_.is_partial_clone()) throw;
    log = ask({"log", "-z", "--date=raw", format, "-1", head, "--"});  // it lacks the older trees
  }
  const auto fields = records(log, '\0');
  std::string wanted;
  for (size_t at = 0; at + 2 < fields.size(); at += 3)
    wanted += cat(fields[at].substr(0, head.size()), ":", prefix, "\n");
  if (wanted.empty()) return "";
  const std::string found = ask({"cat-file", "--batch-check=%(objecttype) %(objectname)"}, wanted);
  const auto trees = records(found, '\n');
  if (3 * trees.size() != fields.size())
    throw Failure(Code::unsupported, "the folder's name has a line break; rename it");

  std::unordered_map<std::string_view, size_t> marks;
  std::string script;
  for (size_t number = 0; number < trees.size(); ++number) {
    const auto ids = records(fields[3 * number], ' ');
    const std::string_view message = fields[3 * number + 2];
    script += cat("reset refs/subfolder\ncommit refs/subfolder\nmark :", number + 1, "\n", fields[3 * number + 1],
                  "\ndata ", message.size(), "\n", message, "\n");
    const char* kind = "from :";
    for (const std::string_view parent : ids) {
      if (marks.contains(parent)) script += cat(std::exchange(kind, "merge :"), marks[parent], "\n");
    }
    marks[ids.at(0)] = number + 1;
    script +=
        trees[number].starts_with("tree ") ? cat("M 040000 ", trees[number].substr(5), " \"\"\n\n") : "deleteall\n\n";
  }
  // Unpacking would touch the times of the user's own objects.
  return first_line(
      ask({"-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--force", "--date-format=raw-permissive"},
          cat(script, "get-mark :", trees.size(), "\n")));
}

// Only what the refs and the index lead to. What only the index has is in a pack apart, which the next version drops.
bool Repository::write_objects(const std::string& tips, const std::string& head, const std::string& earlier_history,
                               OldObjects old_objects) {
  // A partial or a shallow history can grow at its far end.
  const std::string shallow = folders::read_named_file(scratch_ + "/in/shallow");
  const std::string kind = config_.is_partial_clone()
                               ? "partial"
                               : cat("shallow-", std::ranges::count(shallow, '\n'), "-", first_line(shallow));
  const auto ids = records(tips, '\n');
  history = cat(kind, " ", join(std::set(ids.begin(), ids.end()), " "));
  const auto without = [](const auto& all) { return all.empty() ? "" : "^" + join(all, "\n^") + "\n"; };

  std::vector<std::string_view> earlier = split(earlier_history, ' ');
  bool builds_on = earlier.front() == kind && kind != "partial" && earlier.size() > 1;
  earlier.erase(earlier.begin());
  const auto is_id = [](std::string_view id) {
    return !id.empty() && id.find_first_not_of("0123456789abcdef") == id.npos;
  };
  try {
    builds_on = builds_on && std::ranges::all_of(earlier, is_id) &&
                (history == earlier_history || list_objects(cat(join(earlier, "\n"), "\n", without(ids))).empty() ||
                 old_objects == OldObjects::kept);
  } catch (const Failure&) {
    builds_on = false;  // some of it has gone
  }
  if (!builds_on || history != earlier_history)
    write_pack("pack", list_objects(tips + (builds_on ? without(earlier) : "")));
  write_pack("staged", list_objects(head.empty() ? "" : cat("^", head, "^{tree}\n"), "--indexed-objects"));
  return builds_on;
}

std::string Repository::list_objects(const std::string& revisions, const char* more) const {
  return ask({"rev-list", "--objects", "--no-object-names", more,
              config_.is_partial_clone() ? "--missing=allow-any" : "--missing=error", "--stdin"},
             revisions);
}

// A search for new deltas would take most of the time, and old ones are kept.
void Repository::write_pack(const std::string& name, const std::string& objects) const {
  if (objects.empty()) return;
  const std::string pack = cat(made(), "/objects/pack/", name);
  const std::string id = first_line(
      ask({"pack-objects", "--quiet", "--window=0", "--compression=1", "--delta-base-offset", pack}, objects));
  if (config_.is_partial_clone()) write_file(cat(pack, "-", id, ".promisor"), "");
}

}  // namespace sandpool::git
