// A repository's settings, and the few of them that a sandbox may see.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sandpool::git {

/// With no user, password or query. Nothing, if it has a form in which those cannot be told from the rest.
std::optional<std::string> without_credentials(std::string_view url);

class Config {
 public:
  Config() = default;
  /// With the user's and the system's, and all that they include. Reading them runs nothing.
  explicit Config(std::string git_folder);

  /// The last value of a key as git lists it, or an empty one.
  std::string get(const std::string& key) const;
  bool is_on(const std::string& key) const;
  bool is_partial_clone() const;

  struct File {
    std::string text;
    /// A repository could name any file of this host, such as a private key.
    bool may_be_sent = false;
  };
  /// The file that `key` names, by default `usual` in the user's folder for git.
  File file(const std::string& key, const std::string& usual, const std::string& work_tree) const;

  /// The lines of a configuration file for how objects are named.
  std::string format() const;
  /// Those for how files are compared and who commits, and with `remotes` for where branches and submodules are from.
  std::string for_sandbox(bool remotes) const;

 private:
  struct Setting {
    bool own;  ///< The repository's, and not the user's or the system's.
    std::string key;
    std::string value;
  };

  std::string git_folder_;
  std::vector<Setting> settings_;
  std::map<std::string, Setting> last_;
};

}  // namespace sandpool::git
