// Reading /proc. A process may end at any moment, so what is missing is empty, and nothing here throws.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

namespace sandpool::guest {

std::vector<pid_t> numbered_entries(const std::string& folder);
/// All but the agent and the kernel's threads.
std::vector<pid_t> other_processes();
std::vector<pid_t> threads_of(pid_t process);

/// Each line comes without its end.
void for_each_line(const std::string& path, const std::function<void(std::string_view)>& take);
/// The rest of the line that starts with `start`, trimmed.
std::string line_after(const std::string& path, std::string_view start);
/// The number that `text` starts with, or 0.
uint64_t leading_number(std::string_view text, int base = 10);

}  // namespace sandpool::guest
