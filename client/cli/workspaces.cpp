// `sandpool diff`, `sync` and `fetch`.
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/text.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::cli {
namespace {

/// A hunk with no lines, so that `git apply` refuses all that came before it too.
constexpr std::string_view kCutOff =
    "\ndiff --git a/incomplete b/incomplete\n--- a/incomplete\n+++ b/incomplete\n@@ -1 +1 @@\n";

}  // namespace

int diff(const Options& options) {
  const bool on_terminal = isatty(STDOUT_FILENO) != 0;
  bool began = false;
  std::string line;
  const auto show = [&](std::string_view event, std::string_view data) {
    began = true;
    if (!on_terminal) return show_output(event, data);
    for (const char letter : data) {
      const bool ends = letter == '\n' || letter == '\t';
      if (!ends) line += letter;
      if (ends || line.size() == 64 * kKiB)
        show_output(event, printable(std::exchange(line, {})).append(ends ? 1 : 0, letter));
    }
  };
  try {
    const protocol::Diff asked{{!options.json}, options.ignored};
    const protocol::Value result = connect(options).call("diff", in_sandbox(options.sandbox, asked), show);
    if (options.json) print_json(result);
  } catch (const Failure&) {
    if (began) show("data", kCutOff);
    throw;
  }
  return 0;
}

int sync_folder(const Options& options) {
  Client client = connect(options);
  const StatusLine status("sending the changes");
  const protocol::Updated updated =
      sync_workspace(client, options.sandbox, options.workspace.value_or("."), workspace_files(options), options.force);
  options.json ? print_json(protocol::to_map(updated))
               : print_line(cat(updated.written, " written, ", updated.removed, " removed"));
  return 0;
}

int fetch(const Options& options) {
  Client client = connect(options);
  const StatusLine status("fetching");
  const Fetched fetched = fetch_commits(client, options.sandbox, options.fetch);
  if (options.json) {
    print_json(protocol::Map{{"branch", fetched.branch}, {"commit", fetched.commit}, {"commits", fetched.commits}});
    return 0;
  }
  if (fetched.commits == 0) warn("there was no new commit; `sandpool diff` shows any work that is not committed");
  print_line(fetched.branch);
  return 0;
}

}  // namespace sandpool::cli
