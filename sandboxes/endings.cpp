#include "sandboxes/endings.h"

#include <fcntl.h>
#include <unistd.h>

#include <ctime>
#include <set>

#include "core/logs/log.h"
#include "protocol/fields.h"
#include "protocol/frames.h"

namespace sandpool::sandboxes {
namespace {

constexpr std::string_view kEndingsFormat = "sandpool endings 1\n";

}  // namespace

/// With no `code`, it says that the sandbox is live.
struct Endings::Line {
  std::string id;
  uint64_t uid = 0;
  std::string tenant;
  uint64_t time_ms = 0;
  std::optional<std::string> code;
  std::string message;

  Owner owner() const { return {static_cast<uint32_t>(uid), tenant}; }
  void fields(auto& v) {
    v.required("id", id);
    v.required("uid", uid);
    v.required("tenant", tenant);
    v.required("time_ms", time_ms);
    v.optional("code", code);
    v.required("message", message);
  }
};

Error with_time(Error ending) {
  const time_t now = time(nullptr);
  tm parts{};
  std::array<char, 32> text{};
  strftime(text.data(), text.size(), "at %FT%TZ, ", gmtime_r(&now, &parts));
  ending.message.insert(0, text.data());
  return ending;
}

Endings::Endings(io::Loop& loop, std::string path) : path_(std::move(path)), writer_(loop, 1) {
  bool is_tidy = true;
  const std::vector<Line> lines = read_file(is_tidy);
  for (const Line& line : lines) line.code ? remember(line) : void(unfinished_[line.id] = line.owner());
  try {
    is_tidy ? void(file_ = open_file(path_, O_WRONLY | O_APPEND)) : rewrite(lines);
  } catch (const Failure&) {
    // The disk is full, most likely. The next write tries again, and logs that.
  }
}

// Gives the lines that still count, in their order.
std::vector<Endings::Line> Endings::read_file(bool& is_tidy) const {
  const Fd file(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  std::string bytes(file ? size_of(file) : 0, '\0');
  if (file) bytes.resize(read_at(file, 0, bytes, path_).size());
  std::vector<Line> all;
  protocol::FrameReader frames;
  bool is_whole = bytes.starts_with(kEndingsFormat);
  if (is_whole) frames.feed(std::string_view(bytes).substr(kEndingsFormat.size()));
  while (auto frame = frames.next()) {
    try {
      all.push_back(protocol::from_map<Line>(std::move(frame->value()), protocol::Unknown::ignore));
    } catch (const Failure&) {
      is_whole = false;
    }
  }
  is_whole = is_whole && frames.buffered() == 0;
  if (!is_whole && !bytes.empty())
    log::warning("some records of how sandboxes ended are unreadable", {{"file", path_}});

  std::vector<Line> kept;
  std::set<std::string> seen;
  size_t endings = 0;
  for (auto line = all.rbegin(); line != all.rend(); ++line) {
    const bool is_latest = seen.insert(line->id).second;
    if (is_latest && (!line->code || (wall_clock() - Millis(line->time_ms) < kLongest && ++endings <= kMost)))
      kept.push_back(std::move(*line));
  }
  std::ranges::reverse(kept);
  is_tidy = is_whole && all.size() < kept.size() + kMost;
  return kept;
}

void Endings::rewrite(const std::vector<Line>& lines) {
  std::string bytes(kEndingsFormat);
  for (const Line& line : lines) protocol::append_frame(bytes, protocol::to_map(line));
  const std::string draft = path_ + ".new";
  Fd file = open_file(draft, O_WRONLY | O_APPEND | O_CREAT | O_TRUNC);
  write_all(file.get(), bytes, draft);
  check(rename(draft.c_str(), path_.c_str()), "cannot write", path_);
  file_ = std::move(file);
  appended_ = 0;
}

// After a failure the file may end in half a frame, so it is written anew.
void Endings::write(const std::string& frame) {
  try {
    if (bool is_tidy = false; !file_ || ++appended_ > 2 * kMost) rewrite(read_file(is_tidy));
    write_all(file_.get(), frame, path_);
    failing_ = false;
  } catch (const Failure& failure) {
    file_.reset();
    if (!std::exchange(failing_, true))
      log::warning("the next daemon will not know how some sandboxes ended", {{"error", failure.what()}});
  }
}

void Endings::append(const Line& line) {
  std::string frame;
  protocol::append_frame(frame, protocol::to_map(line));
  writer_.post([this, frame = std::move(frame)] { write(frame); });
}

void Endings::remember(const Line& line) {
  const Ended ended{line.owner(), {code_from_name(line.code.value()), line.message}, Millis(line.time_ms)};
  if (ended_.insert_or_assign(line.id, ended).second) order_.push_back(line.id);
  if (order_.size() <= kMost) return;
  ended_.erase(order_.front());
  order_.pop_front();
}

void Endings::note_live(const std::string& id, const Owner& owner) {
  append({id, owner.uid, owner.tenant, static_cast<uint64_t>(wall_clock().count())});
}

void Endings::add(const std::string& id, const Owner& owner, const Error& ending) {
  const Line line{id,
                  owner.uid,
                  owner.tenant,
                  static_cast<uint64_t>(wall_clock().count()),
                  std::string(code_name(ending.code)),
                  ending.message};
  remember(line);
  append(line);
}

std::optional<Error> Endings::find(const Owner& owner, const std::string& id) const {
  const auto found = ended_.find(id);
  if (found == ended_.end() || found->second.owner != owner || wall_clock() - found->second.time >= kLongest) return {};
  return found->second.error;
}

}  // namespace sandpool::sandboxes
