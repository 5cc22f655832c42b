#include "guest/commands/terminal.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>

#include "core/text.h"

namespace sandpool::guest {

Terminal::Terminal(const protocol::TerminalSize& size, const User& user)
    : master_(open_file("/dev/ptmx", O_RDWR | O_NOCTTY)) {
  const int locked = 0;
  check(ioctl(master_.get(), TIOCSPTLCK, &locked), "cannot unlock a terminal");
  resize(size);
  unsigned number = 0;
  check(ioctl(master_.get(), TIOCGPTN, &number), "cannot name a terminal");
  inner_ = open_file(cat("/dev/pts/", number), O_RDWR | O_NOCTTY);
  if (user.uid != 0) check(fchown(inner_.get(), user.uid, -1), "cannot hand over a terminal");
  if (termios modes{}; tcgetattr(inner_.get(), &modes) == 0) {
    modes.c_iflag |= IUTF8;
    tcsetattr(inner_.get(), TCSANOW, &modes);
  }
}

Fd Terminal::outer_end() const { return Fd(check(fcntl(master_.get(), F_DUPFD_CLOEXEC, 3), "cannot open a terminal")); }

void Terminal::resize(const protocol::TerminalSize& size) const {
  const winsize window{.ws_row = static_cast<uint16_t>(size.rows), .ws_col = static_cast<uint16_t>(size.columns)};
  check(ioctl(master_.get(), TIOCSWINSZ, &window), "cannot resize a terminal");
}

pid_t Terminal::foreground() const { return std::max(tcgetpgrp(master_.get()), 0); }

std::string_view Terminal::key_for(int signal) {
  return signal == SIGINT ? "\3" : signal == SIGQUIT ? "\34" : signal == SIGTSTP ? "\32" : "";
}

}  // namespace sandpool::guest
