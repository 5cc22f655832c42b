#include "images/dockerfile/stage_planner.h"

#include <strings.h>

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "protocol/guest.h"

namespace sandpool::images::dockerfile {
namespace {

constexpr size_t kMostVariableBytes = 512 * kKiB;
constexpr size_t kMostMounts = 16;

[[noreturn]] void refuse(const std::string& problem, Code code = Code::bad_request) { throw Failure(code, problem); }

bool names_a_proxy(std::string_view name) {
  return std::ranges::count(split("http_proxy https_proxy ftp_proxy no_proxy all_proxy", ' '), in_lower_case(name)) > 0;
}

void set_variable(protocol::StringMap& all, const std::string& name, std::string value) {
  if (name.empty() || name.find('=') != std::string::npos) refuse("a variable's name cannot be empty or contain '='");
  all[name] = std::move(value);
  size_t bytes = 0;
  for (const auto& [key, text] : all) bytes += key.size() + text.size() + 64;
  if (bytes > kMostVariableBytes) refuse(cat("the variables come to more than ", format_size(kMostVariableBytes)));
}

std::string octal_mode(const std::string& mode) {
  if (mode.size() <= 5 && mode.find_first_not_of("01234567") == std::string::npos &&
      std::stoi("0" + mode, nullptr, 8) <= 07777)
    return mode;
  refuse(cat("the mode ", quote(mode), " is not supported; write it in octal, as in 755"), Code::unsupported);
}

void require_kept(const std::string& path) {
  for (const std::string_view made : protocol::guest::kMadeAtBoot) {
    if (is_within(path, made))
      refuse(cat("each sandbox makes its own ", made, "; use another place"), Code::unsupported);
  }
}

bool is_url(const std::string& source) { return source.starts_with("http://") || source.starts_with("https://"); }

bool is_repository(const std::string& source) {
  return source.starts_with("git@") || source.starts_with("git://") || source.starts_with("ssh://") ||
         (is_url(source) && source.substr(0, source.find_first_of("#?")).ends_with(".git"));
}

}  // namespace

void Arguments::declare(const Instruction& instruction, const Expander& expand, const protocol::StringMap& outer,
                        protocol::StringMap& declared) {
  for (const std::string& word : split_words(instruction.rest, expand.escape)) {
    const size_t equals = word.find('=');
    const std::string name = *used_.insert(word.substr(0, equals)).first;
    if (given_.contains(name)) {
      set_variable(declared, name, given_.at(name));
    } else if (equals != std::string::npos) {
      set_variable(declared, name, expand.word(word.substr(equals + 1)));
    } else if (outer.contains(name)) {
      set_variable(declared, name, outer.at(name));
    }
  }
}

protocol::StringMap Arguments::proxies() const {
  protocol::StringMap found = given_;
  std::erase_if(found, [](const auto& one) { return !names_a_proxy(one.first); });
  return found;
}

protocol::Strings Arguments::unused() const {
  protocol::Strings names;
  for (const auto& [name, value] : given_) {
    if (!used_.contains(name) && !names_a_proxy(name)) names.push_back(name);
  }
  return names;
}

// LABEL, MAINTAINER, EXPOSE and STOPSIGNAL only describe an image, and change nothing that runs in it.
void StagePlanner::take(const Instruction& instruction) {
  const std::string& keyword = instruction.keyword;
  ImageSettings& settings = state_.settings;
  variables_ = settings.env;
  variables_.insert(state_.arguments.begin(), state_.arguments.end());
  if (keyword == "RUN") {
    run(instruction);
  } else if (keyword == "COPY" || keyword == "ADD") {
    copy(instruction);
  } else if (keyword == "ENV") {
    set_variables(instruction);
  } else if (keyword == "ARG") {
    around_.arguments.declare(instruction, {variables_, around_.escape}, around_.global_arguments, state_.arguments);
  } else if (keyword == "USER") {
    if (split_words(instruction.rest, around_.escape).size() > 1)
      refuse("USER takes one word; write USER or USER:GROUP");
    settings.user = expand(instruction.rest);
  } else if (keyword == "WORKDIR") {
    settings.cwd = parent_path(absolute(expand(instruction.rest) + "/name"));
    steps_.push_back({instruction.title(), FolderStep{settings.cwd, settings.user}});
  } else if (keyword == "VOLUME") {
    for (const std::string& path : paths_of(instruction))
      steps_.push_back({instruction.title(), FolderStep{absolute("/" + expand(path))}});
  } else if (keyword == "SHELL") {
    if (!instruction.list || instruction.list->empty()) refuse(R"(SHELL needs a list, such as ["/bin/bash", "-c"])");
    settings.shell = *instruction.list;
  } else if (keyword == "CMD") {
    settings.command = command_of(instruction.rest);
    has_own_command_ = true;
  } else if (keyword == "ENTRYPOINT") {
    settings.entrypoint = command_of(instruction.rest);
    if (!has_own_command_) settings.command.clear();
  } else if (keyword == "HEALTHCHECK") {
    set_health_check(instruction);
  }
}

std::string StagePlanner::flag(const Instruction& instruction, std::string_view name) const {
  const auto& flags = instruction.flags;
  const auto is_it = [&](const auto& one) { return one.first == name; };
  if (std::ranges::count_if(flags, is_it) > 1) refuse(cat("it has --", name, " twice; keep one"));
  const auto found = std::ranges::find_if(flags, is_it);
  return found != flags.end() ? expand(found->second) : "";
}

std::string StagePlanner::absolute(const std::string& path) const {
  const std::string whole = cat("/", path.starts_with('/') ? "" : state_.settings.cwd, "/", path.empty() ? "." : path);
  return std::filesystem::path(whole.substr(std::min(whole.find_first_not_of('/'), whole.size()) - 1))
      .lexically_normal();
}

protocol::Strings StagePlanner::command_of(const std::string& text) const {
  if (auto list = json_list(text)) return *list;
  protocol::Strings argv = state_.settings.shell;
  argv.push_back(text);
  return argv;
}

protocol::Strings StagePlanner::paths_of(const Instruction& instruction) const {
  if (instruction.list) return *instruction.list;
  protocol::Strings words;
  for (const std::string& word : split_words(instruction.rest, around_.escape))
    !words.empty() && words.back() == "<<" ? void(words.back() += word) : words.push_back(word);
  return words;
}

void StagePlanner::set_variables(const Instruction& instruction) {
  const protocol::Strings words = split_words(instruction.rest, around_.escape);
  if (words[0].find('=') == std::string::npos) {
    if (words.size() == 1) refuse("ENV has no value; write NAME=VALUE");
    return set_variable(state_.settings.env, expand(words[0]),
                        expand(trim_blanks(instruction.rest.substr(words[0].size()))));
  }
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) refuse(cat(quote(word), " has no '='; put a value with spaces in quotes"));
    set_variable(state_.settings.env, expand(word.substr(0, equals)), expand(word.substr(equals + 1)));
  }
}

