#include "store/traits.h"

#include <algorithm>

#include "core/text.h"

namespace sandpool::store {
namespace {

/// Linux lists these among a processor's flags, but they tell of its own choices, or of parts that only a host uses.
/// They come and go with its version and its options.
bool is_for_host_only(std::string_view flag) {
  static const auto names = split(
      // how it runs, and keeps time
      "up cpuid cpuid_fault nopl rep_good eagerfpu invpcid_single pti kaiser retpoline retpoline_amd rsb_ctxsw "
      "split_lock_detect user_shstk xtopology extd_apicid amd_dcm ring3mwait art constant_tsc nonstop_tsc "
      "nonstop_tsc_s3 tsc_reliable tsc_known_freq "
      // power and measurement
      "acc_power aperfmperf rapl cpb epb hw_pstate proc_feedback arch_perfmon pebs bts amd_lbr_v2 amd_lbr_pmc_freeze "
      "perfmon_v2 intel_ppin amd_ppin cat_l2 cat_l3 cdp_l2 cdp_l3 mba cqm_llc cqm_occup_llc cqm_mbm_total "
      "cqm_mbm_local "
      // running guests
      "tpr_shadow vnmi flexpriority ept ept_ad vpid vmmcall tdx_guest tdx_host_platform sme sev sev_es sev_snp",
      ' ');
  return std::ranges::count(names, flag) > 0;
}

std::string cpu_misfit(std::string_view saved, std::string_view here) {
  const auto lines = split(here, '\n');
  for (const std::string_view line : split(saved, '\n')) {
    if (line.starts_with("stepping") || std::ranges::count(lines, line) > 0) continue;
    if (!line.starts_with("flags")) return "it was saved on another model of processor";
    const auto flags = split(trim(here.substr(std::min(here.find("flags"), here.size()))), ' ');
    for (const std::string_view flag : split(line, ' ')) {
      if (std::ranges::count(flags, flag) == 0 && !is_for_host_only(flag))
        return cat("this processor lacks its feature ", quote(flag));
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
  if (saved.kernel && here.kernel && saved.kernel != here.kernel) {
    return cat("it was saved on Linux ", printable(*saved.kernel), ", this host has ", *here.kernel, ", and ",
               here.backend, " needs the same");
  }
  if (here.isolation != "emulated") return cpu_misfit(saved.cpu, here.cpu);
  // An emulated processor is the same everywhere, but it keeps time by the host's counter.
  if (std::max(saved.tsc_khz, here.tsc_khz) - std::min(saved.tsc_khz, here.tsc_khz) <= here.tsc_khz / 200) return {};
  return cat("its clock was set for a processor of ", saved.tsc_khz / 1000, " MHz and this one has ",
             here.tsc_khz / 1000);
}

}  // namespace sandpool::store
