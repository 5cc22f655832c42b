#include "guest/workspace/notes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/fd.h"
#include "core/text.h"
#include "guest/workspace/paths.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::guest::workspace {
namespace {

bool was_given(std::string_view path) { return access(cat(last_given(), "/", path).c_str(), F_OK) == 0; }

}  // namespace

Notes read_notes() {
  Notes notes{.exist = was_given(protocol::kWorkspaceNotes)};
  if (!notes.exist) return notes;
  const Fd file = open_file(cat(last_given(), "/", protocol::kWorkspaceNotes), O_RDONLY);
  std::string buffer(size_of(file), '\0');
  const std::string_view text = read_at(file, 0, buffer, protocol::kWorkspaceNotes);
  if (!text.starts_with(protocol::kWorkspaceNotesVersion))
    throw Failure(Code::unsupported, "the workspace is from a newer client than its template; build that again");
  const auto fields = split(text.substr(protocol::kWorkspaceNotesVersion.size()), '\0');
  for (size_t at = 0; at + 2 < fields.size(); at += 3) {
    const std::string_view kind = fields[at];
    const std::string path(fields[at + 1]);
    const std::string_view value = fields[at + 2];
    if (kind == "prefix") {
      notes.prefix = path;
      notes.sha256 = value == "sha256";
    } else if (kind == "repository" || kind == "repository-any-case") {
      notes.repositories[path].add(value);
      notes.repositories[path].any_case = kind != "repository";
    } else if (kind == "ignored") {
      notes.ignored.insert(path);
    } else if (kind == "rules") {
      notes.rules[path] = value;
    } else if (kind == "cleaned") {
      notes.cleaned[path] = value;
    }
  }
  return notes;
}

void hide_lone_notes() {
  if (!was_given(protocol::kWorkspaceNotes) || was_given(".git/HEAD")) return;
  // This is how an overlay marks what has been deleted.
  if (mknod(cat(kUpper, "/.git").c_str(), S_IFCHR, 0) < 0 && errno != EEXIST) check(-1, "cannot hide the notes");
}

}  // namespace sandpool::guest::workspace
