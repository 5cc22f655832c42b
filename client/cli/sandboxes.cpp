// The commands that look at sandboxes and end them: `ls`, `ps`, `inspect`, `logs`, `kill` and `release`.
#include <algorithm>
#include <csignal>
#include <cstring>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

using protocol::Map;
using protocol::Value;

std::string age(const Value& milliseconds) { return format_duration(Millis(milliseconds.number())); }

std::string show_size(const Value& sandbox) {
  if (sandbox["memory"].is_nil()) return "-";
  return cat(sandbox["vcpus"].number(), " vCPU, ", format_size(sandbox["memory"].number()), ", ",
             format_size(sandbox["disk"].number()), " disk");
}

Value labelled(Client& client, const Options& options) {
  return client.call("list", protocol::to_map(protocol::List{labels(options)}));
}

std::vector<protocol::ListedProcess> processes_in(Client& client, const std::string& sandbox) {
  return protocol::from_result<protocol::ProcessList>(client.call("processes", {{"sandbox", sandbox}})).processes;
}

int list_processes(const Options& options) {
  Client client = connect(options);
  const std::vector<protocol::ListedProcess> all = processes_in(client, options.sandbox);
  std::vector<std::vector<std::string>> rows{{"PROCESS", "PID", "STATE", "COMMAND"}};
  for (const protocol::ListedProcess& one : all) {
    if (options.quiet) print_line(printable(one.process));
    rows.push_back({one.process, cat(one.pid), one.exit_code ? cat("exited with ", *one.exit_code) : "running",
                    join(one.argv, " ").substr(0, 200)});
  }
  if (!options.quiet) options.json ? print_json(protocol::to_map(protocol::ProcessList{all})) : print_table(rows);
  return 0;
}

bool is_number(std::string_view text) { return !text.empty() && text.find_first_not_of("0123456789") == text.npos; }

bool names_process(std::string_view word) { return is_number(word.substr(word.starts_with("p-") ? 2 : 0)); }

/// `ps` shows both a process's id and its PID, so either is taken.
std::string process_id(Client& client, const std::string& sandbox, const std::string& word) {
  if (!is_number(word)) return word;
  for (const protocol::ListedProcess& one : processes_in(client, sandbox)) {
    if (cat(one.pid) == word) return one.process;
  }
  throw Failure(Code::not_found, cat("no background process has the PID ", word, "; see `sandpool ps SANDBOX`"));
}

uint64_t signal_number(std::string name) {
  if (is_number(name) && name.size() <= 2) return std::stoul(name);
  name = in_upper_case(name);
  for (int number = 1; number < NSIG; ++number) {
    const char* known = sigabbrev_np(number);
    if (known != nullptr && (name == known || name == cat("SIG", known))) return number;
  }
  throw Failure(Code::bad_request, cat("there is no signal ", quote(name), "; give a number, or a name such as TERM"));
}

}  // namespace

int list(const Options& options) {
  if (!options.sandbox.empty()) return list_processes(options);
  Client client = connect(options);
  const Value result = labelled(client, options);
  std::vector<std::vector<std::string>> rows{{"SANDBOX", "TEMPLATE", "ISOLATION", "STATE", "AGE", "TTL", "CPU",
                                              "CPU TIME", "MEMORY", "SIZE", "DETACHED", "NAME", "LABELS"}};
  for (const Value& one : result["sandboxes"].items()) {
    if (options.quiet) print_line(one["sandbox"].text());
    protocol::StringMap tags;
    for (const auto& [name, value] : one["labels"].entries()) tags[name] = value.text();
    std::string state = one["on_disk"].flag() ? "on disk" : one["state"].text();
    if (!one["reclaim_ms"].is_nil()) state += cat(", ends in ", age(one["reclaim_ms"]), " unless reclaimed");
    rows.push_back({one["sandbox"].text(), one["template"].text(), one["isolation"].text(), state, age(one["age_ms"]),
                    age(one["ttl_ms"]), cat(one["cpu_percent"].number(), "%"), age(one["cpu_ms"]),
                    format_size(one["memory_bytes"].number()), show_size(one), one["detached"].flag() ? "yes" : "no",
                    one["name"].is_nil() ? "-" : one["name"].text(), show_labels(tags)});
  }
  if (!options.quiet) options.json ? print_json(result) : print_table(rows);
  return 0;
}

