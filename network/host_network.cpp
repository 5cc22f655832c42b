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

std::function<void(HelperProcess*)> HostNetwork::disposer() {
  io::Workers& worker = worker_ ? *worker_ : worker_.emplace(loop_, 1);
  return [&worker](HelperProcess* ended) { worker.post([ended] { delete ended; }); };
}

io::Task<std::shared_ptr<Helper>> HostNetwork::start_helper(HelperSupervision supervision) {
  const auto inside = co_await tasks_.enter();
  const auto dispose = disposer();
  co_return co_await worker_->run([&] { return std::shared_ptr<Helper>(new Helper(jail_, supervision), dispose); });
}

io::Task<std::shared_ptr<Proxy>> HostNetwork::start_proxy(HelperSupervision supervision, const Fd& their_control) {
  const auto inside = co_await tasks_.enter();
  const auto dispose = disposer();
  co_return co_await worker_->run(
      [&] { return std::shared_ptr<Proxy>(new Proxy(jail_, supervision, their_control), dispose); });
}

io::Task<std::vector<Address>> HostNetwork::resolve(Owner owner, std::string name, TimePoint asked) {
  const auto inside = co_await tasks_.enter();
  io::Workers& resolvers = resolvers_ ? *resolvers_ : resolvers_.emplace(loop_, kLookupsAtOnce);
  const io::Permit permit = co_await lookups_.acquire(owner);
  if (elapsed(asked) > kLongestQueueing) throw Failure(Code::overloaded, "too many lookups are waiting");
  co_return co_await resolvers.run([&] { return addresses_of(name); });
}

}  // namespace sandpool::network
