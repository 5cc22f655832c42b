// How sandboxes have ended, for their owners' later requests. A file carries that from one daemon to the next.
#pragma once

#include <map>
#include <unordered_map>

#include "core/ids.h"
#include "io/workers.h"

namespace sandpool::sandboxes {

/// The time, and then the error's message.
Error with_time(Error ending);

class Endings {
 public:
  // The latest so many are remembered, for so long.
  static constexpr size_t kMost = 10'000;
  static constexpr Millis kLongest = std::chrono::hours(24);

  /// Blocks while it reads the file. Damage there loses only endings.
  Endings(io::Loop& loop, std::string path);

  /// So that if it vanishes while there is no daemon, the next one knows whom to tell.
  void note_live(const std::string& id, const Owner& owner);
  /// Those that an earlier daemon has noted, and that have no ending. Once only.
  std::map<std::string, Owner> take_unfinished() { return std::exchange(unfinished_, {}); }
  void add(const std::string& id, const Owner& owner, const Error& ending);
  /// None if it is another owner's, too.
  std::optional<Error> find(const Owner& owner, const std::string& id) const;
  /// Ends when the file has all that came before.
  io::Task<> flush() {
    return writer_.run([] {});
  }

 private:
  struct Line;
  struct Ended {
    Owner owner;
    Error error;
    Millis time;
  };

  void remember(const Line& line);
  void append(const Line& line);
  // On the worker, after the constructor.
  std::vector<Line> read_file(bool& is_tidy) const;
  void rewrite(const std::vector<Line>& lines);
  void write(const std::string& frame);

  std::unordered_map<std::string, Ended> ended_;
  std::deque<std::string> order_;
  std::map<std::string, Owner> unfinished_;
  const std::string path_;
  Fd file_;
  size_t appended_ = 0;
  bool failing_ = false;
  io::Workers writer_;
};

}  // namespace sandpool::sandboxes
