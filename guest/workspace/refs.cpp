#include "guest/workspace/refs.h"

#include <sys/stat.h>
#include <unistd.h>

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

}  // namespace

Refs read_refs(const std::string& git_folder) {
  Refs refs;
  for_each_line(git_folder + "packed-refs", [&](std::string_view line) {
    if (const auto words = split(line, ' '); words.size() == 2 && words[1].starts_with("refs/"))
      refs[std::string(words[1])] = words[0];
  });
  add_loose_refs(git_folder, "refs", refs);
  return refs;
}

void replace_hosts_refs(const std::string& git_folder, const Refs& before, const Refs& now) {
  const auto has = [](const Refs& refs, const auto& ref) {
    return refs.contains(ref.first) && refs.at(ref.first) == ref.second;
  };
  Refs all = now;
  Refs own = read_refs(git_folder);
  if (const std::string head(trim(line_after(git_folder + "HEAD", ""))); !head.empty() && !head.starts_with("ref:"))
    all["refs/before-sync/" + head] = head;
  for (const auto& ref : own) {
    if (has(before, ref) || has(now, ref)) continue;
    all[now.contains(ref.first) ? "refs/before-sync/" + ref.second : ref.first] = ref.second;
  }
  std::string packed;
  for (const auto& [name, id] : all) packed += cat(id, " ", name, "\n");
  write_text(git_folder + "packed-refs.new", packed);
  check(rename((git_folder + "packed-refs.new").c_str(), (git_folder + "packed-refs").c_str()),
        "cannot write the refs");
  for (const auto& ref : own) unlink((git_folder + ref.first).c_str());
}

}  // namespace sandpool::guest::workspace
