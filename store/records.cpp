#include "store/records.h"

#include "core/text.h"

namespace sandpool::store {
namespace {

static_assert(sizeof(RecordHead) == 16, "heads are written as they lie in memory");

/// A part's name becomes that of a file in a machine's folder.
bool is_member(std::string_view path) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789_-.";
  if (!path.starts_with(kPartsFolder) && !path.starts_with(kFilesFolder)) return false;
  const std::string_view name = path.substr(path.find('/') + 1);
  return !name.empty() && name.size() <= 64 && name.find_first_of("_-.") != 0 &&
         name.find_first_not_of(kAllowed) == std::string_view::npos;
}

}  // namespace

std::string stream_record(RecordHead::Kind kind, uint64_t number, std::string_view bytes) {
  const RecordHead head{kind, static_cast<uint32_t>(bytes.size()), number};
  return cat(std::string_view(reinterpret_cast<const char*>(&head), sizeof head), bytes);
}

void refuse_as_damaged(std::string_view how) {
  throw Failure(Code::corrupt, cat("the file is cut short or damaged (", printable(how.substr(0, kLongestRecordText)),
                                   "); export or copy it again"));
}

void refuse_as_foreign() {
  throw Failure(Code::corrupt, "the file does not start as a sandpool checkpoint does; give one that was exported");
}

RecordReader::RecordReader(ByteSource source) : source_(std::move(source)) {
  if (!next()) refuse_as_foreign();
}

bool RecordReader::next() {
  const RecordHead head = peek();
  if (head.kind == RecordHead::Kind::end) return false;
  if (head.kind != RecordHead::Kind::entry) refuse_as_damaged("its records are out of order");
  if (names_.size() == kMostEntries || head.number > kLargestEntry) refuse_as_damaged("it holds too much");
  if (names_.empty() && bytes_ != kHeaderEntry) refuse_as_foreign();
  if (!names_.empty() && !is_member(bytes_)) refuse_as_damaged("it holds " + quote(bytes_));
  if (!names_.insert(bytes_).second) refuse_as_damaged(cat("it holds ", quote(bytes_), " twice"));
  head_.reset();
  name_ = bytes_;
  size_ = head.number;
  at_ = 0;
  return true;
}

// It does not look beyond a whole entry, so a header can name a newer format before the rest is found unreadable.
std::pair<uint64_t, std::string_view> RecordReader::piece() {
  if (at_ == size_) return {};
  const RecordHead head = peek();
  if (head.kind != RecordHead::Kind::piece) return {};
  if (head.length == 0 || head.number < at_ || head.number > size_ || head.length > size_ - head.number)
    refuse_as_damaged(cat("the pieces of ", name_, " are out of order"));
  head_.reset();
  at_ = head.number + head.length;
  return {head.number, bytes_};
}

std::string_view RecordReader::dense_piece() {
  const uint64_t expected = at_;
  const auto [offset, bytes] = piece();
  if (expected != (bytes.empty() ? size_ : offset)) refuse_as_damaged("a file has a hole");
  return bytes;
}

const RecordHead& RecordReader::peek() {
  if (head_) return *head_;
  RecordHead head;
  fill({reinterpret_cast<char*>(&head), sizeof head});
  if (head.length > (head.kind == RecordHead::Kind::piece ? kLargestPiece : kLongestRecordText))
    refuse_as_damaged("a record is too large");
  bytes_.resize(head.length);
  fill(bytes_);
  if (head.kind == RecordHead::Kind::error) {
    // Any other code would tell a client something about the daemon.
    const bool own_fault = head.number == static_cast<uint64_t>(Code::internal);
    throw Failure(own_fault ? Code::internal : Code::corrupt, printable(bytes_));
  }
  return head_.emplace(head);
}

void RecordReader::fill(std::span<char> into) {
  while (!into.empty()) {
    const size_t got = source_(into);
    if (got == 0) refuse_as_damaged("its unpacking ended early");
    into = into.subspan(got);
  }
}

}  // namespace sandpool::store
