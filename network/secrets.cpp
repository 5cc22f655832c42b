#include "network/secrets.h"

#include <filesystem>

#include "core/logs/log.h"
#include "network/helper.h"
#include "protocol/guest.h"
#include "store/hash.h"

namespace sandpool::network {
namespace {

constexpr size_t kLongestSecretName = 128;

std::string file_name_for(const Owner& owner) { return cat(owner.uid, "-", hex(store::hash_of(owner.tenant).bytes())); }

// The name is not quoted, as a value may have been put there by mistake.
void require_sound_name(const std::string& name) {
  const auto fits = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  if (!name.empty() && name.size() <= kLongestSecretName && std::ranges::all_of(name, fits) &&
      std::isdigit(static_cast<unsigned char>(name[0])) == 0)
    return;
  throw Failure(Code::bad_request, cat("a secret is named as its variable, such as API_KEY: use up to ",
                                       kLongestSecretName, " letters, digits or '_', and do not start with a digit"));
}

/// Servers read other bytes in ways of their own, so a response could repeat those unnoticed.
void require_sound_value(std::string_view value, const std::string& name) {
  const auto refuse = [](std::string_view why) { throw Failure(Code::bad_request, cat("a secret's value ", why)); };
  if (value.size() < Secrets::kShortestValue || value.size() > Secrets::kLongestValue)
    refuse(cat("has ", Secrets::kShortestValue, " to ", Secrets::kLongestValue, " bytes, and this has ", value.size()));
  if (std::ranges::any_of(value, [](unsigned char byte) { return byte < ' ' || byte > '~'; }) || trim(value) != value) {
    refuse(
        "must be one line of ASCII with no spaces at its ends; look for a line's end, a byte order mark, an "
        "invisible space or a file in UTF-16");
  }
  if (value.starts_with(name + "=") || ((value[0] == '"' || value[0] == '\'') && value.back() == value[0]))
    refuse("has its name before it, or quotes round it; give the value alone");
}

void require_free_name(const std::string& name) {
  if (trust_variables().contains(name) || std::ranges::count(split("PATH HOME USER LOGNAME LANG none", ' '), name) > 0)
    throw Failure(Code::bad_request, cat("the name ", name, " has another use in a sandbox; choose another"));
}

[[noreturn]] void refuse_unknown(const std::string& name) {
  throw Failure(Code::not_found,
                cat("you have no secret ", name, "; see `sandpool secret ls`, or use `sandpool secret add`"));
}

protocol::SecretInfo describe(const Owner& owner, const StoredSecret& secret) {
  return {{secret.name}, secret.hosts, placeholder_for(owner, secret.name), secret.changed_ms, secret.labels};
}

}  // namespace

bool needs_authority(const protocol::Strings& rules, const protocol::Strings& secrets,
                     const std::optional<protocol::HeaderRules>& headers) {
  return !rules.empty() && (!secrets.empty() || (headers && !headers->empty()) ||
                            std::ranges::any_of(parse_network_rules(rules), &NetworkRule::is_narrowed));
}

const protocol::StringMap& trust_variables() {
  using protocol::guest::kTrustedFile;
  static const protocol::StringMap variables{
      {"SSL_CERT_FILE", kTrustedFile},      {"CURL_CA_BUNDLE", kTrustedFile},
      {"REQUESTS_CA_BUNDLE", kTrustedFile}, {"PIP_CERT", kTrustedFile},
      {"GIT_SSL_CAINFO", kTrustedFile},     {"NODE_EXTRA_CA_CERTS", protocol::guest::kAuthorityFile}};
  return variables;
}

Secrets::Secrets(io::Loop& loop, const jail::Jail& jail, std::string folder)
    : loop_(loop), jail_(jail), folder_(std::move(folder)), turns_(loop, 1), tasks_(loop) {
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, missing)) {
    if (entry.path().has_extension()) {  // a write that was cut short
      std::filesystem::remove(entry.path());
      continue;
    }
    Keyring& keyring = *(keyrings_[entry.path().filename()] = std::make_shared<Keyring>());
    try {
      keyring.replace(KeyringFile::read(entry.path()));
    } catch (const Failure& failure) {
      log::error("an owner's secrets cannot be read", {{"error", failure.what()}});
      keyring.fault = failure.error();
    }
  }
}

