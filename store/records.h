// The stream in which the unpacker gives the daemon an archive's entries. docs/store.md has the format.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>

#include "core/error.h"
#include "core/units.h"

namespace sandpool::store {

inline constexpr std::string_view kHeaderEntry = "sandpool-checkpoint";
inline constexpr std::string_view kPartsFolder = "parts/";
inline constexpr std::string_view kFilesFolder = "files/";
inline constexpr size_t kMostEntries = 32;
inline constexpr uint64_t kLargestEntry = 2048 * kGiB;
inline constexpr size_t kLargestPiece = 256 * kKiB;
/// Of a name or a message.
inline constexpr size_t kLongestRecordText = 1 * kKiB;

/// Waits for some bytes and returns their count, which is 0 at the end.
using ByteSource = std::function<size_t(std::span<char> into)>;

struct RecordHead {
  enum class Kind : uint32_t { entry = 1, piece, end, error };

  Kind kind{};
  uint32_t length = 0;  ///< Of what follows: an entry's name, a piece's bytes or an error's message.
  uint64_t number = 0;  ///< An entry's size, a piece's offset or an error's code.
};

std::string stream_record(RecordHead::Kind kind, uint64_t number = 0, std::string_view bytes = {});

// These throw `corrupt`.
[[noreturn]] void refuse_as_damaged(std::string_view how);
[[noreturn]] void refuse_as_foreign();

/// Trusts nothing in the stream, as the archive may have taken over its writer. Throws `corrupt`.
class RecordReader {
 public:
  /// Starts at the archive's header.
  explicit RecordReader(ByteSource source);

  /// Once the entry's pieces have been taken. Returns false at the end of an archive that was whole.
  bool next();
  /// After the header: one of the two folders, then a name that is safe for a file. None comes twice.
  const std::string& name() const { return name_; }
  uint64_t size() const { return size_; }

  /// The entry's next piece that is not a hole, and its offset. Empty at its end. Valid until the next call.
  std::pair<uint64_t, std::string_view> piece();
  /// For an entry that may have no holes.
  std::string_view dense_piece();

 private:
  const RecordHead& peek();
  void fill(std::span<char> into);

  ByteSource source_;
  std::optional<RecordHead> head_;
  std::string bytes_;
  std::set<std::string> names_;
  std::string name_;
  uint64_t size_ = 0;
  uint64_t at_ = 0;
};

}  // namespace sandpool::store