int list_for_completion(const Options& options) {
  Client client = connect_if_running(options);
  client.set_timeout(std::chrono::seconds(1));
  const Value result = labelled(client, options);
  for (const Value& one : result["sandboxes"].items())
    print_line(one[one["name"].is_nil() ? "sandbox" : "name"].text());
  return 0;
}

int inspect(const Options& options) {
  Client client = connect(options);
  Map all = client.call("list", {{"sandbox", options.sandbox}})["sandboxes"].items().at(0).entries();
  const Value info = all;
  for (const char* op : {"processes", "interpreters"}) {
    try {
      const bool would_wake = info["state"].text() != "running";
      all.emplace_back(op, would_wake ? Value() : client.call(op, {{"sandbox", info["sandbox"]}})[op]);
    } catch (const Failure& failure) {
      if (failure.error().code != Code::unsupported) throw;
      all.emplace_back(op, Value());
    }
  }
  print_json(all, !options.json);
  return 0;
}

int logs(const Options& options) {
  Client client = connect(options);
  std::vector<std::string> wanted = options.targets;
  for (std::string& word : wanted) word = process_id(client, options.sandbox, word);
  if (wanted.empty()) {
    for (const protocol::ListedProcess& one : processes_in(client, options.sandbox)) wanted.push_back(one.process);
  }
  if (wanted.empty() && !options.json)
    warn("the sandbox has no background process; start one with `sandpool exec --detach`");
  std::string shown_last;
  std::vector<Client::RequestId> requests;
  for (const std::string& process : wanted) {
    const auto show = [&, process](std::string_view event, std::string_view data) {
      if (wanted.size() > 1 && std::exchange(shown_last, process) != process) warn("from " + process + ":");
      show_output(event, data);
    };
    Map arguments{{"sandbox", options.sandbox}, {"process", process}};
    if (!options.watch) arguments.emplace_back("stream", !options.json);
    requests.push_back(client.submit(options.watch ? "attach" : "logs", std::move(arguments), show));
    if (!options.watch) client.wait_until([&] { return client.done(requests.back()); });
  }
  Map results;
  for (size_t i = 0; i < wanted.size(); ++i) results.emplace_back(wanted[i], client.wait(requests[i]));
  if (options.json) print_json(results);
  return 0;
}

int kill_target(const Options& options) {
  const std::vector<std::string>& words = options.targets;
  if (words.size() < 2 || !std::any_of(words.begin() + 1, words.end(), names_process)) {
    if (!options.signal) return release(options);
    throw Failure(Code::bad_request, "--signal is for a process; give its id from `sandpool ps SANDBOX` last");
  }
  const uint64_t number = signal_number(options.signal.value_or("KILL"));
  Client client = connect(options);
  for (const std::string& process : std::span(words).subspan(1))
    client.call("signal", in_sandbox(words[0], protocol::Signal{process_id(client, words[0], process), number}));
  if (options.json) print_json(Map());
  return 0;
}

int release(const Options& options) {
  if (options.all != options.targets.empty() || (!options.all && !options.labels.empty()))
    throw Failure(Code::bad_request, "name the sandboxes to release, or else give --all, which --label can narrow");
  Options chosen = options;
  if (options.all) {
    Client client = connect(options);
    const Value found = labelled(client, options);
    for (const Value& one : found["sandboxes"].items()) chosen.targets.push_back(one["sandbox"].text());
  }
  return for_each_target(chosen, "release", "sandbox", "released");
}

}  // namespace sandpool::cli
