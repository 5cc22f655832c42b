#include "templates/builds/builder.h"

#include <fcntl.h>
#include <unistd.h>

#include "config/mirrors.h"
#include "core/logs/log.h"
#include "images/debian.h"
#include "protocol/codec.h"
#include "store/manifest_writer.h"

namespace sandpool::templates {
namespace {

constexpr size_t kSpareSteps = 1024;
constexpr size_t kPiece = 256 * kKiB;

std::string tool_path() { return cat(protocol::guest::kBuildFolder, "/changes"); }

store::Pin put_in(store::Store& store, const store::BaseSnapshot& base, const images::BuildControl& control) {
  store::ManifestWriter writer(store, store::ManifestWriter::Purpose::checkpoint);
  for (const auto& [role, file] : base.files) writer.add_file(role, file, control.stop);
  for (const auto& [name, file] : base.parts) store::read_file(writer, name, file);
  return writer.finish(base.hardware);
}

}  // namespace

Builder::Builder(const Config& config, const Owner& owner, const Recipe& recipe, const vmm::Backend& backend,
                 std::string folder, const images::BuildControl& control, machine::BlockingMachine::OnOutput on_output)
    : config_(config),
      owner_(owner),
      recipe_(recipe),
      backend_(backend),
      folder_(std::move(folder)),
      control_(control),
      on_output_(std::move(on_output)),
      cache_{config.cache_dir + "/builds", cat(owner.uid, "/", owner.tenant), kSpareSteps, recipe.limits.cache,
             recipe.fresh} {}

Builder::~Builder() {
  guest_.reset();
  held_.clear();
  boot_root_ = {};
  image_ = {};
  try {
    tidy(cache_);
  } catch (const std::exception& exception) {
    log::warning("cannot tidy the cache", {{"error", exception.what()}});
  }
}

store::Pin Builder::build(const Fd& input, store::Store& store) {
  std::vector<Input> base;
  std::vector<Input> copies;
  for (const uint64_t size : recipe_.layers.value_or(std::vector<uint64_t>())) base.push_back(receive(input, size));
  for (const protocol::BuildStep& step : recipe_.steps)
    copies.push_back(step.copy ? receive(input, *step.copy) : Input());
  if (char extra = 0; TEMP_FAILURE_RETRY(read(input.get(), &extra, 1)) > 0)
    throw Failure(Code::bad_request, "the input is longer than the sizes in 'layers' and 'steps' say; correct them");

  lay_base(std::move(base));
  const protocol::BuildStep to_mirror{apt_mirror_command(recipe_.settings.env)};
  if (!to_mirror.run.empty()) take_step(to_mirror, "pointing APT at its mirror", {});
  for (size_t i = 0; i < recipe_.steps.size(); ++i) {
    const protocol::BuildStep& step = recipe_.steps[i];
    take_step(step,
              cat("step ", i + 1, " of ", recipe_.steps.size(), " (",
                  step.copy ? cat("copy ", step.title.empty() ? "" : quote(step.title) + " ", "to ", quote(step.to))
                            : "run " + machine::title_of(step.run),
                  ")"),
              std::move(copies[i]));
  }
  guest_.reset();
  const bool only_debian = !recipe_.layers && recipe_.steps.empty() && to_mirror.run.empty();
  const images::CacheEntry root = only_debian ? images::CacheEntry() : pack(chain_);
  const CachedSnapshot saved =
      save_template(cache_, image_, only_debian ? image_ : root, recipe_.settings, backend_, control_);
  if (const uint64_t size = size_of(open_file(saved.spec.root, O_RDONLY));
      !only_debian && size > recipe_.storage.value_or(size))
    throw Failure(Code::quota_exceeded, cat("its files alone take ", format_size(size),
                                            ", which is more than your quota of storage; make it smaller, or have the "
                                            "operator raise quota.storage for you"));
  control_.progress("storing the template");
  return put_in(store, saved.base, control_);
}

Builder::Input Builder::receive(const Fd& input, uint64_t size) const {
  Fd file = io::nameless_file(folder_);
  images::Digester digester;
  std::string buffer(kPiece, '\0');
  while (size > 0) {
    const size_t got =
        check(TEMP_FAILURE_RETRY(read(input.get(), buffer.data(), std::min(size, kPiece))), "cannot read the input");
    if (got == 0)
      throw Failure(Code::bad_request, "the input is shorter than the sizes in 'layers' and 'steps' say; send it all");
    digester.add({buffer.data(), got});
    write_all(file.get(), {buffer.data(), got}, folder_);
    size -= got;
  }
  return {std::move(file), digester.finish()};
}

// Every template has the kernel of Debian's image.
void Builder::lay_base(std::vector<Input> layers) {
  const jail::MissingLayers& lacks = jail::Jail::of(config_).missing_layers();
  if (!recipe_.settings.packages.empty() && lacks.contains("namespaces") && lacks.contains("landlock")) {
    throw Failure(Code::unsupported,
                  "this host's jail could not hold the packages' own scripts; start from an image that has them");
  }
  image_ = recipe_.settings.packages.empty()
               ? images::ensure_image(config_, {}, control_)
               : images::ensure_image(config_, cache_, recipe_.settings, recipe_.limits.size, control_);
  chain_ = cat(backend_.has_own_kernel(), " ", recipe_.limits.size, " ",
               images::digest(read_text(libexec_path("sandpool-flatten"))));
  if (!recipe_.layers) {
    layers_.push_back({"changes", "Debian's root", open_file(image_.folder + "/root.tar.zst", O_RDONLY)});
    chain_ += " debian " + image_.build_id;
  }
  for (Input& layer : layers) {
    layers_.push_back({"image", cat("layer ", layers_.size() + 1, " of ", layers.size()), std::move(layer.file)});
    chain_ += " layer " + layer.digest;
  }
}

void Builder::take_step(const protocol::BuildStep& step, const std::string& title, Input copied) {
  const TemplateConfig& settings = recipe_.settings;
  std::string inputs;
  protocol::encode(step.copy
                       ? protocol::Array{chain_, copied.digest, step.to, step.user, settings.cwd, settings.user}
                       : protocol::Array{chain_, protocol::to_map(machine::process_of(settings, step.run)), step.user},
                   inputs);
  bool was_cached = true;
  const images::CacheEntry& entry = held_.emplace_back(cached(cache_, inputs, control_, [&](const std::string& folder) {
    was_cached = false;
    if (!step.copy) return run_step(step, title, open_file(folder + "/changes.tar", O_WRONLY | O_CREAT | O_EXCL));
    // The files' own times would spoil the cache, and a fixed one would hide a change from make and from Python.
    write_text(folder + "/time", cat(wall_clock().count() / 1000));
    control_.progress(title);
  }));
  if (was_cached) control_.progress(title + ": cached");
  if (was_cached || step.copy) guest_.reset();
  cached_steps_ += was_cached ? 1 : 0;
  chain_ = entry.build_id;
  if (!step.copy) {
    layers_.push_back({"changes", title, open_file(entry.folder + "/changes.tar", O_RDONLY)});
    return count_written(was_cached ? size_of(layers_.back().file) : 0);
  }
  const int64_t time = std::stoll(read_text(entry.folder + "/time"));
  if (!settings.cwd.empty()) layers_.push_back({"folder", title, Fd(), settings.cwd, settings.user, time});
  layers_.push_back({"copy", title, std::move(copied.file), step.to, step.user, time});
}

void Builder::run_step(const protocol::BuildStep& step, const std::string& title, const Fd& changes) {
  if (!guest_) boot();
  control_.progress(title);
  network::Firewall::Settings firewall{"build of " + recipe_.settings.name, owner_,
                                       parse_network_rules(step.network.value_or(recipe_.settings.network))};
  firewall.on_refusal = [this](const std::string& target, std::string_view why) {
    on_output_("stderr", cat("sandpool: refused ", target, ", as ", why, "\n"));
  };
  try {
    guest_->connect(jail::Jail::of(config_), recipe_.network, std::move(firewall));
    protocol::NewProcess new_process = machine::process_of(recipe_.settings, step.run);
    // The working folder is made for the template's user, unless a step has yet to add that.
    if (!guest_->call("prepare", protocol::to_map(protocol::guest::Prepare{new_process})).ok())
      guest_->call("prepare", protocol::to_map(protocol::guest::Prepare{{"root", new_process.cwd}})).value();
    new_process.user = step.user;
    new_process.cwd = new_process.cwd.value_or("/");
    new_process.timeout = std::min(step.timeout.value_or(Millis::max()), recipe_.limits.timeout);
    const machine::BlockingMachine::CommandResult ran =
        guest_->command("exec", protocol::to_map(new_process), on_output_, *new_process.timeout);
    if (ran.status.exit_code != 0) throw Failure(Code::template_failed, "it " + ran.ending());
    run_tool("take", [&](std::string_view stream, std::string_view data) {
      if (stream != "stdout") return;
      count_written(data.size());
      write_all(changes.get(), data, cache_.root);
    });
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat(title, " failed: ", failure.what()));
  }
}

