// `open_workspace`, `unpack_workspace`, `diff`, `workspace_files` and `update_workspace`.
#include "guest/ops.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/paths.h"
#include "core/text.h"
#include "guest/boot/mounts.h"
#include "guest/commands/exec.h"
#include "guest/proc.h"
#include "guest/users.h"
#include "guest/volumes/copies.h"
#include "guest/workspace/notes.h"
#include "guest/workspace/paths.h"
#include "guest/workspace/tools.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::guest {
namespace {

using workspace::kBase;
using workspace::kLayers;

constexpr size_t kLongestComplaint = 1 * kKiB;

/// Its owner and whether it is read-only, for a boot from this disk. It exists once there is a workspace.
std::string terms_file() { return cat(kLayers, "/terms"); }
bool has_workspace() { return access(terms_file().c_str(), F_OK) == 0; }

void require_no_workspace() {
  if (has_workspace()) throw Failure(Code::conflict, "it has a workspace already; leave 'workspace' out");
}

void require_workspace() {
  if (!has_workspace()) throw Failure(Code::not_found, "this sandbox has no workspace; acquire one with a workspace");
}

const char* overlay_options(const std::string& disk) { return disk.empty() ? "" : ",redirect_dir=on,xino=on"; }

void mount_given(const std::string& disk, const User& user) {
  const std::string layers = cat(kLayers, "/given");
  make_folders(workspace::kUpdates, 0755);
  make_folders(layers + "/upper", 0755);
  check(chown((layers + "/upper").c_str(), user.uid, user.gid), "cannot hand over the workspace");
  try {
    mount_overlay(workspace::kGiven, kBase, layers, overlay_options(disk));
  } catch (const Failure&) {
    rmdir(workspace::kGiven);
    throw;
  }
}

void mount_workspace(const std::string& disk, const User& user, bool read_only) {
  if (!disk.empty()) mount_at(kBase, "erofs", MS_RDONLY, "", disk);
  if (!disk.empty() && (user.uid != 0 || user.gid != 0)) show_as(user, kBase);  // so one image serves every user
  make_folders(workspace::kUpper, 0755);
  check(chown(workspace::kUpper, user.uid, user.gid), "cannot hand over the workspace");
  if (workspace::was_updated()) mount_given(disk, user);
  workspace::hide_lone_notes();
  mount_overlay(read_only ? workspace::kWritable : protocol::kWorkspaceFolder, kBase, kLayers, overlay_options(disk));
  if (!read_only) return;
  mount_at(protocol::kWorkspaceFolder, "", MS_BIND, "", workspace::kWritable);
  mount_at(protocol::kWorkspaceFolder, "", MS_BIND | MS_REMOUNT | MS_RDONLY);
}

/// The agent's own program does the work, as a command, so that its memory and time are bounded like any other's.
class ToolCall final : public ExecCall {
 public:
  ToolCall(Id id, const protocol::guest::Workspace& how, ProcessTable& process_table)
      : ExecCall(id, unpacking(how, kBase), process_table) {}
  ToolCall(Id id, const protocol::guest::UnpackVolume& how, ProcessTable& process_table)
      : ExecCall(id, unpacking(how, folder_of_copy(how.disk)), process_table) {}
  ToolCall(Id id, const protocol::guest::Diff& diff, ProcessTable& process_table)
      : ExecCall(id, comparing(diff), process_table), limit_(diff.limit.value_or(UINT64_MAX)) {}
  ToolCall(Id id, const protocol::guest::ListFiles& list, ProcessTable& process_table)
      : ExecCall(id, listing(), process_table), limit_(list.limit.value_or(UINT64_MAX)) {}
  ToolCall(Id id, const protocol::Update& update, ProcessTable& process_table, const std::string& disk)
      : ExecCall(id, updating(update, disk), process_table), counts_("") {
    is_updating_ = true;
  }
  ~ToolCall() override { is_updating_ = is_updating_ && !counts_; }

 private:
  static protocol::NewProcess listing() {
    require_workspace();
    protocol::NewProcess new_process;
    new_process.argv = {workspace::kToolPath, "list"};
    return new_process;
  }

