#include "guest/workspace/tools.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "core/error.h"
#include "core/paths.h"
#include "guest/workspace/archive.h"
#include "guest/workspace/paths.h"
#include "guest/workspace/update.h"

namespace sandpool::guest::workspace {
namespace {

void unpack(uid_t uid, gid_t gid, const char* folder) {
  make_folders(folder, 0755);
  check(chown(folder, uid, gid) < 0 || chdir(folder) < 0 || setgid(gid) < 0 ? -1 : setuid(uid), "cannot enter", folder);
  umask(0);
  unpack_into("./");
}

}  // namespace

int run_tool(const std::vector<std::string>& arguments) {
  const auto id_at = [&](size_t index) { return static_cast<uint32_t>(std::stoul(arguments.at(index))); };
  try {
    const std::string& action = arguments.at(0);
    if (action == "unpack") {
      unpack(id_at(1), id_at(2), arguments.at(3).c_str());
    } else if (action == "update" || action == "overwrite") {
      apply_update({id_at(1), id_at(2), arguments.at(3), arguments.at(4), action == "overwrite"});
    } else {
      action == "list" ? write_listing() : write_changes(action == "diff-all");
    }
    return 0;
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "%s\n", exception.what());
    return to_error(exception).code == Code::conflict ? kConflictExit : 1;
  }
}

}  // namespace sandpool::guest::workspace
