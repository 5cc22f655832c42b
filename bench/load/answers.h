// Contents that differ for each request, and the checks that an answer is the right one.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "protocol/value.h"

namespace sandpool::load {

/// A request's failure. Its code is the daemon's, or one of the load generator's own.
struct Fault : std::runtime_error {
  Fault(std::string_view name, const std::string& message, bool replied = false)
      : std::runtime_error(message), code(name), replied(replied) {}
  std::string code;
  bool replied;  ///< It is the error in a reply.
};

/// Different inputs give different outputs.
uint64_t mix(uint64_t word);
/// Any part of the endless bytes that belong to `key`, so that no file need be held whole.
std::string contents(uint64_t key, uint64_t offset, size_t size);
std::string token(uint64_t key);

// These throw Fault.
void expect(std::string_view what, std::string_view got, std::string_view wanted);
void expect(std::string_view what, uint64_t got, uint64_t wanted);
void expect_exit(const protocol::Value& result, uint64_t code, std::string_view out, std::string_view err);

/// What `action` throws, if anything.
std::optional<Fault> fault_of(const std::function<void()>& action);

}  // namespace sandpool::load