  static protocol::NewProcess updating(const protocol::Update& update, const std::string& disk) {
    require_workspace();
    if (is_updating_) throw Failure(Code::conflict, "its workspace is being updated already; wait for that");
    const std::string terms = read_text(terms_file());
    const User user = find_user(terms.substr(3));
    if (!workspace::was_updated()) mount_given(disk, user);
    protocol::NewProcess new_process;
    new_process.argv = {
        workspace::kToolPath, update.force ? "overwrite" : "update",
        cat(user.uid),        cat(user.gid),
        update.since,         terms.starts_with("ro") ? base_name(workspace::kWritable) : protocol::kWorkspaceFolder};
    new_process.stdin_open = true;
    return new_process;
  }

  static protocol::NewProcess unpacking(const protocol::guest::Workspace& how, const std::string& folder) {
    if (folder == kBase) require_no_workspace();
    const User user = find_user(how.user);
    protocol::NewProcess new_process;
    new_process.argv = {workspace::kToolPath, "unpack", cat(user.uid), cat(user.gid), folder};
    new_process.stdin_open = true;
    return new_process;
  }

  static protocol::NewProcess comparing(const protocol::guest::Diff& diff) {
    require_workspace();
    protocol::NewProcess new_process;
    new_process.argv = {workspace::kToolPath, diff.ignored ? "diff-all" : "diff"};
    return new_process;
  }

  void on_orphaned() override {}

  void on_output(std::string_view stream, std::string_view data) override {
    if (stream == "stderr") return void(complaint_ += data.substr(0, kLongestComplaint - complaint_.size()));
    if (counts_) return void(*counts_ += data);
    if ((size_ += data.size()) > limit_)
      fail({Code::too_large, cat("the result has more than ", format_size(limit_), "; set `stream`")});
    ExecCall::on_output("data", data);
  }

  void on_exit(const protocol::ExitStatus& status) override {
    if (cancelled()) return ExecCall::on_exit(status);
    if (status.exit_code == 0 && counts_) {
      const auto numbers = split(*counts_, ' ');
      return finish(
          protocol::to_map(protocol::Updated{leading_number(numbers.front()), leading_number(numbers.back())}));
    }
    if (status.exit_code == 0) return finish(protocol::to_map(protocol::Transferred{size_}));
    if (status.exit_code == workspace::kConflictExit) return fail({Code::conflict, cat(trim(complaint_))});
    if (status.oom_killed) return fail({Code::no_space, "it ran out of memory; raise the template's memory"});
    const bool full = complaint_.find("No space left") != std::string::npos;
    fail({full ? Code::no_space : Code::io_error,
          cat(complaint_.empty() ? "it was killed" : trim(complaint_), full ? "; raise the template's disk" : "")});
  }

  uint64_t limit_ = 0;
  uint64_t size_ = 0;
  std::string complaint_;
  std::optional<std::string> counts_;  ///< Only for an update.
  static inline bool is_updating_ = false;
};

}  // namespace

void add_workspace_ops(Calls& calls, ProcessTable& process_table, const std::string& disk) {
  if (has_workspace()) {
    const std::string terms = read_text(terms_file());
    mount_workspace(disk, find_user(terms.substr(3)), terms.starts_with("ro"));
  }
  calls.open<protocol::guest::Workspace, ToolCall>("unpack_workspace", process_table);
  calls.open<protocol::guest::UnpackVolume, ToolCall>("unpack_volume", process_table);
  calls.open<protocol::guest::Diff, ToolCall>("diff", process_table);
  calls.open<protocol::guest::ListFiles, ToolCall>("workspace_files", process_table);
  calls.open<protocol::Update, ToolCall>("update_workspace", process_table, disk);
  calls.answer<protocol::guest::Workspace>("open_workspace", [disk](const protocol::guest::Workspace& how) {
    require_no_workspace();
    const User user = find_user(how.user);
    mount_workspace(disk, user, how.read_only);
    write_text(terms_file(), cat(how.read_only ? "ro " : "rw ", user.uid, ":", user.gid));
    return protocol::Empty{};
  });
}

}  // namespace sandpool::guest
