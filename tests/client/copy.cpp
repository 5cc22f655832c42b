// `sandpool cp` out of a guest that lies about its files, which a scripted daemon stands in for.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "core/ids.h"
#include "io/unix_socket.h"
#include "protocol/replies.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {
namespace {

protocol::FileInfo listed(std::string name, const char* type, std::optional<std::string> target = {}) {
  protocol::FileInfo info;
  info.name = std::move(name);
  info.type = type;
  info.mode = 0755;
  info.target = std::move(target);
  return info;
}

/// /top holds `top`, and every other folder one file.
void serve_lies(const Fd& listener, const std::vector<protocol::FileInfo>& top) {
  if (pollfd ready{listener.get(), POLLIN, 0}; poll(&ready, 1, 60'000) != 1) return;
  const Fd client(accept(listener.get(), nullptr, nullptr));
  protocol::FrameReader frames;
  std::string buffer(4 * kKiB, '\0');
  for (ssize_t got = 0; (got = read(client.get(), buffer.data(), buffer.size())) > 0;) {
    frames.feed({buffer.data(), static_cast<size_t>(got)});
    while (auto frame = frames.next()) {
      const protocol::Value request(frame->value());
      protocol::Listing listing;
      listing.entries = request["path"].text() == "/top" ? top : std::vector{listed("planted", "file")};
      const std::string& op = request["op"].text();
      std::string reply;
      protocol::append_frame(
          reply, protocol::result_frame(request["id"].number(), op == "stat" ? protocol::to_map(listed("top", "dir"))
                                                                : op == "list_dir" ? protocol::to_map(listing)
                                                                                   : protocol::Map{{"size", 0}}));
      write_all(client.get(), reply, "a reply");
    }
  }
}

TEST_CASE("cp writes nothing outside its destination whatever a guest lists") {
  using namespace std::string_literals;
  const TempFolder folder;
  make_folders(folder / "outside", 0700);
  const std::vector<std::vector<protocol::FileInfo>> lies{
      {listed("..", "dir")},
      {listed("..\0x"s, "dir")},
      {listed("../planted", "file")},
      {listed(folder / "planted", "file")},
      {listed("\x1b[2J/", "file")},
      {listed("a", "symlink", folder / "outside"), listed("a", "dir")},
      {listed("a", "symlink", folder / "outside"), listed("a\0x"s, "dir")},
      {listed("a", "symlink", folder / "outside"), listed("a/planted", "file")}};
  const Fd listener = io::listen_at(folder / "socket", 0600);
  const auto copy = [&](const std::vector<protocol::FileInfo>& top) {
    const std::jthread daemon([&] { serve_lies(listener, top); });
    io::run_tool({{program_path("sandpool"), "cp", "--socket", folder / "socket", new_sandbox_id() + ":/top",
                   folder / "into/"}});
  };
  for (const auto& lie : lies) {
    CHECK_THAT(refusal([&] { copy(lie); }), (Contains("impossible name") || Contains("NUL")) && !Contains("\x1b"));
    CHECK(names_in(folder.path()) == std::vector<std::string>{"into", "outside", "socket"});
    CHECK(names_in(folder / "into") == std::vector<std::string>{"top"});
    CHECK(names_in(folder / "outside").empty());
  }
  copy({listed("honest", "dir")});
  CHECK(names_in(folder / "into/top/honest") == std::vector<std::string>{"planted"});
}

}  // namespace
}  // namespace sandpool::testing
