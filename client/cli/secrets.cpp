// `sandpool secret add`, `ls` and `rm`.
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/text.h"
#include "protocol/ops/secrets.h"

namespace sandpool::cli {
namespace {

/// Without what an editor or `echo` puts round it.
std::string read_secret_value() {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread
  const char* typed = isatty(STDIN_FILENO) == 1 ? getpass("The secret's value: ") : nullptr;
  const std::string text = typed != nullptr ? typed : read_rest(STDIN_FILENO, "stdin");
  return std::string(trim(std::string_view(text).substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0)));
}

}  // namespace

int add_secret(const Options& options) {
  if (!options.targets.empty() || options.name.value().find('=') != std::string::npos) {
    throw Failure(Code::bad_request,
                  "a secret's value comes on stdin, as others can see a command line; use "
                  "`printenv NAME | sandpool secret add NAME --host HOST`");
  }
  const protocol::AddSecret secret{{options.name.value()}, {read_secret_value()}, options.hosts};
  const protocol::Value added = connect(options).call("add_secret", protocol::to_map(secret));
  options.json ? print_json(added) : print_line(added["secret"].text());
  return 0;
}

int list_secrets(const Options& options) {
  const protocol::Value listed = connect(options).call("list_secrets");
  std::vector<std::vector<std::string>> rows{{"SECRET", "HOSTS", "AGE"}};
  for (const protocol::SecretInfo& one : protocol::from_result<protocol::SecretList>(listed).secrets)
    rows.push_back({one.secret, join(one.hosts, ","),
                    format_duration(std::max(wall_clock() - Millis(one.changed_ms), Millis(0)))});
  options.json ? print_json(listed) : print_table(rows);
  return 0;
}

int remove_secrets(const Options& options) { return for_each_target(options, "delete_secret", "secret", "deleted"); }

}  // namespace sandpool::cli
