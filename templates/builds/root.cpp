#include "templates/builds/root.h"

#include <fcntl.h>

#include "images/debian.h"
#include "protocol/codec.h"

namespace sandpool::templates {
namespace {

constexpr const char* kRefusedFile = "/refused";

std::string tool_path() { return cat(protocol::guest::kBuildFolder, "/changes"); }

std::shared_ptr<Fd> open_shared(const std::string& path) { return std::make_shared<Fd>(open_file(path, O_RDONLY)); }

std::string encoded(const protocol::Array& values) {
  std::string bytes;
  protocol::encode(values, bytes);
  return bytes;
}

images::Layer layer_of(const std::string& title, const images::Selection& source, const BuildInput& input,
                       const images::CopyStep& how, int64_t time) {
  return {source.text ? "text" : "place",       title, input.file, how.to, how.owner, time, how.mode,
          source.text ? source.paths.at(0) : ""};
}

std::vector<images::Layer> layers_for_mounts(const std::string& title, const images::RunStep& step,
                                             const std::vector<BuildInput>& inputs) {
  std::vector<images::Layer> layers;
  const int64_t time = wall_clock().count() / 1000;
  auto input = inputs.begin();
  for (const images::RunStep::Mount& mount : step.mounts) {
    layers.push_back({"hide", title, nullptr, mount.path});
    layers.push_back(mount.files
                         ? layer_of(title, *mount.files, *input++, {{}, mount.path, mount.owner, mount.mode}, time)
                         : images::Layer{"folders", title, nullptr, mount.path, mount.owner, time, mount.mode});
  }
  return layers;
}

/// A name is refused before its port is known. An address has its port.
std::string advice_on(const std::set<std::string>& refused, bool has_dockerfile) {
  if (refused.empty()) return "";
  return cat(". The build was not allowed to reach ", join(refused, ", "), "; if it needs to, ",
             has_dockerfile ? cat("build with --network ", join(refused, ","), " (build_network in a template's file)")
                            : cat("give the step network = [\"", join(refused, "\", \""), "\"]"));
}

}  // namespace

Root::Root(BuildSite& site, const Root* parent) : site_(site) {
  if (parent != nullptr) {
    std::tie(layers_, key_, digests_) = std::tie(parent->layers_, parent->key_, parent->digests_);
    return;
  }
  key_ = cat(site.backend.has_own_kernel(), " ", site.recipe.limits.size, " ",
             images::digest(read_text(libexec_path("sandpool-flatten"))));
}

void Root::add_debian() {
  layers_.push_back({"changes", "Debian's root", open_shared(site_.debian.folder + "/root.tar.zst")});
  key_ += " debian " + digests_.emplace_back(site_.debian.build_id);
}

void Root::add_layer(const std::string& title, const BuildInput& layer) {
  layers_.push_back({"image", title, layer.file});
  key_ += " layer " + digests_.emplace_back(layer.digest);
}

// Many commands succeed without a host that they need. So one that was refused any is good only under the same rules.
const images::CacheEntry& Root::take_step(const std::string& title, const protocol::Array& inputs, bool is_counted,
                                          const std::function<void(const std::string&)>& work,
                                          const std::string& rules) {
  bool was_cached = true;
  const auto obtain = [&](const protocol::Array& key) {
    return cached(site_.cache, encoded(key), site_.control, [&](const std::string& folder) {
      was_cached = false;
      write_text(folder + "/rules", rules);
      write_text(folder + kRefusedFile, "");
      work(folder);
    });
  };
  images::CacheEntry& entry = site_.held.emplace_back(obtain({"step", key_, inputs}));
  if (!read_text(entry.folder + kRefusedFile).empty() && read_text(entry.folder + "/rules") != rules)
    entry = obtain({"step", key_, inputs, rules});
  if (was_cached && is_counted) {
    site_.control.progress(title + ": cached");
    ++site_.cached_steps;
    guest_.reset();
  }
  if (is_counted) digests_.push_back(entry.build_id);
  key_ = entry.build_id;
  return entry;
}

// The files' own times would spoil the cache, and a fixed one would hide a change from make and from Python.
int64_t Root::take_step(const std::string& title, const protocol::Array& inputs, bool is_counted) {
  const images::CacheEntry& entry = take_step(title, inputs, is_counted, [&](const std::string& folder) {
    write_text(folder + "/time", cat(wall_clock().count() / 1000));
    if (is_counted) site_.control.progress(title);
  });
  return std::stoll(read_text(entry.folder + "/time"));
}

void Root::copy_archive(const std::string& title, const BuildInput& archive, const protocol::BuildStep& step,
                        const TemplateConfig& settings) {
  guest_.reset();
  const int64_t time = take_step(title, {archive.digest, step.to, step.user, settings.cwd, settings.user});
  if (!settings.cwd.empty()) layers_.push_back({"folder", title, nullptr, settings.cwd, settings.user, time});
  layers_.push_back({"copy", title, archive.file, step.to, step.user, time});
}

void Root::copy(const std::string& title, const images::CopyStep& step, const std::vector<BuildInput>& inputs) {
  guest_.reset();
  images::CopyStep how{{}, step.to + (inputs.size() > 1 ? "/" : ""), step.owner, step.mode};
  protocol::Array key{"copy", how.to, how.owner, how.mode};
  for (const BuildInput& input : inputs) key.emplace_back(input.digest);
  const int64_t time = take_step(title, key);
  for (size_t i = 0; i < inputs.size(); ++i)
    layers_.push_back(layer_of(title, step.sources.at(i), inputs[i], how, time));
}

// A running sandbox gets the folder too, which is far quicker than to start another.
void Root::make_folder(const std::string& title, const images::FolderStep& step) {
  const int64_t time = take_step(title, {"folder", step.path, step.owner}, false);
  layers_.push_back({"folders", title, nullptr, step.path, step.owner, time});
  const protocol::guest::Prepare prepare{{"root", step.path}};
  if (guest_ && (!step.owner.empty() || !guest_->machine->call("prepare", protocol::to_map(prepare)).ok()))
    guest_.reset();
}

void Root::run(const std::string& title, const images::RunStep& step, const std::vector<BuildInput>& inputs,
               const std::string& folder_owner) {
  protocol::Array key{
      protocol::to_value(step.argv),         protocol::to_value(step.env), step.cwd, step.user, folder_owner,
      step.is_cached ? "" : new_sandbox_id()};
  for (const images::RunStep::Mount& mount : step.mounts) key.insert(key.end(), {mount.path, mount.owner, mount.mode});
  for (const BuildInput& input : inputs) key.emplace_back(input.digest);
  if (step.is_offline) key.emplace_back("offline");
  const uint64_t written = site_.written;
  const std::string rules = join(step.network.value_or(site_.recipe.settings.network), " ");
  const auto work = [&](const std::string& folder) {
    if (!guest_ || !step.mounts.empty()) boot(layers_for_mounts(title, step, inputs));
    site_.control.progress(title);
    try {
      const std::vector<std::string> refused = run_in_guest(title, step, folder_owner);
      write_text(folder + kRefusedFile, join(refused, "\n"));
      collect_changes(step, open_file(folder + "/changes.tar", O_WRONLY | O_CREAT | O_EXCL));
    } catch (const Failure& failure) {
      throw Failure(failure.error().code, cat(title, " failed: ", failure.what()));
    }
  };
  const images::CacheEntry& entry = take_step(title, key, true, work, rules);
  const std::string refused = read_text(entry.folder + kRefusedFile);
  if (!refused.empty() && !step.is_offline) {
    for (const std::string_view target : split(refused, '\n')) site_.refused.emplace(target);
  }
  if (!step.mounts.empty()) guest_.reset();
  layers_.push_back({"changes", title, open_shared(entry.folder + "/changes.tar")});
  site_.written = written;
  count_written(size_of(*layers_.back().file));
}

std::vector<std::string> Root::run_in_guest(const std::string& title, const images::RunStep& step,
                                            const std::string& folder_owner) {
  const Recipe& recipe = site_.recipe;
  machine::BlockingMachine& guest = guest_->machine.value();
  network::Firewall::Settings firewall{"build of " + recipe.settings.name, recipe.owner,
                                       parse_network_rules(step.network.value_or(recipe.settings.network))};
  firewall.on_refusal = [&site = site_](const std::string& target, std::string_view why) {
    site.on_output("stderr", cat("sandpool: refused ", target, ", as ", why, "\n"));
  };
  firewall.reports_addresses = true;
  const std::shared_ptr<network::RefusalLog> refused = firewall.refused;
  guest.connect(site_.jail, recipe.network, std::move(firewall));

  protocol::NewProcess process;
  std::tie(process.argv, process.env) = std::tie(step.argv, step.env);
  process.cwd = step.cwd.empty() ? "/" : step.cwd;
  // The working folder is made for its owner, unless a step has yet to add that user.
  if (!guest.call("prepare", protocol::to_map(protocol::guest::Prepare{{folder_owner, process.cwd}})).ok())
    guest.call("prepare", protocol::to_map(protocol::guest::Prepare{{"root", process.cwd}})).value();
  process.user = step.user.empty() ? "root" : step.user;
  process.timeout = std::min(step.timeout.value_or(Millis::max()), recipe.limits.timeout);
  const machine::BlockingMachine::CommandResult ran =
      guest.command("exec", protocol::to_map(process), site_.on_output, *process.timeout);
  const std::vector<std::string> targets = refused->since(0);
  if (ran.status.exit_code == 0) return targets;
  if (step.is_offline) throw Failure(Code::template_failed, cat("it ", ran.ending(), ". It has --network=none"));
  site_.refused.insert(targets.begin(), targets.end());
  throw Failure(Code::template_failed, cat("it ", ran.ending(), advice_on(site_.refused, title.starts_with("line"))));
}

void Root::collect_changes(const images::RunStep& step, const Fd& changes) {
  protocol::Strings arguments{"take"};
  for (const images::RunStep::Mount& mount : step.mounts) arguments.push_back(mount.path);
  run_tool(std::move(arguments), [&](std::string_view stream, std::string_view data) {
    if (stream != "stdout") return;
    count_written(data.size());
    write_all(changes.get(), data, site_.cache.root);
  });
}

void Root::count_written(uint64_t bytes) {
  const uint64_t most = site_.recipe.limits.size;
  if ((site_.written += bytes) <= most) return;
  throw Failure(Code::too_large, cat("the commands have written more than ", format_size(most),
                                     "; write less, or have the operator raise builds.size"));
}

void Root::boot(std::vector<images::Layer> mounts) {
  guest_.reset();
  guest_.reset(new Guest{io::OwnedFolder(site_.new_path())});
  Root with_tool(site_, this);
  std::ranges::move(mounts, std::back_inserter(with_tool.layers_));
  with_tool.layers_.push_back(
      {"program", "the build's own tool", open_shared(libexec_path("sandpool-changes")), tool_path()});
  with_tool.pack(guest_->files.path());

  site_.control.progress("starting a sandbox for the build");
  vmm::MachineSpec spec = images::spec_for(site_.debian, site_.recipe.settings);
  spec.root = guest_->files / "root.erofs";
  spec.initramfs = guest_->files / "initramfs";
  images::write_initramfs(spec.initramfs, site_.debian, read_text(spec.agent));
  guest_->machine.emplace(site_.backend, spec, site_.new_path(), site_.control.stop).start();
  run_tool({"note"}, {});
}

void Root::run_tool(protocol::Strings arguments, const machine::BlockingMachine::OnOutput& on_output) {
  protocol::NewProcess process;
  process.argv = std::move(arguments);
  process.argv.insert(process.argv.begin(), tool_path());
  const machine::BlockingMachine::CommandResult ran =
      guest_->machine.value().command("exec", protocol::to_map(process), on_output, site_.recipe.limits.timeout, true);
  if (ran.status.exit_code != 0)
    throw Failure(Code::template_failed, "the program that collects its files " + ran.ending());
}

BuildInput Root::select(const std::string& title, const images::Selection& selection) {
  const std::string key =
      encoded({"select", key_, protocol::to_value(selection.paths), selection.unpacks, selection.keeps_times});
  const images::CacheEntry& entry =
      site_.held.emplace_back(cached(site_.cache, key, site_.control, [&](const std::string& folder) {
        const std::vector<Fd> chosen = images::select(site_.jail, layers_, {{title, selection}},
                                                      site_.recipe.limits.size, site_.new_path(), site_.control);
        io::copy_sparse(chosen.at(0), open_file(folder + "/files.tar", O_WRONLY | O_CREAT | O_EXCL), folder);
        write_text(folder + "/digest", images::digest_of(chosen.at(0)));
      }));
  return {open_shared(entry.folder + "/files.tar"), read_text(entry.folder + "/digest")};
}

void Root::pack(const std::string& folder) const {
  site_.control.progress("packing the root file system");
  images::pack(site_.jail, layers_, site_.recipe.limits.size, site_.backend.has_own_kernel(), folder, site_.control);
}

}  // namespace sandpool::templates