void Builder::count_written(uint64_t bytes) {
  if ((written_ += bytes) <= recipe_.limits.size) return;
  throw Failure(Code::too_large, cat("the commands have written more than ", format_size(recipe_.limits.size),
                                     "; write less, or have the operator raise builds.size"));
}

void Builder::boot() {
  const std::string tool = libexec_path("sandpool-changes");
  layers_.push_back({"program", "the build's own tool", open_file(tool, O_RDONLY), tool_path()});
  boot_root_ = {};
  boot_root_ = pack(cat(chain_, " with ", images::digest(read_text(tool))));
  layers_.pop_back();

  control_.progress("starting a sandbox for the build");
  vmm::MachineSpec spec = images::spec_for(image_, recipe_.settings);
  spec.root = boot_root_.folder + "/root.erofs";
  spec.initramfs = boot_files_.emplace(cat(folder_, "/", new_sandbox_id())) / "initramfs";
  images::write_initramfs(spec.initramfs, image_, read_text(spec.agent));
  guest_.emplace(backend_, spec, cat(folder_, "/", new_sandbox_id()), control_.stop).start();
  run_tool("note", {});
}

void Builder::run_tool(const char* action, const machine::BlockingMachine::OnOutput& on_output) {
  protocol::NewProcess new_process;
  new_process.argv = {tool_path(), action};
  const machine::BlockingMachine::CommandResult ran =
      guest_.value().command("exec", protocol::to_map(new_process), on_output, recipe_.limits.timeout, true);
  if (ran.status.exit_code != 0)
    throw Failure(Code::template_failed, "the program that collects its files " + ran.ending());
}

images::CacheEntry Builder::pack(const std::string& key) {
  return cached(cache_, "root " + key, control_, [&](const std::string& folder) {
    control_.progress("packing the root file system");
    images::pack(jail::Jail::of(config_), layers_, recipe_.limits.size, backend_.has_own_kernel(), folder, control_);
  });
}

}  // namespace sandpool::templates
