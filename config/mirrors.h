// Points a template's pip, npm and APT at mirrors, through the variables of its commands.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace sandpool {

using Variables = std::map<std::string, std::string>;

/// `mirrors` has a URL for "pip", "npm" or "apt". Variables that `env` has already are left. Throws `bad_request`.
void add_mirrors(const Variables& mirrors, Variables& env);

/// A command for root that makes APT use the mirror in `env`. It is empty if there is none.
std::vector<std::string> apt_mirror_command(const Variables& env);

/// Whether a mirror in `env` is given by its address, so that a guest dials it without looking a name up.
bool has_mirror_by_address(const Variables& env);

}  // namespace sandpool
