#include "vmm/program.h"

#include <sys/stat.h>
#include <unistd.h>

#include <charconv>

#include "core/error.h"
#include "core/text.h"
#include "io/child.h"
#include "io/host.h"

namespace sandpool::vmm {
namespace {

std::vector<uint64_t> numbers_in(std::string_view version) {
  std::vector<uint64_t> numbers;
  version = version.substr(0, version.find(' '));
  for (const char* at = version.begin(); at != version.end();) {
    uint64_t number = 0;
    const char* next = std::from_chars(at, version.end(), number).ptr;
    if (next != at && (number != 0 || !numbers.empty())) numbers.push_back(number);
    at = next != at ? next : at + 1;
  }
  return numbers;
}

}  // namespace

bool is_older(std::string_view version, std::string_view than) { return numbers_in(version) < numbers_in(than); }

std::string Program::fingerprint() const {
  struct stat file {};
  check(stat(path.c_str(), &file), "cannot find", path);
  return cat(version, " ", file.st_size, " ", file.st_mtime, "\n", io::cpu_identity());
}

Program find_vmm(const Config& config, const Requirement& requirement) {
  const auto given = config.binaries.find(std::string(requirement.backend));
  const std::string name = given != config.binaries.end() ? given->second : std::string(requirement.program);
  const auto refuse = [&](const std::string& cause) {
    return Failure(Code::unsupported,
                   cat(cause, "; ", requirement.remedy, ", or set ", requirement.backend, ".binary"));
  };
  const auto path = find_program(name);
  if (!path && name.starts_with('/') && access(name.c_str(), F_OK) == 0)
    throw refuse(quote(name) + " is not a file that this user can run");
  if (!path) throw refuse("cannot find the program " + quote(name));
  std::string output;
  try {
    output = io::run_tool({.argv = {*path, "--version"}}, {.timeout = std::chrono::seconds(10)});
  } catch (const Failure& failure) {
    throw refuse(printable(cat(*path, " does not tell its version: ", failure.what())));
  }
  const std::string line(trim(split(trim(output), '\n').front()));
  if (!line.starts_with(requirement.banner))
    throw refuse(cat(printable(*path), " is not ", requirement.program, ", as it calls itself ", quote(line)));
  if (is_older(std::string_view(line).substr(requirement.banner.size()), requirement.oldest))
    throw refuse(cat(printable(*path), " is ", quote(line), ", and ", requirement.oldest, " or later is needed"));
  std::vector<uint64_t> numbers = numbers_in(std::string_view(line).substr(requirement.banner.size()));
  numbers.resize(2);
  return {*path, printable(line), cat(numbers[0], ".", numbers[1])};
}

void require_kvm(std::string_view backend) {
  const std::string problem = io::kvm_problem();
  if (!problem.empty()) throw Failure(Code::unsupported, cat(backend, " needs KVM, but ", problem));
}

}  // namespace sandpool::vmm
