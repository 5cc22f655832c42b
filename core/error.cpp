#include "core/error.h"

#include <array>
#include <cstring>
#include <system_error>

#include "core/text.h"

namespace sandpool {
namespace {

constexpr std::array<std::string_view, static_cast<size_t>(Code::internal) + 1> kNames{
    "bad_request",     "not_found",      "overloaded",        "timeout",           "sandbox_lost", "unsupported",
    "cancelled",       "conflict",       "too_large",         "permission_denied", "no_space",     "io_error",
    "template_failed", "shutting_down",  "dependency_failed", "unavailable",       "interrupted",  "corrupt",
    "incompatible",    "quota_exceeded", "internal"};

Code code_for(int number) {
  switch (number) {
    case ENOENT:
    case ESRCH:
      return Code::not_found;
    case EACCES:
    case EPERM:
    case EROFS:
      return Code::permission_denied;
    case ENOSPC:
    case EDQUOT:
      return Code::no_space;
    case EEXIST:
    case ENOTEMPTY:
    case EBUSY:
    case EPIPE:
      return Code::conflict;
    case EISDIR:
    case ENOTDIR:
    case EINVAL:
    case ENAMETOOLONG:
    case ELOOP:
      return Code::bad_request;
    case E2BIG:
    case EFBIG:
      return Code::too_large;
    case EAGAIN:
    case ENOMEM:
    case EMFILE:
    case ENFILE:
      return Code::overloaded;
    default:
      return Code::io_error;
  }
}

}  // namespace

std::string_view code_name(Code code) { return kNames.at(static_cast<size_t>(code)); }

Code code_from_name(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<Code>(i);
  }
  return Code::internal;
}

std::string errno_text(int number) {
  const char* text = strerrordesc_np(number);
  return text != nullptr ? text : cat("error ", number);
}

Error errno_error(std::string_view what, int number) {
  const char* name = strerrorname_np(number);
  return {code_for(number), cat(what, ": ", errno_text(number)), name != nullptr ? name : ""};
}

Error to_error(const std::exception& exception) {
  if (const auto* failure = dynamic_cast<const Failure*>(&exception)) return failure->error();
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr)
    return {Code::overloaded, "there is no memory left for this; try again later, or with less data at a time"};
  if (const auto* system = dynamic_cast<const std::system_error*>(&exception)) {
    // As from std::filesystem. A host that has run out of something is no fault in sandpool.
    const std::error_condition cause = system->code().default_error_condition();
    const Code code = cause.category() == std::generic_category() ? code_for(cause.value()) : Code::internal;
    if (code == Code::overloaded || code == Code::no_space) return {code, exception.what()};
  }
  return {Code::internal, exception.what()};
}

}  // namespace sandpool
