#include "vmm/traits.h"

#include <algorithm>

#include "core/text.h"

namespace sandpool::vmm {
namespace {

std::string cpu_misfit(std::string_view saved, std::string_view here) {
  const auto lines = split(here, '\n');
  for (const std::string_view line : split(saved, '\n')) {
    if (line.starts_with("stepping") || std::ranges::count(lines, line) > 0) continue;
    if (!line.starts_with("flags")) return "it was saved on another model of processor";
    const auto flags = split(trim(here.substr(std::min(here.find("flags"), here.size()))), ' ');
    for (const std::string_view flag : split(line, ' ')) {
      if (std::ranges::count(flags, flag) == 0) return cat("this processor lacks its feature ", quote(flag));
    }
  }
  return {};
}

}  // namespace

std::string misfit(const Traits& saved, const Traits& here) {
  const auto describe = [](const Traits& one) {
    return printable(cat(one.backend, " ", one.release, " (", one.isolation, ")"));
  };
  if (describe(saved) != describe(here))
    return cat("it was saved on ", describe(saved), " and this is ", describe(here));
  if (saved.layout > here.layout) return "it was saved by a newer sandpool, with other devices";
  if (here.isolation != "emulated") return cpu_misfit(saved.cpu, here.cpu);
  // An emulated processor is the same everywhere, but it keeps time by the host's counter.
  if (std::max(saved.tsc_khz, here.tsc_khz) - std::min(saved.tsc_khz, here.tsc_khz) <= here.tsc_khz / 200) return {};
  return cat("its clock was set for a processor of ", saved.tsc_khz / 1000, " MHz and this one has ",
             here.tsc_khz / 1000);
}

}  // namespace sandpool::vmm
