// `sandpool template build` and `sandpool template ls`.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/images.h"
#include "client/cli/output.h"
#include "config/dockerignore.h"
#include "config/template_file.h"
#include "core/scope_exit.h"
#include "core/text.h"
#include "io/child.h"
#include "io/files.h"

namespace sandpool::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUsualFile = "template.toml";
constexpr size_t kLongestLine = 4 * kKiB;
constexpr Millis kNamePatience{3000};

/// Shows a build on stderr, with its commands' output indented and escaped.
class Progress {
 public:
  explicit Progress(bool shown) : shown_(shown) {}

  void step(std::string_view text) {
    finish();
    show(cat("==> ", printable(text)));
  }

  void output(std::string_view data) {
    for (const char letter : data) {
      if (letter != '\n' && letter != '\r') line_ += letter == '\t' ? ' ' : letter;
      if (letter == '\n' || letter == '\r' || line_.size() >= kLongestLine) finish();
    }
  }

  void finish() {
    if (!line_.empty()) show("    " + printable(std::exchange(line_, {})));
  }

 private:
  void show(const std::string& line) const {
    if (shown_) std::fputs((line + "\n").c_str(), stderr);
  }

  bool shown_;
  std::string line_;
};

/// The same files give the same bytes, whoever owns them and whenever they were written.
Fd archive_of(const TemplateFile::Step& step) {
  make_folders(default_cache_dir(), 0700);
  Fd file = io::nameless_file(default_cache_dir());
  const bool is_folder = fs::is_directory(step.copy);
  io::Invocation invocation{.argv = {find_program("tar").value_or("/bin/tar"), "--create", "--file=/proc/self/fd/3",
                                     "--format=gnu", "--sort=name", "--mtime=@0", "--owner=0", "--group=0",
                                     "--numeric-owner", "--hard-dereference", "--no-unquote"},
                            .folder = is_folder ? step.copy : parent_path(step.copy),
                            .fds = {-1, -1, -1, file.get()}};
  for (const std::string& pattern : step.exclude)
    invocation.argv.push_back("--exclude=" + pattern.substr(0, pattern.find_last_not_of('/') + 1));
  if (!is_folder) invocation.argv.emplace_back("--dereference");
  invocation.argv.push_back(is_folder ? "." : "./" + base_name(step.copy));
  try {
    io::run_tool(invocation, {std::chrono::hours(1)});
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("cannot copy ", quote(step.copy), ": ", printable(failure.what())));
  }
  return file;
}

/// Only what the file says, so that the daemon can fit the rest to its limits.
protocol::BuildTemplate request_for(const TemplateFile& file, const Image& image) {
  const TemplateConfig& settings = file.settings;
  protocol::BuildTemplate request;
  const auto pass = [&](std::string_view key, const auto& value, auto& field) {
    if (file.given.contains(key)) field = value;
  };
  if (!image.cwd.empty()) request.actor.cwd = resolve_path("/", image.cwd);
  if (!image.user.empty()) request.actor.user = image.user;
  pass("cwd", settings.cwd, request.actor.cwd);
  pass("user", settings.user, request.actor.user);
  pass("backend", settings.backend, request.backend);
  pass("warm", settings.warm, request.warm);
  pass("warm_max", settings.warm_max, request.warm_max);
  pass("spare", settings.spare, request.spare);
  pass("max", settings.max, request.max);
  pass("vcpus", settings.vcpus, request.vcpus);
  pass("memory", settings.memory, request.memory);
  pass("disk", settings.disk, request.disk);
  pass("warmup", settings.warmup, request.warmup);
  pass("prime", settings.prime, request.prime);
  pass("python_prime", settings.python_prime, request.python_prime);
  pass("ready_timeout", settings.service.ready_timeout, request.ready_timeout);
  request.env = settings.env;
  request.env.insert(image.env.begin(), image.env.end());
  request.network = settings.network;
  request.packages = settings.packages;
  request.python = settings.python;
  if (settings.after_copy) request.after_copy = settings.after_copy->argv;
  request.start = settings.service.start;
  request.ready = settings.service.ready;
  if (settings.service.ready_port != 0) request.ready_port = settings.service.ready_port;
  return request;
}

