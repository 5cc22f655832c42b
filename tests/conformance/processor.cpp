// What a guest's programs see of the processor and its clocks.
#include <cmath>
#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// Starts a Python program that runs machine code. `function(text)` takes four integers and returns one.
constexpr std::string_view kMachineCode = R"(
import ctypes, mmap
pages = []
def place(data):
    pages.append(mmap.mmap(-1, 4096, prot=7))
    pages[-1].write(data)
    return ctypes.addressof(ctypes.c_char.from_buffer(pages[-1]))
def function(text):
    return ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 5)(place(bytes.fromhex(text)))
)";

// Of all the flags, these instructions may change only ZF. The operands are such that a processor that takes one of
// them for the flags sets no bit that traps.
constexpr std::string_view kExchanges = R"(
def flags_after(arithmetic, exchange, a, b, old):
    return function(
        "53 4989d0 31c0 31d2 31db 31c9"  # push rbx; mov r8, rdx; clear rax, rdx, rbx and rcx
        + "9c 9d"                        # pushf; popf
        + arithmetic + exchange
        + "9c 58 5b c3"                  # pushf; pop rax; pop rbx; ret
    )(a, b, place(bytes([old])), 0)
ZF, wrong = 0x40, 0
for arithmetic in "4801f7", "4829f7", "4821f7", "48d1e7", "48ffc7":  # add, sub, and, shl, inc on rdi and rsi
    for a, b in (1, 2), (0x80, 0x80), (0x55, 0x40000):
        before = flags_after(arithmetic, "", a, b, 0)
        for exchange in "490fc708", "f0490fc708", "410fc708", "f0410fc708":  # [lock] cmpxchg16b and 8b on [r8]
            for old in 0, 1:
                wrong += flags_after(arithmetic, exchange, a, b, old) != before & ~ZF | (0 if old else ZF)
print(wrong, "wrong")
)";

constexpr std::string_view kFeatures = R"(
ecx_of = function("53 89f8 31c9 0fa2 89c8 5b c3")  # push rbx; mov eax, edi; clear ecx; cpuid; mov eax, ecx; pop rbx; ret
for name, leaf, bit in ("cx16", 1, 13), ("vmx", 1, 5), ("svm", 0x80000001, 2):
    print(name, ecx_of(leaf, 0, 0, 0) >> bit & 1)
)";

std::string python_output(Rig& rig, std::string_view program) {
  return rig.output("python3", {{"stdin", cat(kMachineCode, program)}});
}

TEST_CASE("the processor exchanges 16 bytes rightly and offers no nested KVM") {
  // An emulator translates a locked instruction in another way when it has several processors.
  Rig rig(cat("templates.default = {warm = 0, vcpus = ", GENERATE(1, 2), "}"));
  CHECK(python_output(rig, kExchanges) == "0 wrong\n");
  // The emulator's own AMD-V reaches nothing of the host's.
  const bool on_kvm = require_backend()->isolation() == "kvm";
  CHECK_THAT(python_output(rig, kFeatures), StartsWith(on_kvm ? "cx16 1\nvmx 0\nsvm 0\n" : "cx16 1\n"));
}

TEST_CASE_METHOD(Rig, "the monotonic clock of a virtual machine leaves out the time that it spent in a checkpoint") {
  if (!has_own_kernel()) skip("gVisor always moves its clock on");
  // The processor's counter would hide what a VMM does to KVM's clock, and not every host lets a guest use it.
  sh("echo kvm-clock >/sys/devices/system/clocksource/clocksource0/current_clocksource");
  const auto uptime = [&] { return Millis(std::lround(1000 * std::stod(output("cat /proc/uptime")))); };
  const TimePoint start = Clock::now();
  const Millis before = uptime();
  client().checkpoint(box(), {"then"});
  constexpr Millis kAway{5000};
  std::this_thread::sleep_for(kAway);
  client().restore(box(), "then");
  const Millis counted = uptime() - before;
  CHECK(counted <= elapsed(start) - kAway);
}

TEST_CASE_METHOD(Rig, "a command's timeout stands still in a pause and in a checkpoint") {
  constexpr Millis kTimeout{8000};
  const auto spawn = [&] {
    return call("spawn", {{"argv", Array{"sleep", "500"}}, {"timeout_ms", kTimeout.count()}})["process"];
  };
  const auto away = [&](const std::function<void()>& leave, const std::function<void()>& come_back) {
    const TimePoint start = Clock::now();
    const Value process = spawn();
    leave();
    std::this_thread::sleep_for(kTimeout);
    come_back();
    CHECK(call("wait", {{"process", process}})["timed_out"].flag());
    CHECK(elapsed(start) >= 2 * kTimeout);
  };
  away([&] { call("pause"); }, [&] { call("resume"); });
  away([&] { client().checkpoint(box(), {"then"}); }, [&] { client().restore(box(), "then"); });
}

}  // namespace
}  // namespace sandpool::testing
