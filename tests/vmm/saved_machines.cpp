// Whether a saved machine can start here, and the form of what its VMM saved.
#include "store/traits.h"
#include "tests/support/checks.h"
#include "vmm/qemu/stream.h"

namespace sandpool::testing {
namespace {

TEST_CASE("saved memory fits only the same VMM and a processor that can run it") {
  const store::Traits saved{"firecracker", "kvm", "1.16", 1, "model\t: 1\nstepping\t: 1\nflags\t: fpu avx2\n",
                            3'000'000};
  const auto misfit = [&](const std::function<void(store::Traits&, store::Traits&)>& alter) {
    store::Traits then = saved;
    store::Traits now = saved;
    alter(then, now);
    return store::misfit(then, now);
  };
  CHECK(misfit([](auto&, auto& now) { now.cpu = "model\t: 1\nstepping\t: 2\nflags\t: fpu sse avx2\n"; }).empty());
  CHECK_THAT(misfit([](auto&, auto& now) { now.cpu = "model\t: 1\nflags\t: fpu\n"; }), Contains("avx2"));
  CHECK_THAT(misfit([](auto&, auto& now) { now.cpu = "model\t: 2\nflags\t: fpu avx2\n"; }), Contains("another model"));
  CHECK_THAT(misfit([](auto&, auto& now) { now.release = "1.17"; }), Contains("1.16") && Contains("1.17"));
  CHECK_THAT(misfit([](auto& then, auto&) { then.layout = 2; }), Contains("newer sandpool"));
  CHECK(misfit([](auto& then, auto& now) { now.cpu = then.isolation = now.isolation = "emulated"; }).empty());
  CHECK_THAT(
      misfit([](auto& then, auto& now) { then.isolation = now.isolation = "emulated", now.tsc_khz = 2'500'000; }),
      Contains("3000 MHz"));
}

TEST_CASE("a dump of QEMU's devices in an unknown form is refused") {
  using namespace std::string_literals;
  const std::string header = "QEVM\0\0\0\3"s;
  const std::string device = "\4\0\0\0\1\5timer\0\0\0\0\0\0\0\2"s;  // a section's number, name, instance and version
  const std::string stream = header + "memory" + device + "old\0"s;
  CHECK_THAT(vmm::qemu::with_devices(stream, header + device + "new\0"s),
             StartsWith(header + "memory" + device + "new"));
  for (const std::string& dump : {""s, header, "QEVM\0\0\0\4"s + device + "new\0"s, header + device + "cut short",
                                  header + "\4\0\0\0\1\5other\0\0\0\0\0\0\0\2\0"s})
    CHECK(error_of([&] { vmm::qemu::with_devices(stream, dump); }).code == Code::unsupported);
}

}  // namespace
}  // namespace sandpool::testing