/// What is left of Dockerfile, app.Dockerfile or Dockerfile.app without that word. Nothing for another kind of file.
std::optional<std::string> variant_of_dockerfile(const fs::path& path) {
  const std::string name = in_lower_case(path.filename().string());
  for (const std::string word : {"dockerfile", "containerfile"}) {
    if (name.starts_with(word) && !name.ends_with(".toml")) return name.substr(std::min(word.size() + 1, name.size()));
    if (name.ends_with("." + word)) return name.substr(0, name.size() - word.size() - 1);
  }
  return {};
}

std::string file_to_build(const std::string& given) {
  if (!fs::is_directory(given)) return given;
  for (const char* name : {kUsualFile, "Dockerfile", "dockerfile", "Containerfile"}) {
    if (fs::exists(resolve_path(given, name))) return resolve_path(given, name);
  }
  throw Failure(Code::not_found,
                cat(quote(given), " has no ", kUsualFile, " and no Dockerfile; name the file to build"));
}

TemplateFile read_file_to_build(const std::string& path, const Options& options) {
  TemplateFile file;
  TemplateSource& source = file.settings.source;
  if (variant_of_dockerfile(path)) {
    source = {.dockerfile = path, .context = parent_path(path)};
  } else {
    file = parse_template_file(read_text(path), path);
  }
  if (!options.context.empty()) source.context = options.context;
  if (!options.target.empty()) source.target = options.target;
  if (!options.network.empty()) source.network = network_rules(options);
  if (options.service) source.service = options.service;
  for (const auto& [name, value] : variables(options.build_args, "--build-arg")) source.arguments[name] = value;
  if (source.dockerfile.empty() &&
      (!(source.context + source.target).empty() || source.network || !source.arguments.empty()))
    throw Failure(Code::bad_request,
                  "--build-arg, --target, --context and --network are for a Dockerfile; leave them out");
  return file;
}

std::string name_for(const Options& options, const TemplateFile& file, const std::string& path) {
  if (options.name) return *options.name;
  if (file.given.contains("name")) return file.settings.name;
  const fs::path whole = fs::absolute(path).lexically_normal();
  const std::optional<std::string> variant = variant_of_dockerfile(whole);
  std::string name = whole.filename() == kUsualFile ? whole.parent_path().filename() : whole.stem();
  if (variant) name = variant->empty() ? in_lower_case(whole.parent_path().filename().string()) : *variant;
  if (is_template_name(name)) return name;
  throw Failure(Code::bad_request,
                cat("the template has no name, and ", quote(name), " will not do, as ", kTemplateNameRule, "; ",
                    variant ? "" : "set name in the file, or ", "give --name"));
}

/// Gives the archive of its context.
Fd add_dockerfile(const TemplateSource& source, protocol::BuildTemplate& request) {
  make_folders(default_cache_dir(), 0700);
  Fd context = io::archive_files(source.context, context_files(source.context, source.dockerfile), default_cache_dir());
  request.dockerfile = {
      {read_text(source.dockerfile)}, size_of(context), source.target, source.arguments, source.network};
  return context;
}

void add_sizes(const Options& options, protocol::BuildTemplate& request) {
  if (options.warm) request.warm = options.warm;
  if (options.vcpus) request.vcpus = options.vcpus;
  if (options.memory) request.memory = size(options.memory, "--memory");
  if (options.disk) request.disk = size(options.disk, "--disk");
}

