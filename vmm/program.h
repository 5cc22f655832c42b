// Finding a back end's program, and telling whether it is new enough.
#pragma once

#include "config/config.h"

namespace sandpool::vmm {

struct Requirement {
  std::string_view backend;
  std::string_view program;  ///< Unless the configuration names another.
  std::string_view banner;   ///< What its --version starts with.
  std::string_view oldest;
  std::string_view remedy;  ///< Such as "install the Debian package x".
};

struct Program {
  std::string path;
  std::string version;  ///< The first line of its --version.
  std::string release;  ///< The first two numbers there.

  /// Changes with the program and with the host's processor.
  std::string fingerprint() const;
};

/// Throws a Failure that says what is wrong, and how to mend it.
Program find_vmm(const Config& config, const Requirement& requirement);
/// Throws such a Failure unless KVM is usable.
void require_kvm(std::string_view backend);

/// Compares the numbers in two versions. Zeros before the first other number do not count.
bool is_older(std::string_view version, std::string_view than);

}  // namespace sandpool::vmm
