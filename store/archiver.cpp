#include "store/archiver.h"

#include <sys/socket.h>

#include "store/archive.h"

namespace sandpool::store {

io::Task<> Archiver::write(Record checkpoint, Fd to) {
  const io::Permit permit = limit_.take(checkpoint.owner);
  const Entry entry = co_await store_.open(checkpoint);
  const auto job = [&](const std::stop_token& stop) {
    const std::stop_callback interrupt(stop, [&] { shutdown(to.get(), SHUT_RDWR); });
    write_archive(store_.blocking(), entry, to);
  };
  const Status written = co_await workers_.run(job).result();
  if (!written.ok()) refuse(checkpoint, written.error());
}

io::Task<Entry> Archiver::read(Owner caller, Fd from) {
  const io::Permit permit = limit_.take(caller);
  co_return co_await workers_.run([&](const std::stop_token& stop) {
    const std::stop_callback interrupt(stop, [&] { shutdown(from.get(), SHUT_RDWR); });
    return read_archive(store_.blocking(), from, jail_);
  });
}

}  // namespace sandpool::store
