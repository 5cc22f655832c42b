#include "vmm/qemu/stream.h"

#include "core/error.h"

namespace sandpool::vmm::qemu {

// After its header, a stream has the firmware's memory and then a section for each device: a type, a 4-byte id, the
// length of a name, the name, and 8 bytes for its instance and version. Last come a 0 and a description in JSON.
std::string with_devices(std::string_view stream, std::string_view dump) {
  using namespace std::string_view_literals;
  constexpr std::string_view kHeader = "QEVM\0\0\0\3"sv;
  constexpr std::string_view kDevice = "\4";
  constexpr size_t kNameAt = 5;
  constexpr std::string_view kNoDescription = "\6\0\0\0\2{}"sv;
  const std::string_view devices = dump.starts_with(kHeader) ? dump.substr(kHeader.size()) : "";
  if (devices.size() > kNameAt && devices.starts_with(kDevice) && devices.ends_with('\0')) {
    const std::string_view first = devices.substr(kNameAt, 1 + static_cast<uint8_t>(devices[kNameAt]) + 8);
    const size_t at = stream.find(first, kHeader.size() + kNameAt);
    if (at != std::string_view::npos && stream.substr(at - kNameAt).starts_with(kDevice))
      return std::string(stream.substr(0, at - kNameAt)).append(devices).append(kNoDescription);
  }
  throw Failure(Code::unsupported,
                "this QEMU saves its devices in an unknown form; use a version that the manual names");
}

}  // namespace sandpool::vmm::qemu
