#include "guest/network/name_server.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <deque>

#include "core/error.h"
#include "core/text.h"
#include "guest/events.h"

namespace sandpool::guest {
namespace {

constexpr const char* kResolverSettings = "/run/sandpool/resolv.conf";
constexpr size_t kMostNoted = 8;

uint64_t refusals = 0;

/// Different names, each with the count at its latest time.
std::deque<std::pair<uint64_t, std::string>>& noted() {
  static std::deque<std::pair<uint64_t, std::string>> names;
  return names;
}

void note_refused(std::string_view question) {
  std::string name;
  while (!question.empty() && question[0] != 0) {
    const std::string_view label = question.substr(1, static_cast<unsigned char>(question[0]));
    name.append(name.empty() ? "" : ".").append(label);
    question.remove_prefix(1 + label.size());
  }
  if (name.ends_with(".arpa")) return;  // no rule would help
  name = in_lower_case(name);
  std::erase_if(noted(), [&](const auto& one) { return one.second == name; });
  if (noted().size() == kMostNoted) noted().pop_front();
  noted().emplace_back(++refusals, std::move(name));
}

// To the program, that is a failure that may pass, so it does not remember that the name is missing.
void refuse_question(int server) {
  std::array<char, NS_PACKETSZ> packet{};
  sockaddr from{};
  socklen_t from_size = sizeof from;
  const ssize_t got = recvfrom(server, packet.data(), packet.size(), 0, &from, &from_size);
  constexpr char kIsAnswer = '\x80';
  if (got <= NS_HFIXEDSZ || (packet[2] & kIsAnswer) != 0) return;
  note_refused({packet.data() + NS_HFIXEDSZ, packet.data() + got});
  packet[2] |= kIsAnswer;
  packet[3] = ns_r_refused;
  sendto(server, packet.data(), got, 0, &from, from_size);
}

}  // namespace

void start_refusing_name_server() {
  Fd server(check(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "cannot make a socket"));
  const int on = 1;
  setsockopt(server.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address{AF_INET, htons(NS_DEFAULTPORT), {inet_addr(kRefusingNameServer)}};
  check(bind(server.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "cannot serve names");
  const int number = server.get();
  static Poll questions(std::move(server), [number] { refuse_question(number); });
  questions.want(true, false);
  use_name_server(kRefusingNameServer);
  std::ignore = symlink(kResolverSettings, "/etc/resolv.conf");  // a disk that is booted again has it
}

void use_name_server(std::string_view address) {
  static std::string in_use;
  if (std::exchange(in_use, address) != address) write_text(kResolverSettings, cat("nameserver ", address, "\n"));
}

uint64_t refused_count() { return refusals; }

std::optional<protocol::Strings> refused_since(uint64_t count) {
  if (count == refusals) return {};
  protocol::Strings names;
  for (const auto& [when, name] : noted()) {
    if (when > count) names.push_back(name);
  }
  return names;
}

}  // namespace sandpool::guest
