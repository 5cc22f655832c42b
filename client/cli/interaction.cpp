// `sandpool forward`, `watch` and `code`.
#include <fcntl.h>

#include <charconv>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/signals.h"
#include "client/forward.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::cli {
namespace {

using protocol::Map;
using protocol::Value;

uint16_t port_number(const std::string& text, uint16_t least, std::string_view remedy) {
  uint16_t port = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), port);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size() || port < least)
    throw Failure(Code::bad_request,
                  cat(quote(text), " is not a port; give a number from ", least, " to 65535", remedy));
  return port;
}

std::string read_code() {
  std::string code(protocol::kLargestCode + 1, '\0');
  size_t size = 0;
  for (ssize_t got = 1; got > 0 && size < code.size(); size += got)
    got = check(TEMP_FAILURE_RETRY(read(STDIN_FILENO, &code[size], code.size() - size)), "cannot read the code");
  if (size == code.size())
    throw Failure(Code::too_large,
                  cat("the code has more than ", format_size(protocol::kLargestCode), "; put data in a file"));
  code.resize(size);
  return code;
}

/// Under the first name that is free, so that none is overwritten.
std::string save_result(const std::string& folder, std::string_view ending, std::string_view data) {
  make_folders(folder, 0777);
  for (size_t number = 1;; ++number) {
    std::string path = cat(folder, "/result-", number, ".", ending);
    const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file && errno == EEXIST) continue;
    write_all(check(file.get(), "cannot write", quote(path)), data, quote(path));
    return path;
  }
}

void save_images(const Value& result, const Options& options) {
  for (const Value& shown : result["results"].items()) {
    for (const char* form : {"png", "jpeg", "svg"}) {
      if (shown[form].is_nil()) continue;
      if (!options.destination.empty()) {
        warn("saved " + save_result(options.destination, form, shown[form].text()));
      } else if (!options.json) {
        warn(cat("a result is also an image (", form, "); keep those with --save DIR"));
      }
    }
  }
}

void print_result(const Value& result) {
  if (const Value& raised = result["exception"]; !raised.is_nil())
    show_output("stderr",
                raised["traceback"].text().empty() ? raised["message"].text() + "\n" : raised["traceback"].text());
  if (result["timed_out"].flag()) warn("the code reached its timeout and was interrupted");
  if (result["truncated"].flag()) warn("some results were too large, and were cut or left out");
  mention_refusals(result);
}

}  // namespace

int forward(const Options& options) {
  const uint16_t port = port_number(options.source, 1, "");
  const std::string& local = options.destination;
  const bool is_path = local.find('/') != std::string::npos;
  const uint16_t wanted = is_path || local.empty() ? 0 : port_number(local, 0, ", or a socket's path with a / in it");
  Client client = connect(options);
  client.call("processes", {{"sandbox", options.sandbox}});  // to refuse a wrong id now
  const Signals signals{SIGINT, SIGTERM, SIGHUP};
  std::signal(SIGPIPE, SIG_IGN);

  const auto [listener, own_port] =
      is_path ? std::pair(io::listen_at(local, 0600), uint16_t{0}) : listen_on_loopback(wanted);
  const std::unique_ptr<const char, void (*)(const char*)> made(is_path ? local.c_str() : nullptr,
                                                                [](const char* path) { unlink(path); });
  const std::string address = is_path ? local : cat("127.0.0.1:", own_port);
  options.json ? print_json(Map{{"address", address}}) : print_line(address);
  forward_port(client, options.sandbox, port, listener, signals.fd(),
               [](const Error& error) { print_error(error, false); });
  return 0;
}

int watch(const Options& options) {
  Client client = connect(options);
  const Value watch = client.call(
      "watch",
      in_sandbox(options.sandbox, protocol::StartWatch{{{options.user}, options.source}, options.recursive}))["watch"];
  if (!options.json) warn("watching " + quote(options.source));
  for (uint64_t shown = 0;;) {
    const Value news = client.call("changes", {{"sandbox", options.sandbox}, {"watch", watch}});
    for (const Value& change : news["changes"].items()) {
      const std::string& path = change["path"].text();
      options.json ? print_json(change)
                   : print_line(printable(cat(change["kind"].text(), " ", path, change["dir"].flag() ? "/" : "")));
      if (++shown != options.count && (path != "." || change["kind"].text() != "removed")) continue;
      client.call("unwatch", {{"sandbox", options.sandbox}, {"watch", watch}});
      return 0;
    }
  }
}

int code(const Options& options) {
  protocol::RunCodeRequest request{{{options.user, options.cwd},
                                    options.source == "-" ? read_code() : options.source,
                                    variables(options),
                                    duration(options.timeout, "--timeout"),
                                    options.reset},
                                   {!options.json}};
  request.which = options.interpreter;
  request.stream_results = request.stream;
  const auto show = [](std::string_view event, std::string_view data) {
    if (event != "result") return show_output(event, data);
    show_output("stdout", Value(protocol::decode(data))["text"].text() + "\n");
  };
  const Value result = connect(options).call("run_code", in_sandbox(options.sandbox, std::move(request)), show);
  options.json ? print_json(result) : print_result(result);
  save_images(result, options);
  return result["exception"].is_nil() && !result["timed_out"].flag() ? 0 : 1;
}

}  // namespace sandpool::cli
