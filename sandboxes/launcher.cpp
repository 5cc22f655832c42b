#include "sandboxes/launcher.h"

#include "core/text.h"

namespace sandpool::pool {

io::Future<std::vector<Pool::Grant>> Starter::rooms(WaiterId waiter, const store::Entry& entry,
                                                    std::optional<Millis> wait, Rooms rooms) {
  rooms.charge = entry.manifest->hardware.memory + Pool::kMemoryAllowance;
  const store::Record& record = entry.record;
  const io::Promise<std::vector<Pool::Grant>> reserved(loop_);
  pool_.reserve(pool_.home_of(record.owner, record.template_name), record.owner, waiter, wait, rooms,
                reserved.callback());
  return reserved.future();
}

io::Future<Pool::Grant> Starter::start(Pool::Grant room, std::string id, std::shared_ptr<const TemplateConfig> settings,
                                       Template from, std::optional<std::string> stored, Memory memory) {
  io::Gate::Permit turn = co_await turns_.enter();
  io::Timer end_of_turn(loop_);
  end_of_turn.after(kLongestTurn, [&turn] { turn.reset(); });
  const io::Promise<Pool::Grant> started(loop_);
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

}  // namespace sandpool::pool
