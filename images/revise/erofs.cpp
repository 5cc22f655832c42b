#include "images/revise/erofs.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::images {
namespace {

struct Field {
  size_t at;
  size_t size;
};

constexpr uint64_t kSuperblock = 1024;
constexpr Field kMagic{0, 4};
constexpr Field kHarmlessFeatures{8, 4};
constexpr Field kBlockBits{12, 1};
constexpr Field kRootInode{14, 2};
constexpr Field kBlockCount{36, 4};
constexpr Field kInodesBlock{40, 4};
constexpr Field kOtherFeatures{80, 4};
constexpr uint64_t kErofsMagic = 0xe0f5e1e2;
constexpr uint64_t kHasChecksum = 1;
constexpr uint64_t kPadsCompressedData = 1;

// An inode is short or long. Its number counts in short ones.
constexpr size_t kShortInode = 32;
constexpr size_t kLongInode = 64;
constexpr Field kFormat{0, 2};
constexpr Field kAttributeCount{2, 2};
constexpr Field kMode{4, 2};
constexpr Field kFirstBlock{16, 4};
constexpr Field kShortLinks{6, 2};
constexpr Field kShortSize{8, 4};
constexpr Field kLongSize{8, 8};
constexpr Field kLongTime{32, 8};
constexpr Field kLongLinks{44, 4};
constexpr uint64_t kIsLong = 1;
constexpr uint64_t kHasTail = 4;

// Each block of a folder has entries in the order of their names, and then those names.
constexpr size_t kEntrySize = 12;
constexpr Field kEntryInode{0, 8};
constexpr Field kEntryName{8, 2};
constexpr Field kEntryType{10, 1};
constexpr uint8_t kFileType = 1;
constexpr uint8_t kFolderType = 2;
constexpr uint8_t kLinkType = 7;

constexpr size_t kDeepestFolder = 256;

uint64_t get(std::string_view record, Field field) {
  uint64_t value = 0;
  record.copy(reinterpret_cast<char*>(&value), field.size, field.at);
  return value;
}

void set(std::string& record, Field field, uint64_t value) {
  record.replace(field.at, field.size, reinterpret_cast<const char*>(&value), field.size);
}

void require_known(bool holds, std::string_view what) {
  if (!holds) throw Failure(Code::unsupported, cat("the image has ", what));
}

uint64_t blocks_for(uint64_t size) { return size / kBlock + (size % kBlock != 0 ? 1 : 0); }

}  // namespace

Erofs::Erofs(Blocks& blocks) : blocks_(blocks) {
  const std::string super = blocks.read(kSuperblock, 128);
  require_known(get(super, kMagic) == kErofsMagic && (uint64_t{1} << get(super, kBlockBits) % 64) == kBlock &&
                    (get(super, kOtherFeatures) & ~kPadsCompressedData) == 0,
                "an unknown format");
  inodes_start_ = get(super, kInodesBlock) * kBlock;
  root_ = get(super, kRootInode);
}

Erofs::Inode Erofs::inode_at(uint64_t number) const {
  const uint64_t offset = inodes_start_ + number * kShortInode;
  const uint64_t format = get(blocks_.read(offset, kShortInode), kFormat);
  const bool is_long = (format & kIsLong) != 0;
  const std::string record = blocks_.read(offset, is_long ? kLongInode : kShortInode);
  require_known((format & ~(kIsLong | kHasTail)) == 0 && get(record, kAttributeCount) == 0, "an unknown kind of inode");
  const uint64_t size = get(record, is_long ? kLongSize : kShortSize);
  return {offset,
          record.size(),
          static_cast<mode_t>(get(record, kMode)),
          size,
          get(record, kFirstBlock),
          (format & kHasTail) != 0 && size > 0 ? (size - 1) % kBlock + 1 : 0,
          static_cast<uint32_t>(get(record, is_long ? kLongLinks : kShortLinks))};
}

Erofs::Folder& Erofs::folder_at(uint64_t number) {
  if (const auto known = folders_.find(number); known != folders_.end()) return known->second;
  const Inode inode = inode_at(number);
  std::string data = inode.size > inode.tail ? blocks_.read(inode.first_block * kBlock, inode.size - inode.tail) : "";
  data += blocks_.read(inode.offset + inode.own_size, inode.tail);
  Folder& folder = folders_[number];
  for (size_t start = 0; start < data.size(); start += kBlock) {
    const std::string_view block = std::string_view(data).substr(start, kBlock);
    const size_t count = get(block, kEntryName) / kEntrySize;
    for (size_t i = 0; i < count; ++i) {
      const std::string_view entry = block.substr(i * kEntrySize);
      const size_t end = i + 1 < count ? get(entry.substr(kEntrySize), kEntryName) : block.size();
      const std::string_view name = block.substr(0, end).substr(get(entry, kEntryName));
      folder.entries[std::string(name.substr(0, name.find('\0')))] = {get(entry, kEntryInode),
                                                                      static_cast<uint8_t>(get(entry, kEntryType))};
    }
  }
  return folder;
}

std::optional<uint64_t> Erofs::find_folder(Path path, bool made) {
  uint64_t number = root_;
  for (const std::string& name : path) {
    const auto& entries = folder_at(number).entries;
    const auto found = entries.find(name);
    const bool is_there = found != entries.end() && found->second.type == kFolderType;
    if (!is_there && !made) return {};
    require_known(is_there || found == entries.end(), "a file where a folder is needed");
    number = is_there ? found->second.inode : add(number, name, {S_IFDIR | 0755});
  }
  return number;
}

