#include "client/workspace/git.h"

#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"

namespace sandpool::git {
namespace {

constexpr auto kLongestRun = std::chrono::minutes(15);

Fd memory_file() { return Fd(check(memfd_create("git", MFD_CLOEXEC), "cannot make a file in memory")); }

std::vector<std::string> variables_for(bool as_user) {
  std::vector<std::string> variables{"PATH=" + environment("PATH"), "GIT_CONFIG_NOSYSTEM=1",
                                     "GIT_CONFIG_GLOBAL=/dev/null", "GIT_LITERAL_PATHSPECS=1",
                                     "GIT_NO_REPLACE_OBJECTS=1"};
  if (!as_user) return variables;
  variables = io::inherited_environment();
  std::erase_if(variables, [](const auto& one) { return one.starts_with("GIT_") && !one.starts_with("GIT_CONFIG_"); });
  return variables;
}

}  // namespace

std::string run(const std::string& folder, std::vector<std::string> arguments, std::string_view input, bool as_user) {
  const auto program = find_program("git");
  if (!program) {
    throw Failure(Code::unsupported,
                  "that needs the program git; install it, or give --ignored --exclude .git to send every file and no "
                  "history");
  }
  arguments.insert(arguments.begin(), *program);
  const Fd in = memory_file();
  write_at(in, 0, input, "git's input");
  return run_program(folder, std::move(arguments), in, as_user);
}

std::string run_program(const std::string& folder, std::vector<std::string> argv, const Fd& input, bool as_user,
                        const std::function<void(std::string_view)>& on_line) {
  const Fd out = memory_file();
  const auto start = [&](io::Invocation invocation) {
    invocation.fds = {input.get(), out.get(), invocation.fds[2]};
    return std::make_unique<io::Child>(invocation);
  };
  io::run_tool({std::move(argv), variables_for(as_user), folder},
               {.timeout = kLongestRun, .on_line = on_line, .start = start});
  std::string output(size_of(out), '\0');
  read_at(out, 0, output, "git's output");
  return output;
}

std::vector<std::string_view> records(std::string_view output, char end) {
  if (output.ends_with(end)) output.remove_suffix(1);
  return output.empty() ? std::vector<std::string_view>() : split(output, end);
}

TemporaryFolder::TemporaryFolder()
    : path_(std::filesystem::absolute(std::filesystem::temp_directory_path() / "sandpool-XXXXXX")) {
  check(mkdtemp(path_.data()) != nullptr ? 0 : -1, "cannot make the temporary folder", quote(path_));
  remover_ =
      std::make_unique<io::Child>(io::Invocation{.argv = {"/bin/sh", "-c", R"(read -r _; exec rm -rf "$0")", path_},
                                                 .env = {"PATH=/usr/bin:/bin:" + environment("PATH")},
                                                 .fds = {alive_.read.get(), -1, -1},
                                                 .death_signal = 0});
}

TemporaryFolder::~TemporaryFolder() {
  // Closing the pipe would not do if this process has forked meanwhile.
  [[maybe_unused]] const ssize_t written = write(alive_.write.get(), "\n", 1);
}

void write_file(const std::string& path, std::string_view bytes) {
  make_folders(parent_path(path), 0755);
  write_text(path, bytes);
}

}  // namespace sandpool::git