void StagePlanner::set_health_check(const Instruction& instruction) {
  const std::string kind = split_words(instruction.rest, around_.escape).front();
  const std::string command(trim_blanks(std::string_view(instruction.rest).substr(kind.size())));
  state_.has_health_check = strcasecmp(kind.c_str(), "CMD") == 0 && !command.empty();
  if (!state_.has_health_check && strcasecmp(instruction.rest.c_str(), "NONE") != 0)
    refuse("write HEALTHCHECK CMD and a command, or HEALTHCHECK NONE");
  state_.settings.health_check = state_.has_health_check ? command_of(command) : protocol::Strings();
}

void StagePlanner::run(const Instruction& instruction) {
  RunStep step{command_of(instruction.rest), variables_, state_.settings.cwd, state_.settings.user};
  if (step.argv.empty()) refuse("its list is empty; give a program and its arguments");
  step.env.merge(around_.arguments.proxies());
  if (!instruction.documents.empty()) give_documents(instruction, step);
  for (const auto& [name, value] : instruction.flags) {
    if (name == "mount") step.mounts.push_back(mount_of(value));
    if (step.mounts.size() > kMostMounts) refuse(cat("it has more than ", kMostMounts, " mounts"));
  }
  const std::string network = flag(instruction, "network");
  step.is_offline = network == "none";
  if (step.is_offline) step.network.emplace();
  if (!network.empty() && network != "none" && network != "default")
    refuse("a step has only the build's network rules, or none; remove --network", Code::unsupported);
  steps_.push_back({instruction.title(), std::move(step)});
}

// One that stands alone is the script. Otherwise they are the shell's to read.
void StagePlanner::give_documents(const Instruction& instruction, RunStep& step) const {
  const HereDocument& first = instruction.documents.front();
  if (paths_of(instruction).size() > 1) {
    for (const HereDocument& one : instruction.documents) step.argv.back() += cat("\n", one.text, one.name);
  } else if (first.content().starts_with("#!")) {
    step.argv.back() = "/.sandpool-script";
    step.mounts.push_back({step.argv.back(), Selection{.paths = {"script"}, .text = first.content()}, "0", "755"});
  } else {
    step.argv.back() = first.content();
  }
}

