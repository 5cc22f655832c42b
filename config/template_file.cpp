#include "config/template_file.h"

#include <unistd.h>

#include <filesystem>

#include "config/mirrors.h"
#include "config/section.h"

namespace sandpool {
namespace {

constexpr std::string_view kLowerAndDigits = "abcdefghijklmnopqrstuvwxyz0123456789";

bool is_name(std::string_view name, std::string_view punctuation) {
  return !name.empty() && name.size() <= 64 && kLowerAndDigits.find(name[0]) != std::string_view::npos &&
         name.find_first_not_of(cat(kLowerAndDigits, punctuation)) == std::string_view::npos;
}

void read_service(Section& in, Service& out) {
  in.command("start", out.start);
  in.has_number("ready") ? in.number("ready", out.ready_port, 1, 65535) : void(in.command("ready", out.ready));
  if (!out.ready.empty() && out.ready.back().find_first_not_of("0123456789") == std::string::npos &&
      out.ready[0] == "/bin/sh")
    in.fail("ready", "is a command if it is in quotes; for a port, remove them");
  in.duration("ready_timeout", out.ready_timeout, std::chrono::seconds(1));
  if (in.has("ready") && !in.has("start") && !in.has("service") && !in.has("dockerfile"))
    in.fail("ready", "has nothing to wait for; set start, or remove it");
  if (in.has("ready_timeout") && !in.has("ready") && !in.has("service") && !in.has("dockerfile"))
    in.fail("ready_timeout", "needs a check; set ready, or remove it");
}

void read_host_path(Section& in, std::string_view key, std::string& out) {
  in.path(key, out);
  if (!in.has(key) || access(out.c_str(), R_OK) == 0) return;
  const std::string why = errno_text(errno);
  in.fail(key, cat("cannot read ", printable(out), ": ", why, "; relative paths start from this file's folder"));
}

void read_step(Section& in, TemplateFile::Step& out) {
  in.command("run", out.run);
  read_host_path(in, "copy", out.copy);
  if (in.text("to", out.to) && out.to.empty()) in.fail("to", "is empty; give a path in the sandbox");
  in.texts("exclude", out.exclude);
  if (in.text("user", out.user) && out.user.empty()) in.fail("user", "is empty; give a name or a uid");
  in.duration("timeout", out.timeout, Millis(1));
  if (std::vector<std::string> rules; in.network_rules("network", rules)) out.network = rules;
  for (const char* key :
       {"start", "ready", "env", "cwd", "memory", "warm", "warmup", "prime", "python", "after_copy"}) {
    if (in.has(key)) in.fail(key, "belongs to the whole template; move it above the first [[step]]");
  }
  in.refuse_unknown();
  if (in.has("run") == in.has("copy")) in.fail("run", "a step has either run or copy; give each a [[step]] of its own");
  for (const char* key : {"to", "exclude"}) {
    if (in.has(key) && !in.has("copy")) in.fail(key, "belongs to a step with the key 'copy'; remove it");
  }
  for (const char* key : {"timeout", "network"}) {
    if (in.has(key) && !in.has("run")) in.fail(key, "belongs to a step with the key 'run'; remove it");
  }
}

void read_source(Section& in, TemplateSource& out) {
  if (in.text("image", out.image) && out.image.empty()) in.fail("image", R"(is empty; name one, as in "alpine:3.20")");
  read_host_path(in, "dockerfile", out.dockerfile);
  if (in.has("dockerfile") && std::filesystem::is_directory(out.dockerfile))
    in.fail("dockerfile", "is a folder; name the file in it");
  if (in.has("dockerfile")) out.context = parent_path(out.dockerfile);
  read_host_path(in, "context", out.context);
  in.text("target", out.target);
  in.section("build_args", [&](Section& arguments) {
    for (const std::string& name : arguments.keys()) arguments.text(name, out.arguments[name]);
  });
  if (std::vector<std::string> rules; in.network_rules("build_network", rules)) out.network = rules;
  bool service = false;
  in.flag("service", service);
  if (in.has("service")) out.service = service;
  for (const char* key : {"context", "target", "build_args", "build_network"}) {
    if (in.has(key) && !in.has("dockerfile")) in.fail(key, "belongs to a Dockerfile; set dockerfile, or remove it");
  }
  for (const char* key : {"image", "image_file", "root", "packages"}) {
    if (in.has(key) && in.has("dockerfile")) in.fail(key, "a Dockerfile names its own base; remove one of the two");
  }
  if (in.has("image") && in.has("packages"))
    in.fail("packages", "are for a template on Debian; with an image or a root, remove them");
  if (service && (in.has("start") || in.has("image_file") || (!in.has("image") && !in.has("dockerfile"))))
    in.fail("service", "starts the command of an `image` or a `dockerfile`, in place of `start`; remove it");
}

void read_base(Section& in, TemplateFile& out) {
  read_host_path(in, "image_file", out.image_file);
  read_host_path(in, "root", out.root);
  const bool has_image = in.has("image") || in.has("image_file");
  if (has_image && in.has("root")) in.fail("root", "a template starts from an image or from a root; remove one");
  if ((has_image || in.has("root")) && in.has("packages"))
    in.fail("packages", "are for a template on Debian; with an image or a root, remove them");
}

}  // namespace

bool is_template_name(std::string_view name) { return is_name(name, "_-."); }
bool is_package_name(std::string_view name) { return is_name(name, "+-.") && !name.ends_with('-'); }

void read_template(Section& in, TemplateConfig& out) {
  in.choice("backend", out.backend, backend_names());
  in.number("warm", out.warm, 0, kMostSandboxes);
  in.number("max", out.max, 1, kMostSandboxes);
  if (in.has("warm")) out.warm_max = out.warm;  // a size that is given alone is kept to
  in.number("warm_max", out.warm_max, 0, kMostSandboxes);
  in.number("spare", out.spare, 0, kMostSpares);
  out.max_was_given = in.has("max");
  if (!in.has("max")) out.max = std::max({out.max, out.warm, out.warm_max});
  if (!in.has("warm")) out.warm = std::min({out.max, out.warm, out.warm_max});
  if (out.warm > out.max) in.fail("warm", cat("is more than max (", out.max, "); lower it or raise max"));
  if (!in.has("warm_max")) out.warm_max = std::min(out.warm_max, out.max);
  if (out.warm_max < out.warm || out.warm_max > out.max)
    in.fail("warm_max", cat("must be from warm (", out.warm, ") to max (", out.max, ")"));
  in.number("vcpus", out.vcpus, 1, kMostVcpus);
  out.memory_was_given = in.has("memory");
  in.size("memory", out.memory, kLeastMemory, kMostMemory);
  in.size("disk", out.disk, kLeastDisk, kMostDisk);
  read_source(in, out.source);
  in.texts("packages", out.packages);
  for (const std::string& package : out.packages) {
    if (!is_package_name(package)) in.fail("packages", cat(quote(package), " is not the name of one Debian package"));
  }
  in.section("env", [&](Section& env) {
    for (const std::string& name : env.keys()) {
      if (name.empty() || name.find_first_of(std::string_view("=\0", 2)) != std::string::npos) {
        env.fail(name, "a variable's name cannot be empty or contain '=' or NUL");
      }
      env.text(name, out.env[name]);
    }
  });
  in.section("mirrors", [&](Section& mirrors) {
    for (const char* tool : {"pip", "npm", "apt"}) {
      if (std::string url; mirrors.text(tool, url)) mirrors.check(tool, [&] { add_mirrors({{tool, url}}, out.env); });
    }
  });
  if (in.text("cwd", out.cwd) && !out.cwd.starts_with('/')) in.fail("cwd", "must be an absolute path in the sandbox");
  if (in.text("user", out.user) && out.user.empty()) in.fail("user", "is empty; give a name or a uid");
  out.user_was_given = in.has("user");
  in.texts("warmup", out.warmup);
  in.texts("prime", out.prime);
  if (std::string code; in.text("python", code)) out.python = code;
  if (in.has("python_prime") && !out.python)
    in.fail("python_prime", R"(needs an interpreter; set python, if only to "")");
  in.texts("python_prime", out.python_prime);
  in.network_rules("network", out.network);
  read_service(in, out.service);
  if (std::vector<std::string> argv; in.command("after_copy", argv))
    out.after_copy = {argv, out.env, out.cwd, out.user};
}

TemplateFile parse_template_file(std::string_view text, const std::string& file) {
  const toml::table table = parse_toml(text, file);
  Section in(table, file, "");
  if (in.has("templates"))
    in.fail("templates", "belongs in the daemon's configuration; a template's own file has its keys at the top");
  if (table.empty())
    throw Failure(Code::bad_request, cat(file, " is empty; for plain Debian, write version = 1 in it"));
  TemplateFile out;
  for (const std::string& key : in.keys()) out.given.insert(key);
  in.version(1);
  if (in.text("name", out.settings.name) && !is_template_name(out.settings.name)) in.fail("name", kTemplateNameRule);
  read_base(in, out);
  read_template(in, out.settings);
  in.sections("step", [&](Section& step) { read_step(step, out.steps.emplace_back()); });
  in.refuse_unknown();
  return out;
}

}  // namespace sandpool
