// Errors with the stable codes that clients see, as values and as exceptions.
#pragma once

#include <cerrno>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

namespace sandpool {

enum class Code {
  bad_request,
  not_found,
  overloaded,
  timeout,
  sandbox_lost,
  unsupported,
  cancelled,
  conflict,
  too_large,
  permission_denied,
  no_space,
  io_error,
  template_failed,
  shutting_down,
  dependency_failed,
  unavailable,
  interrupted,
  corrupt,
  incompatible,
  quota_exceeded,
  internal,
};

std::string_view code_name(Code code);
/// A name that this version does not know is `internal`.
Code code_from_name(std::string_view name);

struct Error {
  Code code = Code::internal;
  std::string message;
  std::string errno_name{};                ///< Such as "ENOENT", where a system call failed.
  std::optional<bool> may_have_started{};  ///< Set on the errors of ops that run a command.
};

std::string errno_text(int number);
/// "`what`: No such file or directory", with the code that fits `number`.
Error errno_error(std::string_view what, int number);

class Failure : public std::exception {
 public:
  explicit Failure(Error error) : error_(std::move(error)) {}
  Failure(Code code, std::string message) : error_{code, std::move(message)} {}
  const char* what() const noexcept override { return error_.message.c_str(); }
  const Error& error() const { return error_; }

 private:
  Error error_;
};

/// A Failure's own error. Any other exception is `internal`, unless it says that the host has run out of something.
Error to_error(const std::exception& exception);

/// Returns a system call's result, or throws if it is negative. The message is `what`, then `subject`.
template <class T>
T check(T result, std::string_view what, std::string_view subject = {}) {
  if (result >= 0) return result;
  const int number = errno;
  throw Failure(
      errno_error(subject.empty() ? std::string(what) : std::string(what).append(" ").append(subject), number));
}

/// A value or an error.
template <class T>
class Result {
 public:
  Result(T value) : state_(std::move(value)) {}
  Result(Error error) : state_(std::move(error)) {}
  bool ok() const { return state_.index() == 0; }
  const Error& error() const { return std::get<1>(state_); }
  /// Throws the error if there is one.
  T& value() {
    if (!ok()) throw Failure(error());
    return std::get<0>(state_);
  }

 private:
  std::variant<T, Error> state_;
};

using Status = Result<std::monostate>;
inline constexpr std::monostate kOk{};

}  // namespace sandpool