/// A build of the same name that has just been interrupted takes a moment to end.
protocol::Built submit_build(Client& client, const protocol::BuildTemplate& request, std::span<const Fd> inputs,
                             Progress& progress) {
  for (const TimePoint deadline = Clock::now() + kNamePatience;; std::this_thread::sleep_for(Millis(100))) {
    try {
      return client.build_template(request, inputs, [&](std::string_view event, std::string_view data) {
        event == "progress" ? progress.step(data) : progress.output(data);
      });
    } catch (const Failure& failure) {
      if (failure.error().code != Code::conflict || Clock::now() > deadline) throw;
    }
  }
}

}  // namespace

int build_template(const Options& options) {
  const std::string path = file_to_build(options.source.empty() ? "." : options.source);
  const TemplateFile file = read_file_to_build(path, options);
  const TemplateSource& source = file.settings.source;
  const std::string name = name_for(options, file, path);
  Client client = connect(options);
  Progress progress(!options.quiet);

  Image image;
  // For its service, the daemon must read the image itself.
  const bool daemon_pulls = source.service.value_or(false) && !source.image.empty() && file.image_file.empty();
  const bool has_image = !daemon_pulls && (!source.image.empty() || !file.image_file.empty());
  if (has_image) image = get_image(source.image, file.image_file, [&](std::string_view step) { progress.step(step); });
  protocol::BuildTemplate request = request_for(file, image);
  request.template_name = name;
  request.fresh = options.reset;
  request.service = source.service;
  if (daemon_pulls) request.image = source.image;
  add_sizes(options, request);
  std::vector<Fd> inputs = std::move(image.layers);
  if (!file.root.empty() && !fs::is_regular_file(file.root))
    throw Failure(Code::bad_request, cat("the root ", quote(file.root), " is not a file; give a tar archive"));
  if (!file.root.empty()) inputs.push_back(open_file(file.root, O_RDONLY));
  if (!source.dockerfile.empty()) inputs.push_back(add_dockerfile(source, request));
  if (has_image || !file.root.empty()) {
    std::vector<uint64_t>& sizes = request.layers.emplace();
    for (const Fd& layer : inputs) sizes.push_back(size_of(layer));
  }
  for (const TemplateFile::Step& step : file.steps) {
    protocol::BuildStep& added = request.steps.emplace_back(protocol::BuildStep{step.run, {}, step.to, step.user});
    added.title = base_name(step.copy);
    added.network = step.network;
    if (step.timeout > Millis(0)) added.timeout = step.timeout;
    if (step.run.empty()) added.copy = size_of(inputs.emplace_back(archive_of(step)));
  }

  const ScopeExit last_line([&] { progress.finish(); });
  const protocol::Built built = submit_build(client, request, inputs, progress);
  options.json ? print_json(protocol::to_map(built)) : print_line(built.template_name);
  return 0;
}

int list_templates(const Options& options) {
  protocol::Array pools = connect(options).call("stats")["pools"].items();
  std::ranges::sort(pools, {}, [](const protocol::Value& pool) { return pool["template"].text(); });
  protocol::Array all;
  std::vector<std::vector<std::string>> rows{
      {"TEMPLATE", "KIND", "STATE", "BACKEND", "ISOLATION", "WARM", "LEASED", "MAX"}};
  for (const protocol::Value& pool : pools) {
    protocol::Map fields;
    std::vector<std::string>& row = rows.emplace_back();
    for (const char* key : {"template", "kind", "state", "backend", "isolation", "warm", "leased", "max"}) {
      const protocol::Value& value = fields.emplace_back(key, pool[key]).second;
      row.push_back(value.get_if<std::string>() != nullptr ? value.text() : cat(value.number()));
    }
    if (pool["update_failed"].flag()) row[2] += ", but its update failed";
    if (!pool["step"].is_nil()) row[2] += cat(" (", pool["step"].text(), ")");
    for (const char* key : {"image", "step", "update_failed", "last_failure"}) fields.emplace_back(key, pool[key]);
    all.emplace_back(std::move(fields));
  }
  options.json ? print_json(protocol::Map{{"templates", std::move(all)}}) : print_table(rows);
  return 0;
}

}  // namespace sandpool::cli
