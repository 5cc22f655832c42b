#include "guest/copies/borrowed_thread.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "core/error.h"
#include "core/text.h"
#include "core/units.h"
#include "guest/proc.h"

namespace sandpool::guest {
namespace {

constexpr long kSystemCallInstruction = 0x050f;
/// None of the calls that are made this way waits for anything.
constexpr Millis kLongestCall{5000};

/// From ERESTARTSYS to ERESTART_RESTARTBLOCK, which only a kernel and a debugger ever see.
bool was_interrupted(const user_regs_struct& registers) { return -registers.rax >= 512 && -registers.rax <= 516; }

}  // namespace

BorrowedThread::BorrowedThread(pid_t process) : process_(process) {
  for (const pid_t thread : threads_of(process)) {
    if (thread_ == 0 && ptrace(PTRACE_GETREGS, thread, nullptr, &saved_) == 0) thread_ = thread;
  }
  if (thread_ == 0)
    throw Failure(Code::conflict, cat("process ", process, " cannot be stopped; is it being debugged?"));
  await_stop();
}

BorrowedThread::~BorrowedThread() {
  // gVisor takes up an interrupted call again only if the thread's latest call has failed.
  try {
    if (was_interrupted(saved_)) call(SYS_close, -1);
  } catch (const std::exception&) {
    // It has been killed.
  }
  for (const auto& [address, word] : overwritten_) ptrace(PTRACE_POKEDATA, thread_, address, word);
  ptrace(PTRACE_SETREGS, thread_, nullptr, &saved_);
  // Back to the kind of stop that it was in, before it runs an instruction.
  ptrace(PTRACE_INTERRUPT, thread_, nullptr, nullptr);
  ptrace(PTRACE_CONT, thread_, nullptr, nullptr);
  try {
    await_stop();
  } catch (const std::exception&) {
    // It has been killed.
  }
  for (const int number : postponed_signals_) tgkill(process_, thread_, number);
}

bool BorrowedThread::await_stop() {
  siginfo_t cause{};
  for (const TimePoint deadline = Clock::now() + kLongestCall;
       ptrace(PTRACE_GETSIGINFO, thread_, nullptr, &cause) < 0;) {
    if (Clock::now() > deadline) throw Failure(Code::timeout, cat("process ", process_, " does not stop"));
    std::this_thread::yield();
  }
  const bool at_call = cause.si_signo == SIGTRAP && cause.si_code == SIGTRAP;
  if (!at_call && cause.si_code >> 8 != PTRACE_EVENT_STOP) postponed_signals_.push_back(cause.si_signo);
  return at_call;
}

long BorrowedThread::call(long number, uint64_t first, uint64_t second, uint64_t third, uint64_t fourth,
                          uint64_t fifth) {
  overwrite(saved_.rip, kSystemCallInstruction);
  user_regs_struct registers = saved_;
  registers.rax = number;
  registers.rdi = first;
  registers.rsi = second;
  registers.rdx = third;
  registers.r10 = fourth;
  registers.r8 = fifth;
  check(ptrace(PTRACE_SETREGS, thread_, nullptr, &registers), "cannot steer process", cat(process_));
  const TimePoint deadline = Clock::now() + kLongestCall;
  for (int stops = 0; stops < 2; stops += await_stop() ? 1 : 0) {  // at the call's start, and at its end
    if (Clock::now() > deadline) throw Failure(Code::timeout, cat("process ", process_, " gets signal after signal"));
    check(ptrace(PTRACE_SYSCALL, thread_, nullptr, nullptr), "cannot steer process", cat(process_));
  }
  check(ptrace(PTRACE_GETREGS, thread_, nullptr, &registers), "cannot steer process", cat(process_));
  return static_cast<long>(registers.rax);
}

void BorrowedThread::overwrite(uint64_t address, long word) {
  errno = 0;
  const long was = ptrace(PTRACE_PEEKDATA, thread_, address, nullptr);
  check(errno == 0 ? ptrace(PTRACE_POKEDATA, thread_, address, word) : -1, "cannot write to process", cat(process_));
  overwritten_.emplace(address, was);
}

void BorrowedThread::write_scratch(std::string_view bytes) {
  std::string padded(bytes);
  padded.resize(kScratchSize);
  for (size_t at = 0; at < kScratchSize; at += sizeof(long)) {
    long word = 0;
    std::memcpy(&word, &padded[at], sizeof word);
    overwrite(scratch() + at, word);
  }
}

std::string BorrowedThread::read_scratch() const {
  std::string bytes(kScratchSize, '\0');
  for (size_t at = 0; at < kScratchSize; at += sizeof(long)) {
    const long word = ptrace(PTRACE_PEEKDATA, thread_, scratch() + at, nullptr);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  return bytes;
}

}  // namespace sandpool::guest
