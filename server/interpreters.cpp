#include "server/interpreters.h"

#include "server/checks.h"

namespace sandpool::server {
namespace {

constexpr size_t kLongestInterpreterName = 128;

void validate(const protocol::WhichInterpreter& which) {
  if (which.language && std::ranges::count(protocol::kLanguages, *which.language) == 0) {
    throw Failure(Code::bad_request,
                  cat("there is no language ", quote(*which.language), "; ",
                      suggest(*which.language, {protocol::kLanguages.begin(), protocol::kLanguages.end()})));
  }
  const std::string name = which.interpreter.value_or("python");
  if (name.empty() || name.size() > kLongestInterpreterName || printable(name) != name) {
    throw Failure(Code::bad_request, cat("the name of an interpreter or a session has 1 to ", kLongestInterpreterName,
                                         " bytes of printable UTF-8, unlike ", quote(name)));
  }
}

}  // namespace

protocol::guest::ForInterpreter for_interpreter(const sandboxes::Sandbox& sandbox, protocol::RunCode own,
                                                protocol::WhichInterpreter which) {
  validate(which);
  validate_timeout(own.timeout);
  protocol::Command defaults{{own.user}};
  sandbox.apply_defaults(defaults);
  protocol::StringMap all = own.env;
  all.insert(defaults.env.begin(), defaults.env.end());
  validate_env(all);
  return {{defaults, std::move(own.code), std::move(defaults.env), own.timeout, own.reset},
          std::move(which),
          std::move(own.env),
          std::move(own.cwd)};
}

}  // namespace sandpool::server
