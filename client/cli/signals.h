// Signals as a descriptor, for commands that have something to undo before they end.
#pragma once

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

#include "core/error.h"
#include "core/fd.h"

namespace sandpool::cli {

class Signals {
 public:
  /// Those that are ignored, as under nohup, stay so.
  Signals(std::initializer_list<int> numbers) {
    sigset_t set;
    sigemptyset(&set);
    for (const int number : numbers) {
      if (struct sigaction now{}; sigaction(number, nullptr, &now) == 0 && now.sa_handler != SIG_IGN)
        sigaddset(&set, number);
    }
    sigprocmask(SIG_BLOCK, &set, nullptr);
    fd_ = Fd(check(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch for signals"));
  }

  int fd() const { return fd_.get(); }
  /// 0 if none has come.
  int take() const {
    signalfd_siginfo signal{};
    return read(fd_.get(), &signal, sizeof signal) > 0 ? static_cast<int>(signal.ssi_signo) : 0;
  }

 private:
  Fd fd_;
};

}  // namespace sandpool::cli
