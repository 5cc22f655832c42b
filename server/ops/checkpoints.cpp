// Ops that save sandboxes and bring them back.
#include <algorithm>

#include "core/text.h"
#include "server/router.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;
using protocol::Map;

constexpr size_t kLongestCheckpointName = 128;
/// With the largest labels, a page still fits in a frame.
constexpr size_t kCheckpointsPerPage = 500;

std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

}  // namespace

void validate(const protocol::TakeCheckpoint& naming) {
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

void checkpoint(Request& request, Services& services) {
  const auto arguments = request.parse<InSandbox<protocol::TakeCheckpoint>>();
  validate(arguments);
  answer_with(request, services.branching.checkpoint(request.owner(), arguments),
              [](const sandboxes::Branching::Taken& taken) {
                protocol::CheckpointInfo info = describe(taken.record);
                info.pause_us = taken.pause.count();
                return protocol::to_map(std::move(info));
              });
}

void restore(Request& request, Services& services) {
  const auto arguments = request.parse<InSandbox<protocol::Restore>>();
  answer_with(request, services.branching.restore(request.owner(), arguments),
              [id = arguments.sandbox](const std::string& isolation) {
                return Map{{"sandbox", id}, {"isolation", isolation}};
              });
}

void fork_sandbox(Request& request, Services& services) {
  const auto arguments = request.parse<InSandbox<protocol::Fork>>();
  if (arguments.count < 1 || arguments.count > protocol::kMostForks)
    throw Failure(Code::bad_request, cat("field 'count' must be from 1 to ", protocol::kMostForks));
  answer_with(request, services.branching.fork(request.owner(), arguments),
              [&services, weak = request.weak_from_this()](const protocol::Forked& forked) {
                if (const auto request = weak.lock(); !request || request->ended()) {
                  for (const std::string& id : forked.sandboxes)
                    services.leases.end(id, "ended, as its fork's caller had gone");
                }
                return protocol::to_map(forked);
              });
}

void pause_sandbox(Request& request, Services& services) {
  answer_with(request, services.parking.pause(request.owner(), request.parse<InSandbox<protocol::Empty>>().sandbox),
              [](bool saved) {
                return Map{{"saved", saved}, {"why_not", saved ? protocol::Value() : "it is not detached"}};
              });
}

void resume_sandbox(Request& request, Services& services) {
  const auto arguments = request.parse<InSandbox<protocol::Resume>>();
  answer_with(request, services.parking.wake(request.owner(), arguments.sandbox, protocol::Resume(arguments)));
}

void list_checkpoints(Request& request, Services& services) {
  const auto wanted = request.parse<protocol::ListCheckpoints>();
  protocol::CheckpointList list;
  for (const store::Record* record : services.shelf.list(store::kCheckpoint, &request.owner())) {
    if (wanted.created_after_ms >= record->created_ms || wanted.sandbox.value_or(record->sandbox) != record->sandbox ||
        !std::ranges::includes(record->labels, wanted.labels))
      continue;
    list.more = list.checkpoints.size() == kCheckpointsPerPage;
    if (list.more) break;
    list.checkpoints.push_back(describe(*record));
  }
  request.reply(protocol::to_map(std::move(list)));
}

void delete_checkpoint(Request& request, Services& services) {
  answer_with(request, services.branching.remove(request.owner(), request.parse<protocol::OfCheckpoint>().checkpoint));
}

void promote(Request& request, Services& services) {
  const auto arguments = request.parse<protocol::Promote>();
  templates::require_template_name(arguments.template_name);
  answer_with(request, services.promotions.promote(request.owner(), arguments), [](const store::Record& record) {
    return Map{{"template", record.name}, {"warm", record.warm}, {"max", record.max}, {"isolation", record.isolation}};
  });
}

void delete_template(Request& request, Services& services) {
  answer_with(request,
              services.promotions.remove(request.owner(), request.parse<protocol::OfTemplate>().template_name));
}

}  // namespace sandpool::server
