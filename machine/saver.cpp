#include "machine/saver.h"

namespace sandpool::machine {

void Saver::require_room(Purpose purpose) {
  if (purpose != Purpose::rescue) disk_.require_room("the sandbox was not saved");
}

io::Task<Saver::Saved> Saver::save(std::shared_ptr<Machine> machine, Options options) {
  const std::string parent = store_.if_kept(options.parent);
  const io::Permit permit = co_await permits_.acquire(options.owner);
  require_room(options.purpose);

  std::unique_ptr<store::ManifestWriter> writer;
  store::Hardware hardware;
  Saved saved;
  Status read = kOk;
  try {
    co_await workers_.run([&] {
      const Origin& origin = *machine->origin();
      const store::Pin base = origin.manifest ? origin.manifest : store_.blocking().base(origin.base);
      hardware = base->hardware;
      writer = begin_manifest(base, parent, options.purpose);
      if (machine->workspace()) writer->share_file(store::kWorkspaceRole, machine->workspace());
    });
    saved.pause = co_await read_guest(*machine, options.paused, *writer);
  } catch (const Failure& failure) {
    read = failure.error();
  }
  // Even after a failure, as the writer then removes what it wrote.
  co_await workers_.run([&, needs_trial = machine->save_needs_trial()] {
    const std::unique_ptr<store::ManifestWriter> ends_here = std::move(writer);
    read.value();
    saved.manifest = ends_here->finish(hardware);
    saved.failed_trial = needs_trial && !passes_trial(saved.manifest, options.purpose);
  });
  co_return saved;
}

// On a worker.
std::unique_ptr<store::ManifestWriter> Saver::begin_manifest(const store::Pin& base, const std::string& parent,
                                                             Purpose purpose) {
  store::Store& store = store_.blocking();
  store::Pin parents_pages;
  try {
    if (!parent.empty()) parents_pages = store.open(parent).manifest;
  } catch (const Failure&) {
    // It would only have saved space.
  }
  return std::make_unique<store::ManifestWriter>(store, purpose, base, parents_pages);
}

// Gives how long the guest waited.
io::Task<std::chrono::microseconds> Saver::read_guest(Machine& machine, bool paused, store::ManifestWriter& writer) {
  if (!paused) co_await machine.sync();
  machine.require_live();
  const store::PartReader read_ahead = machine.vmm().read_ahead();
  co_await workers_.run([&] { read_ahead(writer); });

  const TimePoint start = Clock::now();
  Status read = co_await read_while_frozen(machine, paused, writer).result();
  if (!paused) co_await machine.resume();
  if (!read.ok() && read.error().message.find("o space left on device") != std::string::npos)  // in a VMM's words
    throw Failure(Code::no_space, read.error().message);
  read.value();
  co_return std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);
}

io::Task<> Saver::read_while_frozen(Machine& machine, bool paused, store::ManifestWriter& writer) {
  if (!paused) co_await machine.hold_processes();
  const store::PartReader read_rest = co_await machine.freeze();
  // A copy's guest may read on from the lane before it learns that it is a copy.
  const Fd lane = machine.agent()->lane_in_use();
  co_await workers_.run([&] {
    read_rest(writer);
    lane ? store::read_file(writer, store::kLaneFile, lane) : writer.drop(store::kLaneFile);
  });
  machine.require_live();
}

// On a worker. A trial can fail for want of room too, so a sandbox that is about to end is saved regardless.
bool Saver::passes_trial(const store::Pin& manifest, Purpose purpose) {
  try {
    loader_.try_out(manifest);
    return true;
  } catch (const Failure& failure) {
    if (purpose != Purpose::rescue) throw;
    return failure.error().code != Code::conflict;
  }
}

}  // namespace sandpool::machine
