#include "guest/workspace/patch.h"

#include <fcntl.h>
#include <nettle/nettle-meta.h>
#include <sys/stat.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <dtl/dtl.hpp>
#include <memory>
#include <span>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/files/files.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::guest::workspace {
namespace {

constexpr size_t kContext = 3;
/// Matching lines can take the square of this in time. Beyond it, all between the first and last change is replaced.
constexpr size_t kMostMatchedLines = 40'000;

void put(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stdout); }

class Hasher {
 public:
  explicit Hasher(const nettle_hash& kind) : kind_(kind), state_(kind.context_size / sizeof(uint64_t) + 1) {
    kind.init(state_.data());
  }
  void add(std::string_view piece) {
    kind_.update(state_.data(), piece.size(), reinterpret_cast<const uint8_t*>(piece.data()));
  }
  void add_blob_header(uint64_t size) { add(cat("blob ", size, std::string(1, '\0'))); }

  std::string finish() {
    std::string digest(kind_.digest_size, '\0');
    kind_.digest(state_.data(), digest.size(), reinterpret_cast<uint8_t*>(digest.data()));
    return hex(digest);
  }

 private:
  const nettle_hash& kind_;
  std::vector<uint64_t> state_;
};

/// The bytes of a file or of a link, or none.
class Contents {
 public:
  Contents(const Version& version, const nettle_hash& hash) : hash_(hash), name_(quote(version.file)) {
    if (S_ISLNK(version.mode)) bytes_ = link_target(version.file);
    if (S_ISREG(version.mode)) file_ = open_file(version.file, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    size = file_ ? size_of(file_) : bytes_.size();
    if (file_ && size <= protocol::kLargestTextInPatch) {
      std::string whole;
      each_piece([&](std::string_view piece) { whole += piece; });
      bytes_ = std::move(whole);
      file_.reset();
    }
    id = version.mode != 0 ? blob_id() : std::string(2 * size_t{hash.digest_size}, '0');
  }

  template <class Take>
  void each_piece(Take take) const {
    if (!file_) return take(bytes_);
    std::string buffer(std::min(size, 256 * kKiB), '\0');
    for (uint64_t at = 0; at < size; at += buffer.size()) {
      buffer.resize(std::min(buffer.size(), size - at));
      if (read_at(file_, at, buffer, name_).size() < buffer.size())
        throw Failure(Code::conflict, name_ + " changed while it was read; wait for its writer, and try again");
      take(buffer);
    }
  }

  bool is_text() const { return !file_ && bytes_.find('\0') == std::string::npos; }

  /// Each with its end, if it has one.
  std::vector<std::string_view> lines() const {
    std::vector<std::string_view> all;
    for (std::string_view rest = bytes_; !rest.empty(); rest.remove_prefix(all.back().size()))
      all.push_back(rest.substr(0, std::min(rest.find('\n'), rest.size()) + 1));
    return all;
  }

  /// The id of what Git LFS makes of it.
  std::string pointer_id() const {
    constexpr std::string_view kStart = "version https://git-lfs.github.com/spec/v1\n";
    if (size == 0 || (size < kKiB && bytes_.starts_with(kStart))) return id;
    Hasher whole(nettle_sha256);
    each_piece([&](std::string_view piece) { whole.add(piece); });
    const std::string pointer = cat(kStart, "oid sha256:", whole.finish(), "\nsize ", size, "\n");
    Hasher blob(hash_);
    blob.add_blob_header(pointer.size());
    blob.add(pointer);
    return blob.finish();
  }

  uint64_t size = 0;
  std::string id;

 private:
  std::string blob_id() const {
    Hasher blob(hash_);
    blob.add_blob_header(size);
    each_piece([&](std::string_view piece) { blob.add(piece); });
    return blob.finish();
  }

  const nettle_hash& hash_;
  std::string name_;
  Fd file_;
  std::string bytes_;
};

std::string quoted_path(const std::string& path) {
  std::string text;
  for (const unsigned char letter : path) {
    const bool plain = letter >= ' ' && letter < 0x7f && letter != '"' && letter != '\\';
    text += plain ? std::string(1, static_cast<char>(letter)) : cat("\\", letter >> 6, letter >> 3 & 7, letter & 7);
  }
  return text == path && path.find(' ') == std::string::npos ? path : cat("\"", text, "\"");
}

std::string git_mode(mode_t mode) { return S_ISLNK(mode) ? "120000" : (mode & S_IXUSR) != 0 ? "100755" : "100644"; }

/// For each line of the result, ' ', '-' or '+'.
std::string edits_between(std::span<const std::string_view> before, std::span<const std::string_view> after) {
  size_t head = 0;
  size_t tail = 0;
  const size_t shorter = std::min(before.size(), after.size());
  while (head < shorter && before[head] == after[head]) ++head;
  while (head + tail < shorter && before[before.size() - 1 - tail] == after[after.size() - 1 - tail]) ++tail;
  before = before.subspan(head, before.size() - head - tail);
  after = after.subspan(head, after.size() - head - tail);
  std::string edits(head, ' ');
  if (before.empty() || after.empty() || before.size() + after.size() > kMostMatchedLines)
    return edits.append(before.size(), '-').append(after.size(), '+').append(tail, ' ');
  dtl::Diff<std::string_view> diff({before.begin(), before.end()}, {after.begin(), after.end()});
  diff.compose();
  for (const auto& [line, step] : diff.getSes().getSequence())
    edits += step.type == dtl::SES_ADD ? '+' : step.type == dtl::SES_DELETE ? '-' : ' ';
  return edits.append(tail, ' ');
}

void write_hunks(const std::vector<std::string_view>& before, const std::vector<std::string_view>& after) {
  const std::string edits = edits_between(before, after);
  const std::string gap(2 * kContext + 1, ' ');
  size_t old_line = 0;
  size_t new_line = 0;
  for (size_t done = 0, change = 0; (change = edits.find_first_not_of(' ', done)) != std::string::npos;) {
    const size_t start = change - std::min(change, kContext);
    const size_t end = edits.find_last_not_of(' ', edits.find(gap, change)) + 1 + kContext;
    const std::string_view hunk = std::string_view(edits).substr(start, end - start);
    old_line += start - done;
    new_line += start - done;
    const auto span = [&](size_t first, char other) {
      const size_t count = hunk.size() - std::ranges::count(hunk, other);
      return cat(count > 0 ? first + 1 : first, ",", count);
    };
    put(cat("@@ -", span(old_line, '+'), " +", span(new_line, '-'), " @@\n"));
    for (const char edit : hunk) {
      const std::string_view line = edit == '+' ? after.at(new_line) : before.at(old_line++);
      new_line += edit != '-' ? 1 : 0;
      put(cat(std::string_view(&edit, 1), line, line.ends_with('\n') ? "" : "\n\\ No newline at end of file\n"));
    }
    done = start + hunk.size();
  }
}

/// Lines of up to 52 bytes in base 85, each after a letter for its length.
void write_encoded(std::string_view bytes) {
  constexpr std::string_view kDigits =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
  for (size_t start = 0; start < bytes.size(); start += 52) {
    const std::string_view piece = bytes.substr(start, 52);
    std::string line(1, kDigits[9 + piece.size()]);
    for (size_t at = 0; at < piece.size(); at += 4) {
      uint32_t word = 0;
      for (size_t i = at; i < at + 4; ++i) word = word << 8 | (i < piece.size() ? static_cast<uint8_t>(piece[i]) : 0);
      for (uint32_t unit = 85 * 85 * 85 * 85; unit > 0; unit /= 85) line += kDigits[word / unit % 85];
    }
    put(line += '\n');
  }
}

void write_literal(const Contents& contents) {
  put(cat("GIT binary patch\nliteral ", contents.size, "\n"));
  z_stream stream{};
  if (deflateInit(&stream, Z_BEST_SPEED) != Z_OK) throw std::bad_alloc();
  const std::shared_ptr<z_stream> end(&stream, deflateEnd);
  std::array<char, size_t{52} * 1024> buffer{};
  const auto compress = [&](std::string_view piece, int flush) {
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(piece.data()));
    stream.avail_in = piece.size();
    do {
      stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
      stream.avail_out = buffer.size();
      deflate(&stream, flush);
      write_encoded({buffer.data(), buffer.size() - stream.avail_out});
    } while (stream.avail_out == 0);
  };
  contents.each_piece([&](std::string_view piece) { compress(piece, Z_NO_FLUSH); });
  compress({}, Z_FINISH);
  put("\n");
}

}  // namespace

