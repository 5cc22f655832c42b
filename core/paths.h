// Where things are by default (following XDG), and path arithmetic on strings.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sandpool {

/// Empty if unset.
std::string environment(const char* name);

/// SANDPOOL_SOCKET, or sandpool.sock in the runtime folder; without one, in the state folder.
std::string default_socket();
/// SANDPOOL_SOCKET, or `configured`; if that is the default and is not there, the system service's socket.
std::string socket_for_clients(const std::string& configured = default_socket());
std::string default_state_dir();
std::string default_cache_dir();
std::string default_config_file();

/// One of sandpool's own programs, from the same build or installation as this one.
std::string program_path(std::string_view name);
/// A file that is installed with the programs: the agent, or the image builder.
std::string libexec_path(std::string_view name);
/// Searches PATH and the sbin folders. A name with a slash is only checked.
std::optional<std::string> find_program(const std::string& name);

/// `path` if it is absolute, otherwise `path` under `base`. Either may be empty.
std::string resolve_path(std::string_view base, std::string_view path);
std::string parent_path(std::string_view path);
std::string base_name(std::string_view path);
/// Whether it is that folder or below it. It compares only the text, and `folder` has no slash at its end.
bool is_within(std::string_view path, std::string_view folder);
/// Like `mkdir -p`. Returns whether it made the last part.
bool make_folders(const std::string& path, unsigned mode);

}  // namespace sandpool
