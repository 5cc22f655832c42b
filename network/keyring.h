// One owner's secrets, and the authority that its sandboxes trust, in memory and as their file.
#pragma once

#include <functional>

#include "core/error.h"
#include "core/ids.h"
#include "network/proxy_messages.h"

namespace sandpool::network {

struct StoredSecret {
  std::string name;
  std::string value;
  protocol::Strings hosts;  ///< As `parse_secret_host` takes them. With none, it is for headers.
  uint64_t changed_ms = 0;
  protocol::StringMap labels;
  void fields(auto& v) {
    v.required("name", name);
    v.required("value", value);
    v.required("hosts", hosts);
    v.required("changed_ms", changed_ms);
    v.optional("labels", labels);
  }
};

/// docs/store.md has the format.
struct KeyringFile {
  static constexpr uint64_t kFormat = 1;

  uint64_t format = kFormat;
  uint64_t uid = 0;
  std::string tenant;
  std::string authority;
  std::vector<StoredSecret> secrets;

  void fields(auto& v) {
    v.required("format", format);
    v.required("uid", uid);
    v.required("tenant", tenant);
    v.required("authority", authority);
    v.required("secrets", secrets);
  }

  // These block. No error has any of the file's text in it.
  static KeyringFile read(const std::string& path);
  void write(const std::string& path) const;
};

/// Throws `bad_request`.
SecretHost parse_secret_host(const std::string& text);
/// It depends on nothing else, so it lasts through changes of the value, and through a move to another host.
std::string placeholder_for(const Owner& owner, std::string_view secret);

class Keyring {
 public:
  const KeyringFile& file() const { return file_; }
  /// Tells the watchers.
  void replace(KeyringFile file);

  /// Null if there is none.
  const ProxySecret* find(const std::string& name) const;
  /// Of the authority, without its key.
  std::string certificate() const;

  /// By any key that the watcher has to itself.
  std::map<const void*, std::function<void()>> watchers;
  /// Why its file could not be read. It is then empty, and must not be written.
  std::optional<Error> fault;

 private:
  KeyringFile file_;
  std::map<std::string, ProxySecret> by_name_;
};

}  // namespace sandpool::network
