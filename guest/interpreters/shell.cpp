#include "guest/interpreters/shell.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/ids.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/commands/exec.h"
#include "guest/copies/hold.h"
#include "guest/proc.h"
#include "guest/scripts.h"

namespace sandpool::guest {
namespace {

/// As in shell.sh.
constexpr int kAbortSignal = 62;
constexpr Millis kAbortRound{200};
constexpr int kAbortRounds = 25;
constexpr size_t kMostWaitingCommands = 64;
constexpr size_t kLongestStatusLine = 64;
constexpr Millis kLongestBetweenKnocks{200};

std::string shell_word(std::string_view text) { return cat("'", join(split(text, '\''), R"('\'')"), "'"); }

void require_shell_names(const protocol::StringMap& env) {
  for (const auto& [name, value] : env) {
    const auto is_allowed = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    if (!std::ranges::all_of(name, is_allowed) || std::isdigit(static_cast<unsigned char>(name.at(0))) != 0)
      throw Failure(Code::bad_request, cat("a shell cannot set the variable ", quote(name), "; rename it"));
  }
}

void write_for(const User& user, const std::string& path, std::string_view text) {
  write_text(path, text, 0600);
  check(chown(path.c_str(), user.uid, user.gid), "cannot hand over", path);
}

protocol::NewProcess as_process(const Interpreter::Request& request) {
  return {{request, protocol::shell_argv(request.code.substr(0, kKiB)), {}, request.timeout}, request.stdin_open};
}

}  // namespace

class Shell::Command final : public Runner {
 public:
  Command(Shell& shell, Request request)
      : request(std::move(request)),
        path(cat(shell.folder_, "/", ++shell.commands_)),
        shell_(shell.shared_from_this(), &shell) {
    require_shell_names(this->request.own_env);
    if (shell.waiting_.size() == kMostWaitingCommands)
      throw Failure(Code::overloaded, cat(kMostWaitingCommands, " commands wait for the session; send fewer at once"));
  }

  ~Command() override {
    std::erase(shell_->waiting_, this);
    if (shell_->current_ == this) {  // its cgroup is about to be another command's
      shell_->current_ = nullptr;
      shell_->process_->signal(SIGKILL);
    }
    clean_up();
  }

  Pipe make_pipe(int number) override {
    const std::string name = cat(path, ".", number);
    check(mkfifo(name.c_str(), 0600), "cannot make the pipe", name);
    Fd reading = open_file(name, O_RDONLY | O_NONBLOCK);
    return {std::move(reading), open_file(name, O_WRONLY | O_NONBLOCK)};
  }

  void start(Process& command, Cgroup& its_cgroup, std::array<Fd, 3> its_ends) override {
    process = &command;
    cgroup = &its_cgroup;
    ends_ = std::move(its_ends);
    shell_->waiting_.push_back(this);
    shell_->advance_later();
  }

  void signal(int number) override {
    if (shell_->current_ != this) {
      if (number != 0 && std::erase(shell_->waiting_, this) > 0) end(number);
    } else if (number != SIGKILL) {
      for (const pid_t member : cgroup->members()) {
        if (member != shell_->process_->pid()) kill(member, number);
      }
    } else if (!std::exchange(shell_->aborting_, true)) {
      shell_->abort(kAbortRounds);
    }
  }

