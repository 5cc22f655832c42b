// The handlers of protocol/ops/checkpoints.h.
#include <algorithm>

#include "core/text.h"
#include "server/checks.h"
#include "server/ops/handlers.h"
#include "server/socket_pumps.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;

constexpr size_t kLongestCheckpointName = 128;
/// With the largest labels, a page still fits in a frame.
constexpr size_t kCheckpointsPerPage = 500;

void validate_naming(const protocol::TakeCheckpoint& naming) {
  validate_labels(naming.labels);
  const std::string name = naming.name.value_or("none");
  if (!name.empty() && name.size() <= kLongestCheckpointName && printable(name) == name && !name.starts_with("cp-"))
    return;
  throw Failure(Code::bad_request, cat("the name ", quote(name), " will not do; give 1 to ", kLongestCheckpointName,
                                       " bytes of printable UTF-8 that do not start with 'cp-', as ids do"));
}

protocol::CheckpointInfo describe(const store::Record& record) {
  return {record.id,         unless_empty(record.name),
          record.labels,     unless_empty(record.parent),
          record.sandbox,    record.template_name,
          record.backend,    record.isolation,
          record.created_ms, record.bytes};
}

io::Task<protocol::CheckpointInfo> checkpoint(Request& request, InSandbox<protocol::TakeCheckpoint> naming) {
  validate_naming(naming);
  const sandboxes::Sandbox::Checkpoint taken = co_await request.sandbox()->checkpoint(naming);
  protocol::CheckpointInfo info = describe(taken.record);
  info.pause_us = taken.pause.count();
  co_return info;
}

io::Task<protocol::Restored> restore(Request& request, InSandbox<protocol::Restore> arguments) {
  co_await request.sandbox()->restore(arguments);
  co_return protocol::Restored{arguments.sandbox, request.sandbox()->info().isolation};
}

io::Task<protocol::Forked> fork_sandbox(Request& request, InSandbox<protocol::Fork> arguments,
                                        sandboxes::Sandboxes& sandboxes) {
  if (arguments.count < 1 || arguments.count > protocol::kMostForks)
    throw Failure(Code::bad_request, cat("field 'count' must be from 1 to ", protocol::kMostForks));
  const auto copies = co_await sandboxes.fork(request.sandbox(), arguments);
  protocol::Forked forked{.isolation = copies.front()->info().isolation};
  for (const sandboxes::Sandboxes::Handle& copy : copies) {
    forked.sandboxes.push_back(copy->id());
    if (request.ended()) copy->end("ended, as its fork's caller had gone");
  }
  co_return forked;
}

io::Task<protocol::Paused> pause_sandbox(Request& request, InSandbox<protocol::Empty> /*arguments*/) {
  const bool saved = co_await request.sandbox()->pause();
  co_return protocol::Paused{saved, unless_empty(saved ? "" : "it is not detached")};
}

io::Task<> resume_sandbox(Request& request, const InSandbox<protocol::Resume>& arguments) {
  return request.sandbox()->wake(arguments);
}

protocol::CheckpointList list_checkpoints(Request& request, const protocol::ListCheckpoints& wanted,
                                          const store::AsyncStore& store) {
  protocol::CheckpointList list;
  for (const store::Record* record : store.list(store::kCheckpoint, &request.owner())) {
    if (wanted.created_after_ms >= record->created_ms || wanted.sandbox.value_or(record->sandbox) != record->sandbox ||
        !std::ranges::includes(record->labels, wanted.labels))
      continue;
    list.more = list.checkpoints.size() == kCheckpointsPerPage;
    if (list.more) break;
    list.checkpoints.push_back(describe(*record));
  }
  return list;
}

io::Task<> label_checkpoint(Request& request, protocol::LabelCheckpoint change, store::AsyncStore& store) {
  const store::Record& record = store.find(request.owner(), store::kCheckpoint, change.checkpoint);
  return store.set_labels(record.id, changed_labels(record.labels, std::move(change)));
}

io::Task<> delete_checkpoint(Request& request, const protocol::OfCheckpoint& arguments, sandboxes::Sandboxes& sandboxes,
                             store::AsyncStore& store, machine::Loader& loader) {
  const store::Record record = store.find(request.owner(), store::kCheckpoint, arguments.checkpoint);
  sandboxes.on_checkpoint_deleted(record);
  loader.forget(record.id);
  return store.erase(record.id);
}

io::Task<protocol::Transferred> export_checkpoint(Request& request, protocol::OfCheckpoint arguments,
                                                  const store::AsyncStore& store, store::Archiver& archiver) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the checkpoint may be deleted meanwhile
  const store::Record record = store.find(request.owner(), store::kCheckpoint, arguments.checkpoint);
  request.open_input({}, false);
  OutputPump pump(request);
  co_await archiver.write(record, pump.take_socket());
  const uint64_t size = co_await pump.finish();
  co_return protocol::Transferred{size};
}

io::Task<protocol::CheckpointInfo> import_checkpoint(Request& request, protocol::Import arguments,
                                                     store::AsyncStore& store, store::Archiver& archiver) {
  validate_naming(arguments);
  if (arguments.for_tenant) validate_tenant(*arguments.for_tenant);
  const Owner owner{request.owner().uid, arguments.for_tenant.value_or("")};
  store.require_room(owner, store::kCheckpoint, arguments.name.value_or(""));
  request.open_input(std::move(arguments.data.data), arguments.stream);
  InputPump pump(request, InputPump::Cancel::until_input_ends);
  store::Entry entry = co_await archiver.read(request.owner(), pump.take_socket());

  store::Record& record = entry.record;
  if (!arguments.name) arguments.name = unless_empty(record.name);
  arguments.labels.merge(record.labels);
  validate_naming(arguments);
  record.id = new_checkpoint_id();
  record.kind = store::kCheckpoint;
  record.owner = owner;
  record.name = arguments.name.value_or("");
  record.labels = arguments.labels;
  record.bytes = entry.manifest->added_bytes;
  record = co_await store.put(record, entry.manifest);
  co_return describe(record);
}

}  // namespace

void add_checkpoint_ops(Router& router, sandboxes::Sandboxes& sandboxes, store::AsyncStore& store,
                        machine::Loader& loader, store::Archiver& archiver) {
  router.add<"checkpoint">(checkpoint);
  router.add<"restore">(restore);
  router.add<"fork">(fork_sandbox, sandboxes);
  router.add<"pause">(pause_sandbox);
  router.add<"resume">(resume_sandbox);
  router.add<"list_checkpoints">(list_checkpoints, store);
  router.add<"label_checkpoint">(label_checkpoint, store);
  router.add<"delete_checkpoint">(delete_checkpoint, sandboxes, store, loader);
  router.add<"export_checkpoint">(export_checkpoint, store, archiver);
  router.add<"import_checkpoint">(import_checkpoint, store, archiver);
}

}  // namespace sandpool::server
