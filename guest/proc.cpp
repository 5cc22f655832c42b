#include "guest/proc.h"

#include <dirent.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "core/scope_exit.h"
#include "core/text.h"

namespace sandpool::guest {
std::vector<pid_t> numbered_entries(const std::string& folder) {
  std::vector<pid_t> numbers;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    if (const uint64_t number = leading_number(entry->d_name)) numbers.push_back(static_cast<pid_t>(number));
  }
  return numbers;
}

std::vector<pid_t> other_processes() {
  std::vector<pid_t> all = numbered_entries("/proc");
  std::erase(all, 1);
  if (line_after("/proc/2/status", "PPid:") != "0") return all;
  // Linux starts each of its own threads from the process 2. One list of them costs less than a look at each.
  std::erase(all, 2);
  for_each_line("/proc/2/task/2/children", [&](std::string_view line) {
    for (const std::string_view child : split(line, ' ')) std::erase(all, static_cast<pid_t>(leading_number(child)));
  });
  return all;
}

std::vector<pid_t> threads_of(pid_t process) { return numbered_entries(cat("/proc/", process, "/task")); }

void for_each_line(const std::string& path, const std::function<void(std::string_view)>& take) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  char* line = nullptr;
  const ScopeExit release([&] { std::free(line); });
  size_t room = 0;
  for (ssize_t size = 0; file && (size = getline(&line, &room, file.get())) > 0;)
    take({line, static_cast<size_t>(line[size - 1] == '\n' ? size - 1 : size)});
}

std::string line_after(const std::string& path, std::string_view start) {
  std::string rest;
  for_each_line(path, [&](std::string_view line) {
    if (line.starts_with(start)) rest = trim(line.substr(start.size()));
  });
  return rest;
}

uint64_t leading_number(std::string_view text, int base) {
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

}  // namespace sandpool::guest
