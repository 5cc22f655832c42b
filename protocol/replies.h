// The envelopes of requests, replies and events, which clients and the guest share.
#pragma once

#include "core/error.h"
#include "protocol/fields.h"

namespace sandpool::protocol {

Map request_frame(uint64_t id, std::string_view op, Map arguments);
Map result_frame(uint64_t id, Value result);
Map error_frame(std::optional<uint64_t> id, const Error& error);
Map event_frame(uint64_t id, std::string_view event, std::string data);

Value error_value(const Error& error);

/// An event if `event` is set, otherwise the last frame of a request.
struct Reply {
  std::optional<uint64_t> id;
  std::string event;
  Bytes data;
  uint64_t bytes = 0;
  std::optional<uint64_t> slot;  ///< From a guest: the data is in this slot of its lane.
  Result<Value> outcome = Value();
};

/// Throws Failure if the frame is neither.
Reply parse_reply(Map frame);

}  // namespace sandpool::protocol