RunStep::Mount StagePlanner::mount_of(const std::string& options) const {
  protocol::StringMap given;
  const std::string expanded = expand(options);
  for (const std::string_view option : split(expanded, ',')) {
    const size_t equals = std::min(option.find('='), option.size());
    std::string name(option.substr(0, equals));
    name = name == "dst" || name == "destination" ? "target" : name == "src" ? "source" : name;
    given[name] = option.substr(std::min(equals + 1, option.size()));
  }
  const std::string type = given.try_emplace("type", "bind").first->second;
  if (type != "bind" && type != "cache" && type != "tmpfs")
    refuse(cat("a mount of the type ", quote(type), " is not supported; use bind, cache or tmpfs"), Code::unsupported);
  const auto known = split("type target source from id sharing size uid gid mode ro readonly rw readwrite", ' ');
  for (const auto& [name, value] : given) {
    if (std::ranges::count(known, name) == 0)
      refuse(cat("a mount has no option ", quote(name), "; ", suggest(name, known)));
  }
  if (given["target"].empty()) refuse("its mount has no target; add target=PATH");

  RunStep::Mount mount{parent_path(absolute(given["target"] + "/name"))};
  if (mount.path == "/") refuse("a mount cannot cover the root; give it another target, or set a WORKDIR");
  require_kept(mount.path);
  if (type == "bind" || !given["from"].empty()) {
    mount.files = {.paths = {given["source"].empty() ? "." : given["source"]}};
    if (!given["from"].empty()) mount.files->stage = around_.find_stage(given["from"]);
    mount.owner.clear();
    return mount;
  }
  mount.owner = cat(given["uid"].empty() ? "0" : given["uid"], ":", given["gid"].empty() ? "0" : given["gid"]);
  mount.mode = type == "tmpfs" ? "1777" : octal_mode(given["mode"]);
  return mount;
}

void StagePlanner::copy(const Instruction& instruction) {
  protocol::Strings words = paths_of(instruction);
  if (words.size() < 2) refuse("it needs a source and then a destination");
  CopyStep step{{}, absolute(expand(words.back())), flag(instruction, "chown"), octal_mode(flag(instruction, "chmod"))};
  words.pop_back();
  require_kept(step.to);
  Selection files{.unpacks = instruction.keyword == "ADD"};
  if (const std::string from = flag(instruction, "from"); !from.empty()) files.stage = around_.find_stage(from);
  auto document = instruction.documents.begin();
  for (const std::string& word : words) {
    if (document != instruction.documents.end() && document->word == word) {
      const std::string text = document->content();
      step.sources.push_back({.paths = {base_name(document->name)},
                              .text = document->expands ? Expander{variables_, around_.escape}.document(text) : text});
      ++document;
    } else if (const std::string source = expand(word); is_url(source) || is_repository(source)) {
      step.sources.push_back(download(instruction, source));
    } else {
      if (!flag(instruction, "checksum").empty()) refuse("--checksum is for a URL; remove it");
      if (source.empty() || source.find('\n') != std::string::npos) refuse(cat(quote(word), " names no file"));
      if (step.sources.empty() || step.sources.back().text || step.sources.back().stage != files.stage)
        step.sources.push_back(files);
      step.sources.back().paths.push_back(source);
    }
  }
  steps_.push_back({instruction.title(), std::move(step)});
}

// It is done in a sandbox like any other step, so the build's network rules hold for it.
Selection StagePlanner::download(const Instruction& instruction, const std::string& url) const {
  constexpr const char* kScript = R"sh(set -e
mkdir /download; curl -fsSLg --proto =http,https -o "$1" -- "$0"; chmod 600 "$1"
[ -z "$2" ] || [ "sha256:$(sha256sum <"$1" | cut -c -64)" = "$2" ] || ! echo "it does not match --checksum" >&2)sh";
  if (instruction.keyword != "ADD") refuse("COPY takes no URL; use ADD");
  if (is_repository(url)) refuse("ADD of a git repository is not supported; use RUN git clone", Code::unsupported);
  const std::string checksum = flag(instruction, "checksum");
  if (!checksum.empty() && !checksum.starts_with("sha256:"))
    refuse("--checksum must start with sha256:", Code::unsupported);
  const std::string path = url.substr(0, url.find_first_of("?#"));
  const bool has_name = std::ranges::count(path, '/') > 2 && !path.ends_with('/');
  const std::string file = "/download/" + (has_name ? base_name(path) : "__unnamed__");
  const RunStep fetch{.argv = {"/bin/sh", "-c", kScript, url, file, checksum},
                      .env = around_.arguments.proxies(),
                      .is_cached = !checksum.empty()};
  return {.stage = around_.add_stage({.on_debian = true, .steps = {{instruction.title(), fetch}}}),
          .paths = {"/download/*"},
          .keeps_times = false};
}

}  // namespace sandpool::images::dockerfile
