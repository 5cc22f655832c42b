// The ops on interpreters and sessions, and the table that finds one by its user and its name.
#include "guest/ops.h"

#include <algorithm>

#include "core/paths.h"
#include "core/text.h"
#include "guest/interpreters/repl.h"
#include "guest/interpreters/shell.h"

namespace sandpool::guest {
namespace {

using Request = Interpreter::Request;

class Interpreters {
 public:
  static constexpr size_t kMost = 64;

  struct Entry {
    std::string name;
    std::string language;
    User user;
    protocol::StringMap env;
    std::optional<std::string> cwd;
    std::shared_ptr<Interpreter> interpreter;

    Request completed(Request request) const {
      for (const auto& [variable, value] : env) request.env[variable] = value;
      if (cwd) request.cwd = resolve_path(request.cwd.value_or(""), *cwd);
      return request;
    }

    protocol::InterpreterInfo info() const {
      const Process* process = interpreter->process();
      return {name,
              language,
              user.name,
              process != nullptr ? std::optional<uint64_t>(process->shown_pid()) : std::nullopt,
              interpreter->busy(),
              cwd};
    }
  };

  explicit Interpreters(ProcessTable& process_table) : process_table_(process_table) {}

  /// Makes it if it is missing. A new one keeps the request's own surroundings if `keeps_surroundings`.
  Entry& get(const Request& request, bool keeps_surroundings = false) {
    const protocol::WhichInterpreter& which = request.which;
    const std::string name = which.interpreter.value_or(which.language.value_or("python"));
    const bool is_language = std::ranges::count(protocol::kLanguages, name) > 0;
    const User user = find_user(request.user);
    const auto found = position(user, name);
    const std::string language = found != all_.end() ? found->language
                                 : is_language       ? name
                                                     : which.language.value_or("python");
    if (which.language.value_or(language) != language)
      throw Failure(Code::conflict, cat("the interpreter ", quote(name), " is for ", language, "; use another name"));
    for (const Entry& other : all_) {
      if (other.user.uid != user.uid || other.name != name) with_repl(other, &Repl::on_files_may_change);
    }
    return found != all_.end() ? *found : add({name, language, user}, keeps_surroundings ? request : Request());
  }

  Entry& find(const protocol::OfInterpreter& which) {
    const User user = find_user(which.user);
    if (const auto found = position(user, which.interpreter); found != all_.end()) return *found;
    throw Failure(Code::not_found, cat("the user ", user.name, " has no interpreter or session ",
                                       quote(which.interpreter), " in this sandbox; start it, or list them"));
  }

  void remove(const protocol::OfInterpreter& which) {
    const Entry& entry = find(which);
    entry.interpreter->close();
    all_.remove_if([&](const Entry& one) { return &one == &entry; });
  }

  const std::list<Entry>& all() const { return all_; }

  static void with_repl(const Entry& entry, void (Repl::*action)()) {
    if (auto* repl = dynamic_cast<Repl*>(entry.interpreter.get())) (repl->*action)();
  }

 private:
  std::list<Entry>::iterator position(const User& user, const std::string& name) {
    return std::ranges::find_if(all_, [&](const Entry& one) { return one.user.uid == user.uid && one.name == name; });
  }

  Entry& add(Entry entry, const Request& surroundings) {
    if (all_.size() == kMost)
      throw Failure(Code::overloaded, cat("the sandbox has ", kMost, " interpreters and sessions; remove one first"));
    entry.env = surroundings.own_env;
    entry.cwd = surroundings.own_cwd;
    if (entry.language == "bash") {
      entry.interpreter = std::make_shared<Shell>(process_table_);
    } else {
      entry.interpreter = std::make_shared<Repl>(process_table_, entry.language == "python" ? kPython : kJavascript);
    }
    return all_.emplace_back(std::move(entry));
  }

  ProcessTable& process_table_;
  std::list<Entry> all_;
};

void add_running_ops(Calls& calls, Interpreters& table) {
  const auto run_code = [&table](Call::Id id, Request request) {
    const Interpreters::Entry& entry = table.get(request);
    return entry.interpreter->run_code(id, entry.completed(std::move(request)));
  };
  calls.open_with<Request>("run_code_in", run_code);
  calls.open_with<protocol::RunCode>(
      "run_code", [run_code](Call::Id id, protocol::RunCode code) { return run_code(id, {std::move(code)}); });
  calls.open_with<protocol::RunCode>("rehearse_code", [&table](Call::Id id, protocol::RunCode code) {
    const Request request{std::move(code)};
    return dynamic_cast<Repl&>(*table.get(request).interpreter).rehearse(id, request);
  });
  calls.open_with<Request>("exec_in_session", [&table](Call::Id id, Request request) {
    table.find({request.which.interpreter.value_or(""), request.user});
    const Interpreters::Entry& entry = table.get(request);
    return dynamic_cast<Shell&>(*entry.interpreter).run_command(id, entry.completed(std::move(request)));
  });
}

}  // namespace

void add_interpreter_ops(Calls& calls, ProcessTable& process_table) {
  static Interpreters table(process_table);
  add_running_ops(calls, table);
  calls.answer<Request>("start_interpreter", [](const Request& request) { return table.get(request, true).info(); });
  calls.answer<protocol::Empty>("interpreters", [](protocol::Empty /*none*/) {
    protocol::InterpreterList list;
    for (const Interpreters::Entry& entry : table.all()) {
      const auto* repl = dynamic_cast<const Repl*>(entry.interpreter.get());
      if (repl == nullptr || !repl->has_only_rehearsed()) list.interpreters.push_back(entry.info());
    }
    return list;
  });
  calls.answer<protocol::OfInterpreter>("restart_interpreter", [](const protocol::OfInterpreter& which) {
    table.find(which).interpreter->restart();
    return protocol::Empty{};
  });
  calls.answer<protocol::OfInterpreter>("remove_interpreter", [](const protocol::OfInterpreter& which) {
    table.remove(which);
    return protocol::Empty{};
  });
  calls.on_op = [](std::string_view op) {
    static constexpr std::array kChangeNoFile{"run_code",
                                              "run_code_in",
                                              "rehearse_code",
                                              "init",
                                              "set_clock",
                                              "ping",
                                              "rest",
                                              "sync",
                                              "rolled_back",
                                              "hold_processes",
                                              "network",
                                              "credit",
                                              "data",
                                              "eof",
                                              "cancel",
                                              "stat",
                                              "list_dir",
                                              "read_file",
                                              "take_processes_back",
                                              "interpreters"};
    for (const Interpreters::Entry& entry : table.all()) {
      if (std::ranges::count(kChangeNoFile, op) == 0) Interpreters::with_repl(entry, &Repl::on_files_may_change);
      if (op == "sync") Interpreters::with_repl(entry, &Repl::end_stale_standby);  // or a checkpoint would save it
    }
  };
  calls.on_new_identity = [] {
    for (const Interpreters::Entry& entry : table.all()) entry.interpreter->on_new_identity();
  };
}

}  // namespace sandpool::guest
