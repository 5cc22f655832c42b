#include "sandboxes/sizing.h"

#include "core/error.h"
#include "core/text.h"

namespace sandpool::sandboxes {

void require_sound_size(const protocol::WantedSize& wanted) {
  if (wanted.vcpus == 0) throw Failure(Code::bad_request, "'vcpus' must be at least 1");
  for (const auto& [field, bytes, least] :
       {std::tuple("memory", wanted.memory, kLeastMemory), std::tuple("disk", wanted.disk, kLeastDisk)}) {
    if (bytes.value_or(least) < least) {
      throw Failure(Code::bad_request,
                    cat("'", field, "' is ", *bytes, " bytes, and must be at least ", format_size(least)));
    }
  }
}

Size size_from(const protocol::WantedSize& wanted, const Size& usual) {
  return {wanted.vcpus.value_or(usual.vcpus), wanted.memory.value_or(usual.memory) / kMiB * kMiB,
          wanted.disk.value_or(usual.disk) / kMiB * kMiB};
}

// Without disks, a guest's files are in a tmpfs whose size cannot change.
bool can_shrink(const Size& hardware, const Size& size, bool has_disks) {
  return size.vcpus <= hardware.vcpus && size.memory <= hardware.memory &&
         (has_disks ? size.disk <= hardware.disk : size.disk == hardware.disk);
}

void require_within_bounds(const Size& size, const Size& usual, const BuildLimits& bounds) {
  const auto require = [](std::string_view field, uint64_t wanted, uint64_t most, const auto& show) {
    if (wanted <= most) return;
    throw Failure(Code::bad_request, cat("'", field, "' is ", show(wanted), ", and this daemon allows ", show(most),
                                         "; lower it, or have the operator raise builds.", field));
  };
  require("vcpus", size.vcpus, std::max<uint64_t>(usual.vcpus, bounds.vcpus),
          [](uint64_t count) { return cat(count); });
  require("memory", size.memory, std::max(usual.memory, bounds.memory), format_size);
  require("disk", size.disk, std::max(usual.disk, bounds.disk), format_size);
}

}  // namespace sandpool::sandboxes
