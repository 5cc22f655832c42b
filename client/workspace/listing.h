// What a client has sent of a folder, by which it later finds what has changed. docs/protocol.md has the format.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>
#include <unordered_map>

namespace sandpool {

/// Each path has a stamp, which is empty if it is to be sent again anyway. A key that starts with a slash is no path.
using Listing = std::unordered_map<std::string, std::string>;

inline constexpr const char* kVersionKey = "/version";
/// How many versions in a row have been made of their changes.
inline constexpr const char* kRevisionsKey = "/revisions";
/// From the top of the host's repository to the workspace.
inline constexpr const char* kPrefixKey = "/prefix";
/// The device and the inode of the folder.
inline constexpr const char* kFolderKey = "/folder";
/// Followed by one of the options that chose the files, such as "exclude .env".
inline constexpr const char* kChoiceKey = "/choice/";
/// Followed by a repository's folder. It has a word for the history's kind, and then the id of each ref that was sent.
inline constexpr const char* kHistoryKey = "/history/";

/// Whether the objects that were sent before may stay although no ref leads to them any more. A sandbox has seen them
/// already, but a stored version must have nothing that was removed.
enum class OldObjects : uint8_t { dropped, kept };

/// Any change to a file changes it. A folder's own times are left out, as files that are not sent change them too.
std::string stamp_of(const struct stat& status);

void append_entry(std::string& encoded, std::string_view key, std::string_view value);
/// It is empty for a later format. The text may come from a guest.
Listing parse_listing(std::string_view encoded);
std::string value_in(const Listing& listing, const std::string& key);

}  // namespace sandpool