void Erofs::put(Path path, const File& file) {
  if (const auto folder = S_ISDIR(file.mode) ? find_folder(path, false) : std::nullopt) {
    std::string mode(kMode.size, '\0');
    set(mode, {0, kMode.size}, file.mode);
    return blocks_.write(inode_at(*folder).offset + kMode.at, mode);
  }
  remove(path);
  add(find_folder(path.first(path.size() - 1), true).value(), path.back(), file);
}

void Erofs::remove(Path path) {
  const std::optional<uint64_t> parent = find_folder(path.first(path.size() - 1), false);
  const auto removed =
      parent ? folder_at(*parent).entries.extract(path.back()) : decltype(Folder::entries)::node_type();
  if (!removed) return;
  folder_at(parent.value()).changed = true;
  erase(removed.mapped().inode, 0);
}

uint64_t Erofs::add(uint64_t parent, const std::string& name, const File& file) {
  if (next_inode_offset_ % kBlock == 0) next_inode_offset_ = blocks_.grow(1) * kBlock;
  const uint64_t offset = std::exchange(next_inode_offset_, next_inode_offset_ + kLongInode);
  const uint64_t number = (offset - inodes_start_) / kShortInode;
  const uint64_t first_block = allocate(file.size);
  for (uint64_t done = 0; done < file.size;) {
    const std::string_view piece = file.read().substr(0, file.size - done);
    if (piece.empty()) throw Failure(Code::bad_request, cat(quote(name), " is cut short"));
    blocks_.write(first_block * kBlock + done, piece);
    done += piece.size();
  }
  std::string record(kLongInode, '\0');
  set(record, kFormat, kIsLong);
  set(record, kMode, file.mode);
  set(record, kLongSize, file.size);
  set(record, kFirstBlock, first_block);
  set(record, kLongTime, file.time);
  set(record, kLongLinks, 1);
  blocks_.write(offset, record);
  if (S_ISDIR(file.mode)) folders_[number] = {{{".", {number, kFolderType}}, {"..", {parent, kFolderType}}}, true};
  Folder& folder = folder_at(parent);
  folder.entries[name] = {number, S_ISDIR(file.mode) ? kFolderType : S_ISLNK(file.mode) ? kLinkType : kFileType};
  folder.changed = true;
  return number;
}

void Erofs::erase(uint64_t number, size_t depth) {
  const Inode inode = inode_at(number);
  require_known(S_ISDIR(inode.mode) || inode.links == 1, "a file with several names");
  require_known(depth < kDeepestFolder, "folders that are too deep");
  if (S_ISDIR(inode.mode)) {
    for (const auto& [name, entry] : std::exchange(folder_at(number).entries, {})) {
      if (name != "." && name != "..") erase(entry.inode, depth + 1);
    }
    folders_.erase(number);
  }
  erase_data(inode);
  blocks_.zero(inode.offset, inode.own_size);
}

void Erofs::erase_data(const Inode& inode) {
  blocks_.zero(inode.offset + inode.own_size, inode.tail);
  const uint64_t count = blocks_for(inode.size - inode.tail);
  if (count == 0) return;
  require_known(count <= blocks_.count(), "a file that is larger than itself");
  blocks_.zero(inode.first_block * kBlock, count * kBlock);
  free_runs_.emplace(count, inode.first_block);
}

uint64_t Erofs::allocate(uint64_t size) {
  const uint64_t count = blocks_for(size);
  if (count == 0) return 0;
  const auto fit = free_runs_.lower_bound(count);
  if (fit == free_runs_.end()) return blocks_.grow(count);
  const auto [length, first] = *fit;
  free_runs_.erase(fit);
  if (length > count) free_runs_.emplace(length - count, first + count);
  return first;
}

void Erofs::write_folder(uint64_t number, const Folder& folder) {
  std::string data;
  for (auto next = folder.entries.begin(); next != folder.entries.end();) {
    auto end = next;
    size_t count = 0;
    for (size_t used = 0; end != folder.entries.end() && (used += kEntrySize + end->first.size()) <= kBlock; ++end)
      ++count;
    require_known(count > 0, "a name that is too long");
    std::string block(count * kEntrySize, '\0');
    for (size_t at = 0; next != end; ++next, at += kEntrySize) {
      set(block, {at + kEntryInode.at, kEntryInode.size}, next->second.inode);
      set(block, {at + kEntryName.at, kEntryName.size}, block.size());
      set(block, {at + kEntryType.at, kEntryType.size}, next->second.type);
      block += next->first;
    }
    data.resize(blocks_for(data.size()) * kBlock);
    data += block;
  }
  const Inode inode = inode_at(number);
  erase_data(inode);
  const uint64_t first_block = allocate(data.size());
  blocks_.write(first_block * kBlock, data);

  const bool is_long = inode.own_size == kLongInode;
  const auto is_folder = [](const auto& entry) { return entry.second.type == kFolderType; };
  const uint64_t links = std::ranges::count_if(folder.entries, is_folder);
  require_known(is_long || links <= UINT16_MAX, "a folder with too many folders");
  std::string record = blocks_.read(inode.offset, inode.own_size);
  set(record, kFormat, is_long ? kIsLong : 0);
  set(record, is_long ? kLongSize : kShortSize, data.size());
  set(record, is_long ? kLongLinks : kShortLinks, links);
  set(record, kFirstBlock, first_block);
  blocks_.write(inode.offset, record);
}

// The store has a checksum of the whole image, so the first block needs none of its own.
void Erofs::finish() {
  for (const auto& [number, folder] : folders_) {
    if (folder.changed) write_folder(number, folder);
  }
  std::string super = blocks_.read(kSuperblock, 128);
  set(super, kHarmlessFeatures, get(super, kHarmlessFeatures) & ~kHasChecksum);
  set(super, kBlockCount, blocks_.count());
  blocks_.write(kSuperblock, super);
}

}  // namespace sandpool::images
