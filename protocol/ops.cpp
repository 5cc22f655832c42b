#include "protocol/ops.h"

#include <array>

namespace sandpool::protocol {
namespace {

/// The others of the daemon's own calls have no input or output.
constexpr auto kDaemonsOwnCalls = std::to_array<OpInfo>({
    {"hold", kConsoleOutput},
    {"rehearse_code", kCodeOutput},
    {"run_code_in", kCodeOutput},
    {"exec_in_session", kConsoleOutput | kBulkInput},
    {"network", kDataOutput},
    {"unpack_workspace", kBulkInput},
    {"unpack_volume", kBulkInput},
});

}  // namespace

std::span<const OpInfo> all_ops() {
  static const std::vector<OpInfo> all = [] {
    std::vector<OpInfo> rows;
    auto add = [&](auto row) { rows.push_back(row.kInfo); };
    AllOps::for_each(add);
    return rows;
  }();
  return all;
}

OpInfo agent_op(std::string_view name) {
  for (const std::span<const OpInfo> table : {all_ops(), std::span<const OpInfo>(kDaemonsOwnCalls)}) {
    if (const auto found = std::ranges::find(table, name, &OpInfo::name); found != table.end()) return *found;
  }
  return {};
}

}  // namespace sandpool::protocol
