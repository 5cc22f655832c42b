#include "network/host_network.h"

#include <netdb.h>

#include <algorithm>

namespace sandpool::network {
namespace {

std::vector<Address> addresses_of(const std::string& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error = getaddrinfo(name.c_str(), nullptr, &hints, &first);
  if (error == EAI_NONAME || error == EAI_NODATA) return {};
  if (error != 0) throw Failure(Code::unavailable, gai_strerror(error));
  std::vector<Address> addresses;
  for (const addrinfo* one = first; one != nullptr; one = one->ai_next) {
    if (const Address address = Address::of(*one->ai_addr); std::ranges::count(addresses, address) == 0)
      addresses.push_back(address);
  }
  freeaddrinfo(first);
  return addresses;
}

}  // namespace

io::Future<std::shared_ptr<Helper>> HostNetwork::start_helper() {
  io::Workers& launcher = launcher_ ? *launcher_ : launcher_.emplace(loop_, 1);
  const auto busy = busy_;
  std::unique_ptr<Helper> helper;
  co_await io::on_worker(launcher, [&] { helper = std::make_unique<Helper>(jail_); });
  const auto dispose = [&launcher, this](Helper* ended) {
    launcher.run([ended] { delete ended; }, [busy = busy_](const Status& /*none*/) {});
  };
  co_return std::shared_ptr<Helper>(helper.release(), dispose);
}

io::Future<std::vector<Address>> HostNetwork::resolve(Owner owner, std::string name,
                                                      io::Future<io::Gate::Permit> own_turn,
                                                      std::weak_ptr<void> wanted) {
  io::Workers& resolvers = resolvers_ ? *resolvers_ : resolvers_.emplace(loop_, kLookupsAtOnce);
  const auto busy = busy_;
  const TimePoint asked = Clock::now();
  const io::Gate::Permit first = co_await own_turn;
  const io::Gate::Permit second = co_await turns_.enter(owner);
  if (elapsed(asked) > kLongestQueueing) throw Failure(Code::overloaded, "too many lookups are waiting");
  std::vector<Address> addresses;
  if (!wanted.expired()) co_await io::on_worker(resolvers, [&] { addresses = addresses_of(name); });
  co_return addresses;
}

}  // namespace sandpool::network
