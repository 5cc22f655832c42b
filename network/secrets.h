// All owners' secrets. A change is on the disk before it counts, and has reached their proxies when it returns.
#pragma once

#include "config/network_policy.h"
#include "io/gate.h"
#include "io/semaphore.h"
#include "io/workers.h"
#include "jail/jail.h"
#include "network/keyring.h"
#include "protocol/ops/sandboxes.h"
#include "protocol/ops/secrets.h"

namespace sandpool::network {

/// Whether any TLS of such a sandbox may be opened, for which it must trust its owner's authority.
bool needs_authority(const protocol::Strings& rules, const protocol::Strings& secrets,
                     const std::optional<protocol::HeaderRules>& headers);
/// For the programs that have a list of authorities of their own, and so would not trust that one.
const protocol::StringMap& trust_variables();

class Secrets {
 public:
  static constexpr size_t kMostOfOwner = 256;
  static constexpr size_t kMostOfSandbox = 32;
  static constexpr size_t kMostHosts = 32;
  /// A shorter one would be found in responses by chance.
  static constexpr size_t kShortestValue = 6;
  static constexpr size_t kLongestValue = 16 * kKiB;

  /// Blocks, as it reads the folder.
  Secrets(io::Loop& loop, const jail::Jail& jail, std::string folder);

  /// In place of any that has its name.
  io::Task<protocol::SecretInfo> add(Owner owner, protocol::AddSecret secret);
  io::Task<> remove(Owner owner, std::string name);
  protocol::SecretList list(const Owner& owner) const;
  /// Throws unless a sandbox can have these.
  void require(const Owner& owner, const protocol::Strings& names) const;

  bool has_authority(const Owner& owner) const;
  /// Unless it has one.
  io::Task<> make_authority(Owner owner);
  /// It follows all changes.
  std::shared_ptr<Keyring> keyring_of(const Owner& owner);

  io::Task<> close() { return tasks_.close({Code::shutting_down, "the daemon is shutting down"}); }

 private:
  /// Throws if its file could not be read.
  const Keyring& readable(const Owner& owner) const;
  io::Task<> change(Owner owner, std::function<void(KeyringFile&)> edit);

  io::Loop& loop_;
  const jail::Jail& jail_;
  std::string folder_;
  /// By the names of their files.
  std::map<std::string, std::shared_ptr<Keyring>> keyrings_;
  io::Semaphore turns_;
  io::Gate tasks_;
  std::optional<io::Workers> worker_;  ///< It starts with its first use.
};

}  // namespace sandpool::network
