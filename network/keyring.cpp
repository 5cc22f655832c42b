#include "network/keyring.h"

#include "config/network_policy.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/codec.h"
#include "store/hash.h"

namespace sandpool::network {

KeyringFile KeyringFile::read(const std::string& path) {
  const std::string bytes = read_text(path);
  uint64_t format = 0;
  try {
    protocol::Value fields = protocol::decode(bytes);
    format = fields["format"].number();
    if (format == kFormat) return protocol::from_result<KeyringFile>(std::move(fields));
  } catch (const Failure&) {
    throw Failure(Code::corrupt,
                  cat(path, " is damaged; put it back from a copy or delete it, and restart the daemon"));
  }
  throw Failure(Code::unsupported,
                cat(path, " has the format ", format, " and this version reads ", kFormat, "; upgrade sandpool"));
}

void KeyringFile::write(const std::string& path) const {
  std::string bytes;
  protocol::encode(protocol::to_map(*this), bytes);
  const std::string folder = parent_path(path);
  if (make_folders(folder, 0700)) flush_to_disk(parent_path(folder));
  replace_file(path, bytes, 0600);
}

SecretHost parse_secret_host(const std::string& text) {
  const std::string lower = in_lower_case(trim(text));
  const bool is_plain = lower.starts_with("http://");
  std::string_view host = lower;
  if (is_plain || host.starts_with("https://")) host.remove_prefix(host.find('/') + 2);
  if (host.ends_with('/')) host.remove_suffix(1);
  try {
    const NetworkRule rule = parse_network_rules({std::string(host)}).at(0);
    const bool has_port = rule.first_port == rule.last_port;
    const bool has_one_host = rule.range ? rule.range->bits == 128 : !rule.name.empty();
    if (has_one_host && !rule.is_narrowed() && (has_port || rule.last_port - rule.first_port == UINT16_MAX - 1)) {
      return {rule.range ? rule.range->base.text() : rule.name,
              has_port   ? rule.first_port
              : is_plain ? 80U
                         : 443U,
              is_plain};
    }
  } catch (const Failure&) {
    // Its remedy would be for a rule.
  }
  throw Failure(Code::bad_request, cat("secrets and headers cannot be for ", quote(text),
                                       "; write [http://]HOST[:PORT], such as api.example.com or *.example.com"));
}

std::string placeholder_for(const Owner& owner, std::string_view secret) {
  return "sandpool_secret_" + hex(store::hash_of(cat(owner.uid, " ", secret, " ", owner.tenant)).bytes());
}

void Keyring::replace(KeyringFile file) {
  std::map<std::string, ProxySecret> by_name;
  const Owner owner{static_cast<uint32_t>(file.uid), file.tenant};
  for (const StoredSecret& one : file.secrets) {
    ProxySecret& secret = by_name[one.name] = {one.name, placeholder_for(owner, one.name), one.value};
    std::ranges::transform(one.hosts, std::back_inserter(secret.hosts), parse_secret_host);
  }
  file_ = std::move(file);
  by_name_ = std::move(by_name);
  for (const auto& [key, tell] : watchers) tell();
}

const ProxySecret* Keyring::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? &found->second : nullptr;
}

std::string Keyring::certificate() const {
  const size_t start = file_.authority.find("-----BEGIN CERTIFICATE-----");
  return start != std::string::npos ? file_.authority.substr(start) + "\n" : "";
}

}  // namespace sandpool::network
