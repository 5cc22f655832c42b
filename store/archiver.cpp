#include "store/archiver.h"

#include <sys/socket.h>

#include "core/text.h"
#include "store/archive.h"

namespace sandpool::store {

io::Permit Archiver::take_place(const Owner& owner) {
  const size_t own = under_way_.count(owner);
  const bool full = under_way_.size() == kAtOnce;
  if (full || own == kAtOnce / 2)
    throw Failure(Code::overloaded,
                  cat(full ? kAtOnce : own, " exports and imports are under way; wait for one to end"));
  return {nullptr, [this, place = under_way_.insert(owner)](void* /*none*/) { under_way_.erase(place); }};
}

io::Task<> Archiver::write(Record checkpoint, Fd to) {
  const io::Permit place = take_place(checkpoint.owner);
  const Entry entry = co_await store_.open(checkpoint);
  const auto job = [&](const std::stop_token& stop) {
    const std::stop_callback interrupt(stop, [&] { shutdown(to.get(), SHUT_RDWR); });
    write_archive(store_.blocking(), entry, to);
  };
  const Status written = co_await workers_.run(job).result();
  if (!written.ok()) refuse(checkpoint, written.error());
}

io::Task<Entry> Archiver::read(Owner caller, Fd from) {
  const io::Permit place = take_place(caller);
  co_return co_await workers_.run([&](const std::stop_token& stop) {
    const std::stop_callback interrupt(stop, [&] { shutdown(from.get(), SHUT_RDWR); });
    return read_archive(store_.blocking(), from, jail_);
  });
}

}  // namespace sandpool::store
