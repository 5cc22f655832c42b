#include "guest/network/interface.h"

#include <fcntl.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

// These need <net/if.h> before them.
#include <linux/if_tun.h>
#include <linux/rtnetlink.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "core/address.h"
#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/ethernet.h"

namespace sandpool::guest {
namespace {

namespace ethernet = protocol::ethernet;

constexpr const char* kInterface = "eth0";
constexpr const char* kTapMaker = "/dev/net/tun";

template <class Plain>
std::string raw(const Plain& plain) {
  return {reinterpret_cast<const char*>(&plain), sizeof plain};
}

std::string attribute(uint16_t type, std::string_view value) {
  std::string bytes = cat(raw(rtattr{static_cast<uint16_t>(RTA_LENGTH(value.size())), type}), value);
  bytes.resize(RTA_ALIGN(bytes.size()));
  return bytes;
}

// gVisor has no ioctls for this.
void configure(const Fd& kernel, uint16_t action, const std::string& body) {
  const auto flags = static_cast<uint16_t>(NLM_F_REQUEST | NLM_F_ACK | (action == RTM_NEWLINK ? 0 : NLM_F_CREATE));
  write_all(kernel.get(), raw(nlmsghdr{static_cast<uint32_t>(NLMSG_LENGTH(body.size())), action, flags}) + body,
            "the kernel");
  struct {
    nlmsghdr header;
    int error;
  } answer{};
  check(recv(kernel.get(), &answer, sizeof answer, 0), "cannot set up the network");
  if (answer.error != 0) throw Failure(errno_error("cannot set up the network", -answer.error));
}

void add_address(const Fd& kernel, uint32_t index, const char* own, uint8_t prefix, const char* router) {
  const Address address = Address::parse(own).value();
  const uint8_t family = address.is_v4() ? AF_INET : AF_INET6;
  configure(kernel, RTM_NEWADDR,
            raw(ifaddrmsg{family, prefix, IFA_F_NODAD, 0, index}) + attribute(IFA_LOCAL, address.wire()));
  const rtmsg route{
      .rtm_family = family, .rtm_table = RT_TABLE_MAIN, .rtm_protocol = RTPROT_BOOT, .rtm_type = RTN_UNICAST};
  configure(
      kernel, RTM_NEWROUTE,
      raw(route) + attribute(RTA_GATEWAY, Address::parse(router).value().wire()) + attribute(RTA_OIF, raw(index)));
}

/// As /proc/net shows it: each 4 bytes backwards, in capitals.
std::string in_tables(const char* address, std::optional<uint16_t> port) {
  std::string bytes(Address::parse(address).value().wire());
  for (auto word = bytes.begin(); word != bytes.end(); word += 4) std::reverse(word, word + 4);
  return in_upper_case(cat(hex(bytes), ":", port ? hex(ethernet::as_16(*port)) : ""));
}

/// Of TCP, with the interface's address. `state` is that column of the tables, and no other has its form.
bool any_socket(std::optional<uint16_t> port, std::string_view state) {
  const std::string tables = read_text("/proc/net/tcp") + read_text("/proc/net/tcp6");
  const std::string four = in_tables(ethernet::kGuest, port);
  const std::string six = in_tables(ethernet::kGuest6, port);
  return std::ranges::any_of(split(tables, '\n'), [&](std::string_view line) {
    const auto has = [&](std::string_view part) { return line.find(part) != std::string_view::npos; };
    return (has(four) || has(six)) && has(state);
  });
}

}  // namespace

Fd make_interface() {
  make_folders(parent_path(kTapMaker), 0755);
  mknod(kTapMaker, S_IFCHR | 0600, makedev(10, 200));  // where it is missing
  Fd tap = open_file(kTapMaker, O_RDWR | O_NONBLOCK);
  ifreq request{};
  std::string_view(kInterface).copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TAP | IFF_NO_PI;
  check(ioctl(tap.get(), TUNSETIFF, &request), "cannot make", kInterface);

  const Fd kernel(check(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), "cannot set up the network"));
  const uint32_t index = if_nametoindex(kInterface);
  configure(kernel, RTM_NEWLINK,
            raw(ifinfomsg{.ifi_index = static_cast<int>(index), .ifi_flags = IFF_UP, .ifi_change = IFF_UP}) +
                attribute(IFLA_ADDRESS, {"\2\0\0\0\0\2", 6}) + attribute(IFLA_MTU, raw(uint32_t{ethernet::kMtu})));
  add_address(kernel, index, ethernet::kGuest, ethernet::kPrefix, ethernet::kRouter);
  try {
    add_address(kernel, index, ethernet::kGuest6, ethernet::kPrefix6, ethernet::kRouter6);
  } catch (const Failure&) {
    // The guest has turned IPv6 off.
  }
  return tap;
}

bool port_is_open(uint16_t port) { return any_socket(port, ""); }
bool any_is_connecting() { return any_socket({}, " 02 "); }

std::set<std::string> sockets_to_own_address() {
  constexpr std::string_view kClosed = "07";
  std::set<std::string> names;
  const std::string tables = read_text("/proc/net/tcp") + read_text("/proc/net/tcp6");
  for (const std::string_view line : split(tables, '\n')) {
    std::istringstream columns{std::string(line)};
    std::string other;
    std::string peer;
    std::string state;
    std::string inode;
    columns >> other >> other >> peer >> state >> other >> other >> other >> other >> other >> inode;
    const auto is_at = [&](const char* own) { return peer.find(in_tables(own, {})) != std::string::npos; };
    if (state != kClosed && (is_at(ethernet::kGuest) || is_at(ethernet::kGuest6)))
      names.insert(cat("socket:[", inode, "]"));
  }
  return names;
}

}  // namespace sandpool::guest
