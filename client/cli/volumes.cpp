// `sandpool volume create`, `ls` and `rm`, and the option --volume.
#include <unistd.h>

#include <filesystem>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/text.h"
#include "io/child.h"
#include "protocol/ops/volumes.h"

namespace sandpool::cli {
namespace {

constexpr size_t kVolumeChunk = 1 * kMiB;

/// A folder of any size goes through, with no copy on this side.
void send_folder(const std::string& folder, const Client::Sink& send) {
  Pipe pipe = make_pipe();
  io::Child tar({.argv = {find_program("tar").value_or("/bin/tar"), "--create", "--format=gnu", "--owner=0",
                          "--group=0", "--numeric-owner", "."},
                 .folder = folder,
                 .fds = {-1, pipe.write.get(), STDERR_FILENO}});
  pipe.write.reset();
  std::string chunk(kVolumeChunk, '\0');
  while (const size_t got = check(read(pipe.read.get(), chunk.data(), chunk.size()), "cannot read", folder))
    send(chunk.substr(0, got));
  if (tar.wait() != 0)
    throw Failure(Code::io_error, cat("cannot read all of ", quote(folder), ", as tar ", tar.ending()));
}

}  // namespace

std::optional<std::vector<protocol::VolumeMount>> volume_mounts(const Options& options) {
  if (options.volumes.empty()) return {};
  std::vector<protocol::VolumeMount> mounts;
  for (const std::string& text : options.volumes) {
    if (text == "none") continue;
    const auto parts = split(text, ':');
    if (text.starts_with('/') || text.starts_with('.')) {
      throw Failure(Code::bad_request, cat("--volume ", quote(text),
                                           " names a folder of yours; give that as --workspace, or "
                                           "copy it with `sandpool volume create NAME --from DIR`"));
    }
    if (parts.size() < 2 || parts.size() > 3 || (parts.size() == 3 && parts[2] != "ro" && parts[2] != "rw"))
      throw Failure(Code::bad_request,
                    cat("--volume ", quote(text), " will not do; write NAME:/path or NAME:/path:ro"));
    mounts.push_back({std::string(parts[0]), std::string(parts[1]), parts.size() == 3 && parts[2] == "ro"});
  }
  return mounts;
}

int create_volume(const Options& options) {
  const bool has_files = !options.source.empty();
  if (has_files && !std::filesystem::is_directory(options.source))
    throw Failure(Code::bad_request, cat("--from ", quote(options.source), " is not a folder; give one"));
  const protocol::Map request =
      protocol::to_map(protocol::CreateVolume{{options.name.value()}, size(options.disk, "--size"), {}, has_files});
  Client client = connect(options);
  const StatusLine status("making the volume");
  const protocol::Value made = has_files
                                   ? client.pour("create_volume", request, std::bind_front(send_folder, options.source))
                                   : client.call("create_volume", request);
  options.json ? print_json(made) : print_line(made["volume"].text());
  return 0;
}

int list_volumes(const Options& options) {
  const protocol::Value listed = connect(options).call("list_volumes");
  std::vector<std::vector<std::string>> rows{{"VOLUME", "SIZE", "USED", "READERS", "WRITER"}};
  for (const protocol::VolumeInfo& one : protocol::from_result<protocol::VolumeList>(listed).volumes)
    rows.push_back(
        {one.volume, format_size(one.size), format_size(one.used_bytes), cat(one.readers), one.writer.value_or("")});
  options.json ? print_json(listed) : print_table(rows);
  return 0;
}

int remove_volumes(const Options& options) { return for_each_target(options, "delete_volume", "volume", "deleted"); }

}  // namespace sandpool::cli