void write_patch(const Notes& notes, const std::string& path, const Version& before, const Version& after) {
  const nettle_hash& hash = notes.sha256 ? nettle_sha256 : nettle_sha1;
  const Contents old_bytes(before, hash);
  const Contents new_bytes(after, hash);
  // The host's git passes the old file through its filter first. Only a binary part can name the result by its id
  // alone.
  std::string old_id = old_bytes.id;
  if (const auto known = notes.cleaned.find(path); known != notes.cleaned.end() && S_ISREG(before.mode))
    old_id = known->second == "lfs" ? old_bytes.pointer_id() : known->second;
  const bool same_bytes = new_bytes.id == old_bytes.id || new_bytes.id == old_id;
  const bool both = before.mode != 0 && after.mode != 0;
  const bool same_mode = both && git_mode(before.mode) == git_mode(after.mode);
  if (same_mode && same_bytes) return;
  const std::string old_name = quoted_path(cat("a/", notes.prefix, path));
  const std::string new_name = quoted_path(cat("b/", notes.prefix, path));
  put(cat("diff --git ", old_name, " ", new_name, "\n"));
  if (before.mode != 0 && !same_mode) put(cat(both ? "old" : "deleted file", " mode ", git_mode(before.mode), "\n"));
  if (after.mode != 0 && !same_mode) put(cat(both ? "new" : "new file", " mode ", git_mode(after.mode), "\n"));
  if (same_bytes) return;
  put(cat("index ", old_id, "..", new_bytes.id, same_mode ? " " + git_mode(after.mode) : "", "\n"));
  if (old_id != old_bytes.id || !old_bytes.is_text() || !new_bytes.is_text()) return write_literal(new_bytes);
  if (old_bytes.size + new_bytes.size == 0) return;
  put(cat("--- ", before.mode != 0 ? old_name : "/dev/null", "\n+++ ", after.mode != 0 ? new_name : "/dev/null", "\n"));
  write_hunks(old_bytes.lines(), new_bytes.lines());
}

}  // namespace sandpool::guest::workspace
