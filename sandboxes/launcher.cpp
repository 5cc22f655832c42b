#include "sandboxes/launcher.h"

#include "core/text.h"

namespace sandpool::sandboxes {

io::Future<std::vector<pool::Pool::Grant>> Launcher::rooms(pool::WaiterId waiter, const store::Entry& entry,
                                                           std::optional<Millis> wait, pool::Placement rooms) {
  rooms.charge = entry.manifest->hardware.memory + pool::Pool::kMemoryAllowance;
  const store::Record& record = entry.record;
  const io::Promise<std::vector<pool::Pool::Grant>> reserved(loop_);
  pool_.reserve(pool_.home_of(record.owner, record.template_name), record.owner, waiter, wait, rooms,
                reserved.callback());
  return reserved.future();
}

io::Future<pool::Pool::Grant> Launcher::start(pool::Pool::Grant room, std::string id,
                                              std::shared_ptr<const TemplateConfig> settings,
                                              templates::LoadedSnapshot from, std::optional<std::string> stored,
                                              machine::Memory memory) {
  io::Gate::Permit turn = co_await turns_.enter();
  io::Timer end_of_turn(loop_);
  end_of_turn.after(kLongestTurn, [&turn] { turn.reset(); });
  const io::Promise<pool::Pool::Grant> started(loop_);
  pool_.start_in(std::move(room), id, settings, from, memory, started.callback());
  try {
    co_return co_await started.future();
  } catch (const Failure& failure) {
    if (failure.error().code != Code::sandbox_lost) throw;
    const std::string title = stored.value_or("a copy");
    pool_.disk().require_room(title + " did not start");
    throw Failure(Code::unavailable, cat(title, " did not start: ", failure.what(), "; try again",
                                         stored ? ", or boot its disk with `from_disk` (--from-disk)" : ""));
  }
}

}  // namespace sandpool::sandboxes
