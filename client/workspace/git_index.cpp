#include "client/workspace/git_index.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>

#include "core/error.h"

namespace sandpool::git {
namespace {

void append_big_endian(std::string& out, uint32_t number, int bytes = 4) {
  while (bytes-- > 0) out += static_cast<char>(number >> (8 * bytes));
}

}  // namespace

bool IndexEntry::describes(const struct stat& file) const {
  return seconds == static_cast<uint32_t>(file.st_mtime) && size == static_cast<uint32_t>(file.st_size) &&
         (nanoseconds == 0 || nanoseconds == file.st_mtim.tv_nsec);
}

std::vector<IndexEntry> parse_index(const std::string& listing, const std::string& prefix) {
  std::vector<IndexEntry> entries;
  for (size_t at = 0; at < listing.size();) {
    IndexEntry entry;
    std::array<char, 65> id{};
    int length = 0;
    const size_t tab = listing.find('\t', at);
    const size_t end = listing.find('\0', tab);
    if (end == std::string::npos || std::sscanf(&listing[at], "%o %64s", &entry.mode, id.data()) != 2 ||
        std::sscanf(&listing[end + 1],
                    " ctime: %*u:%*u mtime: %u:%u dev: %*u ino: %*u uid: %*u gid: %*u size: %u flags: %x%n",
                    &entry.seconds, &entry.nanoseconds, &entry.size, &entry.flags, &length) != 4)
      throw Failure(Code::unsupported, "this version of git lists its index in an unknown form; use another");
    at = end + 1 + length + 1;
    const std::string_view path = std::string_view(listing).substr(tab + 1, end - tab - 1);
    if (!path.starts_with(prefix)) continue;
    entry.path = path.substr(prefix.size());
    entry.id = id.data();
    entries.push_back(std::move(entry));
  }
  return entries;
}

// Version 3 of gitformat-index(5).
std::string index_file(const std::vector<IndexEntry>& entries, size_t id_bytes) {
  std::string out = "DIRC";
  append_big_endian(out, 3);
  append_big_endian(out, entries.size());
  for (const IndexEntry& entry : entries) {
    const size_t start = out.size();
    for (const uint32_t field : {0U, 0U, entry.seconds, 0U, 0U, 0U, entry.mode, 0U, 0U, entry.size})
      append_big_endian(out, field);
    for (size_t at = 0; at + 1 < entry.id.size(); at += 2) {
      uint8_t byte = 0;
      std::from_chars(&entry.id[at], &entry.id[at + 2], byte, 16);
      out += static_cast<char>(byte);
    }
    const uint32_t more_flags = entry.flags >> 16 & 0x6000;  // skip-worktree and intent-to-add
    const uint32_t flags = entry.flags & 0xb000;             // assume-unchanged and the stage
    append_big_endian(out, flags | (more_flags != 0 ? 0x4000 : 0) | std::min<size_t>(entry.path.size(), 0xfff), 2);
    if (more_flags != 0) append_big_endian(out, more_flags, 2);
    out += entry.path;
    out.append(8 - (out.size() - start) % 8, '\0');
  }
  return out.append(id_bytes, '\0');
}

}  // namespace sandpool::git