  /// To open a named pipe for reading, a program waits for a writer, and the agent may have finished writing.
  void knock_on_stdin(Millis pause) {
    knocks_.after(pause, [this, pause] {
      const Fd writer(open(cat(path, ".0").c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
      knock_on_stdin(std::min(pause * 3 / 2, kLongestBetweenKnocks));
    });
  }

  void end(int wait_status) {
    clean_up();
    process->on_ended(wait_status);
  }

  Request request;
  /// Of its text. Those of its pipes end in their numbers.
  const std::string path;
  Process* process = nullptr;
  Cgroup* cgroup = nullptr;

 private:
  void clean_up() {
    knocks_.cancel();
    ends_ = {};
    for (const char* ending : {"", ".0", ".1", ".2"}) unlink((path + ending).c_str());
  }

  std::shared_ptr<Shell> shell_;
  std::array<Fd, 3> ends_;
  Timer knocks_;
};

class Shell::CodeCall final : public ExecCall {
 public:
  CodeCall(Id id, Shell& shell, const Request& request)
      : ExecCall(id, as_process(request), shell.process_table_, std::make_unique<Command>(shell, request)),
        fresh_(!shell.has_state_ && shell.waiting_.size() == 1),
        number_(shell.executions_ = fresh_ ? 1 : shell.executions_ + 1) {}

 private:
  protocol::Map result_for(const protocol::ExitStatus& status) override {
    protocol::CodeOutcome outcome{
        .timed_out = status.timed_out, .fresh = fresh_, .usage = status.usage, .execution_count = number_};
    const std::string how = status.oom_killed ? "ran out of memory, and ended" : "ended";
    if (status.exit_code != 0)
      outcome.exception = {"CommandFailed", cat("it ", how, " with the code ", status.exit_code)};
    return protocol::to_map(std::move(outcome));
  }

  bool fresh_;
  uint64_t number_;
};

Shell::Shell(ProcessTable& process_table)
    : process_table_(process_table), folder_(cat(kScriptFolder, "/shell-", hex(random_bytes(4)))) {
  make_folders(cat(kScriptFolder), 0755);
  make_folders(folder_, 0711);
  write_text(folder_ + "/start", kShellScript);
}

Shell::~Shell() {
  for (const char* name : {"/start", "/state"}) unlink((folder_ + name).c_str());
  rmdir(folder_.c_str());
}

std::unique_ptr<Call> Shell::run_command(Call::Id id, Request request) {
  const protocol::NewProcess process = as_process(request);
  return std::make_unique<ExecCall>(id, process, process_table_, std::make_unique<Command>(*this, std::move(request)));
}

std::unique_ptr<Call> Shell::run_code(Call::Id id, Request request) {
  if (request.reset) restart();
  return std::make_unique<CodeCall>(id, *this, request);
}

void Shell::restart() {
  has_state_ = false;
  if (current_ != nullptr) current_->cgroup->kill_all();
  if (process_) process_->signal(SIGKILL);
  if (current_ == nullptr && !exited_) process_.reset();
}

void Shell::close() {
  while (!waiting_.empty()) waiting_.front()->signal(SIGKILL);
  restart();
}

void Shell::advance() {
  if (processes_are_held()) return after_hold_.after(Millis(10), [this] { advance(); });
  if (std::exchange(exited_, false)) process_.reset();
  while (current_ == nullptr && !waiting_.empty()) {
    Command& next = *waiting_.front();
    waiting_.pop_front();
    try {
      if (!process_) start(next.request);
      begin(next);
    } catch (const Failure& failure) {
      const Fd errors(open(cat(next.path, ".2").c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
      dprintf(errors.get(), "sandpool: %.1024s\n", failure.what());
      next.end(W_EXITCODE(126, 0));
    }
  }
}

void Shell::advance_later() {
  defer([this, self = shared_from_this()] { advance(); });
}

void Shell::start(const Request& request) {
  const std::string program = usual_shell();
  protocol::NewProcess shell{{request}, true};
  shell.argv = program == "/bin/bash" ? protocol::Strings{program, "--norc", "--noediting", "-i", "+m"}
                                      : protocol::Strings{program, "-i", "+m"};
  // The saved state has the folder, which may have gone, and the variables, of which some may have been unset.
  if (has_state_) shell.cwd = "/";
  if (!has_state_) shell.env = request.env;
  if (!has_state_) write_for(find_user(request.user), folder_ + "/state", "");
  process_.reset(new Process(process_table_, shell, *this));
  process_->write(cat("command . ", folder_, "/state\n__sandpool_folder=", folder_, "\n. ", folder_, "/start\n"));
  has_state_ = true;
  memory_record_ = 0;
}

void Shell::begin(Command& command) {
  const Request& request = command.request;
  write_for(find_user(request.user), command.path, request.code);
  std::string line = "__sandpool_busy=1; ";
  if (request.own_cwd || !request.own_env.empty()) line += "__sandpool_apart=1; ";
  if (std::exchange(needs_seed_, false)) line += cat("RANDOM=", leading_number(hex(random_bytes(3)), 16), "; ");
  line += cat("__sandpool_return ", last_exit_code_, "; { ");
  if (request.own_cwd) {
    const std::string folder = resolve_path(".", *request.own_cwd);
    line += cat("__sandpool_return_to=$PWD; \\command cd ", shell_word(folder), " && ");
  }
  for (const auto& [name, value] : request.own_env) line += cat(name, "=", shell_word(value), " ");
  line += cat("\\command . ", command.path, "; } <", request.stdin_open ? command.path + ".0" : "/dev/null", " >",
              command.path, ".1 2>", command.path, ".2\n");
  current_ = &command;
  command.cgroup->shares_group = true;
  command.cgroup->admit(process_->pid());
  command.process->on_started({process_->pid(), process_->shown_pid()});
  if (request.stdin_open) command.knock_on_stdin(Millis(2));
  process_->write(line);
  ask_for_status();
}

void Shell::ask_for_status() { process_->write(cat("__sandpool_done ", ++questions_, " $?\n")); }

// The shell may start another process at any moment, and an interrupt may cost it the lines that it has yet to run.
void Shell::abort(int rounds_left) {
  Cgroup* home = process_->cgroup();
  if (current_ == nullptr || home == nullptr) return;
  const pid_t shell = process_->pid();
  kill(shell, rounds_left > 0 ? kAbortSignal : SIGKILL);
  home->admit(shell);
  current_->cgroup->kill_all();
  for (const pid_t member : home->members()) {
    if (member != shell) kill(member, SIGKILL);
  }
  ask_for_status();
  abort_timer_.after(kAbortRound, [this, rounds_left] { abort(rounds_left - 1); });
}

void Shell::end_command(int wait_status) {
  abort_timer_.cancel();
  Command* command = std::exchange(current_, nullptr);
  const bool aborted = std::exchange(aborting_, false);
  if (command != nullptr) command->process->meter().sample();
  if (command != nullptr && !exited_) command->process->meter().ask_shell(process_->pid(), memory_record_);
  if (const Cgroup* home = process_->cgroup()) home->admit(process_->pid());
  if (aborted) wait_status = SIGKILL;
  last_exit_code_ = WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
  if (command != nullptr) command->end(wait_status);
  advance_later();
}

void Shell::on_output(std::string_view stream, std::string_view data) {
  if (stream != "stdout") return;
  const std::string start = cat("sandpool ", questions_, " ");
  for (const char letter : data) {
    if (letter != '\n' && line_.size() < kLongestStatusLine) line_ += letter;
    if (letter != '\n') continue;
    const std::string line = std::exchange(line_, {});
    if (current_ != nullptr && line.starts_with(start))
      end_command(W_EXITCODE(static_cast<int>(leading_number(line.substr(start.size())) % 256), 0));
  }
}

void Shell::on_exit(const protocol::ExitStatus& status) {
  exited_ = true;
  end_command(status.signal ? static_cast<int>(*status.signal) : W_EXITCODE(static_cast<int>(status.exit_code), 0));
}

}  // namespace sandpool::guest
