#include "workspaces/volume_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/text.h"
#include "images/layers.h"
#include "images/stages.h"
#include "io/files.h"
#include "protocol/codec.h"
#include "vmm/clone_files.h"

namespace sandpool::workspaces {
namespace {

void take_back(const std::string& image) {
  check(chown(image.c_str(), geteuid(), getegid()), "cannot take back", image);
  check(chmod(image.c_str(), jail::kSharedMode), "cannot protect", image);
}

}  // namespace

uint64_t VolumeFolder::used_bytes() const {
  uint64_t bytes = 0;
  for (const std::string& file : {image(), archive()}) {
    if (struct stat status{}; stat(file.c_str(), &status) == 0) bytes += status.st_blocks * S_BLKSIZE;
  }
  return bytes;
}

std::optional<VolumeRecord> VolumeFolder::read_record() const {
  if (access(record().c_str(), F_OK) != 0 && errno == ENOENT) return {};
  uint64_t format = 0;
  try {
    const std::string bytes = read_text(record());
    protocol::Value fields = protocol::decode(bytes, bytes.size());
    format = fields["format"].number();
    if (format == VolumeRecord::kFormat) return protocol::from_result<VolumeRecord>(std::move(fields));
  } catch (const Failure& failure) {
    throw Failure(Code::corrupt, cat(record(), " is damaged (", failure.what(), "); put it back from a copy"));
  }
  throw Failure(Code::unsupported, cat(record(), " has the format ", format, " and this version reads ",
                                       VolumeRecord::kFormat, "; upgrade sandpool"));
}

void VolumeFolder::write_record(const VolumeRecord& record) const {
  std::string bytes;
  protocol::encode(protocol::to_map(record), bytes);
  replace_file(this->record(), bytes, 0600);
  flush_to_disk(parent_path(path_));
}

uint64_t VolumeFolder::receive(const Fd& input, uint64_t limit) const {
  make_folders(path_, 0700);
  const Fd file = open_file(archive(), O_WRONLY | O_CREAT | O_EXCL, jail::kSharedMode);
  std::string buffer(256 * kKiB, '\0');
  uint64_t size = 0;
  while (const size_t got = check(TEMP_FAILURE_RETRY(read(input.get(), buffer.data(), buffer.size())), "cannot read")) {
    if ((size += got) > limit) {
      throw Failure(Code::too_large, cat("its files come to more than ", format_size(limit),
                                         "; give it a larger size, within volumes.size and your quota of storage"));
    }
    write_all(file.get(), {buffer.data(), got}, archive());
  }
  if (size == 0) write_all(file.get(), std::string(kKiB, '\0'), archive());  // an archive of no files
  return size;
}

void VolumeFolder::make_image(const jail::Jail& jail, uint64_t size, const std::string& work,
                              const std::stop_token& stop) const {
  images::pack_volume(jail, open_file(archive(), O_RDONLY), size, work, image(), {stop});
  take_back(image());
  flush_to_disk(image());
}

void VolumeFolder::ready_for_writer() const {
  unlink(archive().c_str());
  check(chmod(image().c_str(), 0600), "cannot write", image());
}

void VolumeFolder::ready_for_readers(const jail::Jail& jail, uint64_t size, const std::string& work) const {
  const auto e2fsck = find_program("e2fsck");
  if (!e2fsck) throw Failure(Code::unsupported, "e2fsck is missing; install the Debian package e2fsprogs");
  const io::OwnedFolder own(work);
  ready_for_writer();
  check(link(image().c_str(), (own / "image").c_str()), "cannot link", image());
  try {
    jail.run_tool(
        {.argv = {*e2fsck, "-p", "-E", "journal_only", "image"}, .env = {"EXT2FS_NO_MTAB_OK=1"}, .folder = work},
        vmm::formatter_policy(), {.largest_file = size}, {images::kLongestStage});
  } catch (const Failure& failure) {
    throw Failure(Code::corrupt, cat("its last writer left it damaged (", printable(failure.what()),
                                     "); copy its files out from a sandbox that may write to it, or delete it"));
  }
  take_back(image());
}

void VolumeFolder::remove() const {
  if (unlink(record().c_str()) == 0) flush_to_disk(path_);
  std::filesystem::remove_all(path_);
}

}  // namespace sandpool::workspaces
