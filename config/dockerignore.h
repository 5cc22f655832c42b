// Chooses the files of a Dockerfile's context, by Docker's rules for .dockerignore.
#pragma once

#include <string>
#include <vector>

namespace sandpool {

class IgnoreRules {
 public:
  /// Throws `bad_request`.
  explicit IgnoreRules(std::string_view text);

  bool ignores(std::string_view path) const;
  /// Whether an exception may bring back something in this folder.
  bool may_keep_within(std::string_view folder) const;

 private:
  struct Rule {
    bool keeps = false;
    std::vector<std::string> parts;
  };

  std::vector<Rule> rules_;
};

/// The paths to send from `folder`, each after its own folder. There are none if the Dockerfile copies nothing.
/// Throws Failure.
std::vector<std::string> context_files(const std::string& folder, const std::string& dockerfile);

}  // namespace sandpool