std::shared_ptr<Keyring> Secrets::keyring_of(const Owner& owner) {
  std::shared_ptr<Keyring>& keyring = keyrings_[file_name_for(owner)];
  return keyring ? keyring : keyring = std::make_shared<Keyring>();
}

const Keyring& Secrets::readable(const Owner& owner) const {
  static const Keyring none;
  const auto found = keyrings_.find(file_name_for(owner));
  if (found == keyrings_.end()) return none;
  if (const auto& fault = found->second->fault) throw Failure(*fault);
  return *found->second;
}

io::Task<> Secrets::change(Owner owner, std::function<void(KeyringFile&)> edit) {
  const auto inside = co_await tasks_.enter();
  const io::Permit turn = co_await turns_.acquire();
  KeyringFile file = readable(owner).file();
  std::tie(file.uid, file.tenant) = std::pair(owner.uid, owner.tenant);
  edit(file);
  io::Workers& worker = worker_ ? *worker_ : worker_.emplace(loop_, 1);
  co_await worker.run([&] {
    if (file.authority.empty()) file.authority = network::make_authority(jail_);
    file.write(cat(folder_, "/", file_name_for(owner)));
  });
  keyring_of(owner)->replace(std::move(file));
}

io::Task<protocol::SecretInfo> Secrets::add(Owner owner, protocol::AddSecret secret) {
  require_sound_name(secret.secret);
  require_free_name(secret.secret);
  require_sound_value(secret.value.data, secret.secret);
  if (secret.hosts.size() > kMostHosts)
    throw Failure(Code::bad_request, cat("a secret is for at most ", kMostHosts, " hosts; use a wildcard"));
  std::ranges::for_each(secret.hosts, parse_secret_host);
  if (secret.for_headers && !secret.hosts.empty())
    throw Failure(Code::bad_request, "fields 'hosts' and 'for_headers' exclude each other; give one");
  StoredSecret added{secret.secret, secret.value.data, secret.hosts, static_cast<uint64_t>(wall_clock().count()),
                     secret.labels.value_or(protocol::StringMap())};
  const auto edit = [&added, &secret](KeyringFile& file) {
    const auto old = std::ranges::find(file.secrets, added.name, &StoredSecret::name);
    if (old != file.secrets.end()) {
      if (added.hosts.empty() && !secret.for_headers) added.hosts = old->hosts;
      if (!secret.labels) added.labels = old->labels;
      *old = added;
    } else if (added.hosts.empty() && !secret.for_headers) {
      throw Failure(Code::bad_request, "a new secret needs the hosts that it is for, as in --host api.example.com");
    } else if (file.secrets.size() >= kMostOfOwner) {
      throw Failure(Code::quota_exceeded, cat("you have ", kMostOfOwner, " secrets already; remove some"));
    } else {
      file.secrets.push_back(added);
    }
  };
  co_await change(owner, edit);
  co_return describe(owner, added);
}

io::Task<> Secrets::remove(Owner owner, std::string name) {
  require_sound_name(name);
  return change(std::move(owner), [name = std::move(name)](KeyringFile& file) {
    if (std::erase_if(file.secrets, [&](const StoredSecret& one) { return one.name == name; }) == 0)
      refuse_unknown(name);
  });
}

protocol::SecretList Secrets::list(const Owner& owner) const {
  protocol::SecretList listed;
  for (const StoredSecret& secret : readable(owner).file().secrets) listed.secrets.push_back(describe(owner, secret));
  std::ranges::sort(listed.secrets, {}, &protocol::SecretInfo::secret);
  return listed;
}

void Secrets::require(const Owner& owner, const protocol::Strings& names) const {
  if (names.size() > kMostOfSandbox)
    throw Failure(Code::bad_request, cat("a sandbox can have at most ", kMostOfSandbox, " secrets"));
  for (const std::string& name : names) {
    require_sound_name(name);
    if (readable(owner).find(name) == nullptr) refuse_unknown(name);
  }
}

bool Secrets::has_authority(const Owner& owner) const {
  const auto found = keyrings_.find(file_name_for(owner));
  return found != keyrings_.end() && !found->second->file().authority.empty();
}

// A caller who gives up must not leave a file that memory lacks.
io::Task<> Secrets::make_authority(Owner owner) {
  if (has_authority(owner)) return io::Task<>::ready(kOk);
  return tasks_.shield(change(std::move(owner), [](KeyringFile& /*as it is*/) {}));
}

}  // namespace sandpool::network
