// Reaching a server in a sandbox from the host.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <future>

#include "io/unix_socket.h"
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// Port 7 echoes. Port 9, which is only on ::1, counts its input and answers at the end. Port 19 talks for ever.
constexpr const char* kServers = R"(
import socket, threading
def echo(peer):
    while data := peer.recv(1 << 20): peer.sendall(data)
def count(peer): peer.sendall(b'%d' % len(peer.makefile('rb').read()))
def talk(peer):
    while True: peer.sendall(bytes(65536))
def handle(work, peer):
    with peer: work(peer)
def serve(listener, work):
    while True: threading.Thread(target=handle, args=(work, listener.accept()[0])).start()
for address, family, work in ((('', 7), socket.AF_INET, echo), (('::1', 9), socket.AF_INET6, count), (('', 19), socket.AF_INET, talk)):
    threading.Thread(target=serve, args=(socket.create_server(address, family=family), work)).start()
print('ready', flush=True)
)";

void start_servers(Rig& rig) {
  const Value servers = rig.call("spawn", {{"argv", Array{"python3", "-c", kServers}}})["process"];
  std::string said;
  const auto attached = rig.submit("attach", {{"process", servers}},
                                   [&](std::string_view /*event*/, std::string_view data) { said += data; });
  rig.client().wait_until([&] { return said.ends_with('\n'); });
  rig.client().forget(attached);
  rig.client().call("cancel", {{"request", attached}});
  REQUIRE_THAT(said, StartsWith("ready"));
}

class Forward {
 public:
  Forward(Rig& rig, const char* port, const std::string& local) {
    const std::string said = folder_ / "said";
    const Fd output = open_file(said, O_WRONLY | O_CREAT | O_APPEND);
    child.emplace(io::Invocation{
        .argv = {program_path("sandpool"), "forward", "--socket", rig.daemon().socket(), rig.box(), port, local},
        .fds = {-1, output.get(), output.get()}});
    REQUIRE(eventually([&] { return read_text(said).ends_with('\n'); }));
    address_ = trim(read_text(said));
  }

  Fd dial() const {
    Fd peer = address_.starts_with('/') ? io::connect_to(address_) : dial_port();
    const timeval patience{.tv_sec = 60};
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
      setsockopt(peer.get(), SOL_SOCKET, option, &patience, sizeof patience);
    return peer;
  }
  std::string said() const { return read_text(folder_ / "said"); }

  std::optional<io::Child> child;

 private:
  Fd dial_port() const {
    const sockaddr_in address{
        AF_INET, htons(std::stoi(address_.substr(address_.find(':') + 1))), {htonl(INADDR_LOOPBACK)}};
    Fd peer(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int result = connect(peer.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
    if (errno != ECONNRESET) check(result, "cannot connect");  // it may be accepted and refused before this returns
    return peer;
  }

  TempFolder folder_;
  std::string address_;
};

/// Until the end, an error, or `most` bytes.
std::string receive_from(const Fd& peer, size_t most = SIZE_MAX) {
  std::string all;
  std::string piece(kMiB, '\0');
  for (ssize_t got = 1; got > 0 && all.size() < most; all.append(piece, 0, std::max<ssize_t>(got, 0)))
    got = read(peer.get(), piece.data(), piece.size());
  return all;
}

std::string exchange_with(const Fd& peer, const std::string& data) {
  const auto sending = std::async(std::launch::async, [&] {
    write_all(peer.get(), data, "a socket");
    shutdown(peer.get(), SHUT_WR);
  });
  return receive_from(peer);
}

TEST_CASE_METHOD(Rig, "connect carries both directions and ends each by itself") {
  start_servers(*this);
  std::vector<std::string> events;
  const auto counted = submit("connect", {{"port", 9}},
                              [&](std::string_view /*event*/, std::string_view data) { events.emplace_back(data); });
  client().call("send", {{"request", counted}, {"data", std::string(3'000'000, 'x')}, {"eof", true}});
  const Value carried = client().wait(counted);
  CHECK(events == std::vector<std::string>{"3000000", ""});
  CHECK((carried["sent"].number() == 3'000'000 && carried["received"].number() == 7));
  CHECK_THAT(refusal([&] { call("connect", {{"port", 81}}); }), Contains("not_found") && Contains("nothing listens"));
  CHECK_THAT(refusal([&] { call("connect", {{"port", 65536}}); }), Contains("from 1 to 65535"));
}

TEST_CASE_METHOD(Rig, "a forwarded port carries long transfers and long conversations side by side") {
  start_servers(*this);
  const TempFolder folder;
  Forward echo(*this, "7", GENERATE(true, false) ? "0" : folder / "socket");
  const Forward talk(*this, "19", "0");
  const Fd unread = talk.dial();
  const Fd conversation = echo.dial();
  const auto says_back = [&](const std::string& word) {
    write_all(conversation.get(), word, "a socket");
    return receive_from(conversation, word.size()) == word;
  };
  CHECK(says_back("first"));
  const std::string noise = random_bytes(20 * kMiB);
  CHECK((exchange_with(echo.dial(), noise) == noise));
  std::vector<Fd> many(20);
  for (Fd& peer : many) peer = echo.dial();
  for (const Fd& peer : many) CHECK(exchange_with(peer, cat(peer.get())) == cat(peer.get()));
  client().checkpoint(box());
  CHECK(says_back("after a checkpoint"));
  call("pause");
  call("resume");
  CHECK(says_back("after a pause"));
  CHECK(receive_from(unread, 8 * kMiB).size() >= 8 * kMiB);
  echo.child->signal(SIGTERM);
  CHECK(echo.child->wait() == 0);
  CHECK(names_in(folder.path()).empty());
}

TEST_CASE_METHOD(Terminal, "a forwarded port carries a WebSocket") {
  if (access("/usr/lib/python3/dist-packages/websockets", R_OK) != 0) skip("it needs Debian's python3-websockets");
  bash(cat("sandpool cp /usr/lib/python3/dist-packages/websockets ", box(), ":/root/"));
  const auto server = start(R"sh(python3 -uc "
import asyncio, websockets
async def reverse(peer):
    async for message in peer: await peer.send(message[::-1])
async def serve():
    async with websockets.serve(reverse, '127.0.0.1', 80): print(); await asyncio.Future()
asyncio.run(serve())")sh");
  const Forward forward(*this, "80", "0");
  CHECK(bash(cat(R"sh(/usr/bin/python3 -c "
import asyncio, os, sys, websockets
async def talk():
    async with websockets.connect('ws://' + sys.argv[1], open_timeout=60) as peer:
        await (await peer.ping())
        for message in 'text', os.urandom(500000): await peer.send(message); print(await peer.recv() == message[::-1])
    print(peer.close_code)
asyncio.run(talk())" )sh",
                 forward.said())) == "True\nTrue\n1000\n");
  client().call("cancel", {{"request", server}});
}

TEST_CASE_METHOD(Rig, "a forwarded port outlasts a refusal and ends with its sandbox") {
  Forward echo(*this, "7", "0");
  CHECK(receive_from(echo.dial()).empty());
  CHECK(eventually([&] { return echo.said().find("nothing listens on port 7") != std::string::npos; }));
  start_servers(*this);
  CHECK(exchange_with(echo.dial(), "now") == "now");
  client().release(box());
  CHECK(receive_from(echo.dial()).empty());
  CHECK(echo.child->wait() == 125);
  CHECK_THAT(echo.said(), Contains("was released"));
}

}  // namespace
}  // namespace sandpool::testing
