#include "templates/builds/builder.h"

#include <unistd.h>

#include "config/mirrors.h"
#include "core/logs/log.h"
#include "images/debian.h"
#include "images/dockerfile/planner.h"

namespace sandpool::templates {
namespace {

constexpr size_t kSpareSteps = 4096;
constexpr size_t kPiece = 256 * kKiB;

std::vector<const images::Selection*> selections_of(const images::Step& step) {
  std::vector<const images::Selection*> all;
  if (const auto* copy = std::get_if<images::CopyStep>(&step.work)) {
    for (const images::Selection& source : copy->sources) all.push_back(&source);
  } else if (const auto* run = std::get_if<images::RunStep>(&step.work)) {
    for (const images::RunStep::Mount& mount : run->mounts) {
      if (mount.files) all.push_back(&*mount.files);
    }
  }
  return all;
}

}  // namespace

std::string layers_folder(const Config& config) { return config.cache_dir + "/layers"; }

Builder::Builder(const Config& config, const Recipe& recipe, const vmm::Backend& backend, std::string folder,
                 const images::BuildControl& control, machine::BlockingMachine::OnOutput on_output)
    : config_(config),
      recipe_(recipe),
      site_{jail::Jail::of(config),
            recipe,
            backend,
            std::move(folder),
            control,
            std::move(on_output),
            {config.cache_dir + "/builds", recipe.scope, kSpareSteps, recipe.limits.cache, recipe.fresh}} {}

Builder::~Builder() {
  stages_.clear();
  site_.held.clear();
  site_.debian = {};
  try {
    tidy(site_.cache);
    images::drop_old_layers(layers_folder(config_), recipe_.limits.cache);
  } catch (const std::exception& exception) {
    log::warning("cannot tidy the cache", {{"error", exception.what()}});
  }
}

void Builder::build(const Fd& input) {
  const BuildInput context = recipe_.dockerfile ? receive(input, recipe_.dockerfile->context) : BuildInput();
  std::vector<BuildInput> layers;
  std::vector<BuildInput> copies;
  for (const uint64_t size : recipe_.layers.value_or(std::vector<uint64_t>())) layers.push_back(receive(input, size));
  for (const protocol::BuildStep& step : recipe_.steps)
    copies.push_back(step.copy ? receive(input, *step.copy) : BuildInput());
  if (char extra = 0; input && TEMP_FAILURE_RETRY(read(input.get(), &extra, 1)) > 0)
    throw Failure(Code::bad_request, "the input is longer than the sizes in 'layers' and 'steps' say; correct them");

  const images::Plan plan = make_plan();
  for (const std::string& name : plan.unused_arguments)
    site_.control.progress(cat("the build argument ", quote(name), " is not used; no ARG of the target declares it"));
  choose_service(plan);
  select_from_context(plan, context);
  get_debian();
  for (const images::Stage& stage : plan.stages) {
    if (!stages_.empty()) stages_.back()->finish();
    build_stage(stage, layers);
  }
  take_own_steps(copies);
  stages_.back()->finish();
  is_plain_debian_ = plan.stages.back().on_debian && root().digests().size() == 1;
}

BuildInput Builder::receive(const Fd& input, uint64_t size) const {
  const auto file = std::make_shared<Fd>(io::nameless_file(site_.folder));
  images::Digester digester;
  std::string buffer(kPiece, '\0');
  while (size > 0) {
    const size_t got =
        check(TEMP_FAILURE_RETRY(read(input.get(), buffer.data(), std::min(size, kPiece))), "cannot read the input");
    if (got == 0)
      throw Failure(Code::bad_request, "the input is shorter than the sizes in 'layers' and 'steps' say; send it all");
    digester.add({buffer.data(), got});
    write_all(file->get(), {buffer.data(), got}, site_.folder);
    size -= got;
  }
  return {file, digester.finish()};
}

void Builder::get_debian() {
  const jail::MissingLayers& lacks = site_.jail.missing_layers();
  if (!recipe_.settings.packages.empty() && lacks.contains("namespaces") && lacks.contains("landlock")) {
    throw Failure(Code::unsupported,
                  "this host's jail could not hold the packages' own scripts; start from an image that has them");
  }
  site_.debian = recipe_.settings.packages.empty()
                     ? images::ensure_image(config_, {}, site_.control)
                     : images::ensure_image(config_, site_.cache, recipe_.settings, recipe_.limits.size, site_.control);
}

images::Plan Builder::make_plan() {
  if (const auto& file = recipe_.dockerfile) {
    return images::dockerfile::plan(
        images::dockerfile::parse(file->text.data),
        {file->target, file->args, [this](const std::string& name) { return pull(name).settings; }});
  }
  if (recipe_.image.empty()) return {{{.on_debian = !recipe_.layers}}};
  return {{{.image = recipe_.image, .settings = pull(recipe_.image).settings}}};
}

const images::PulledImage& Builder::pull(const std::string& name) {
  if (const auto found = images_.find(name); found != images_.end()) return found->second;
  const images::Puller puller(site_.jail, layers_folder(config_), recipe_.scope, recipe_.pulls, recipe_.limits.size);
  const bool details = recipe_.dockerfile || recipe_.service.value_or(false);
  return images_[name] = puller.pull(ImageName(name), details, site_.new_path(), site_.control);
}

// Most images' commands are a shell, or a job that is not meant to run in a build.
void Builder::choose_service(const images::Plan& plan) {
  images::ImageSettings& settings = image_settings_ = plan.stages.back().settings;
  const Service& own = recipe_.settings.service;
  if (!own.start.empty()) settings.health_check.clear();
  const bool has_command = !settings.entrypoint.empty() || !settings.command.empty();
  const bool is_needed = own.start.empty() && (own.ready_port != 0 || !own.ready.empty());
  if (recipe_.service.value_or(is_needed || (own.start.empty() && plan.has_health_check && has_command))) {
    if (has_command) return;
    throw Failure(Code::bad_request, "it has no CMD or ENTRYPOINT to start as its service; add one, or give `start`");
  }
  if (has_command && recipe_.dockerfile && !recipe_.service && own.start.empty())
    site_.control.progress("its CMD will not be started; to have that running in each sandbox, build with --service");
  settings.entrypoint = settings.command = settings.health_check = {};
}

// All at once, so that the context is unpacked only once, and a missing file is found before any command has run.
void Builder::select_from_context(const images::Plan& plan, const BuildInput& context) {
  std::vector<std::pair<std::string, images::Selection>> wanted;
  std::vector<const images::Selection*> places;
  for (const images::Stage& stage : plan.stages) {
    for (const images::Step& step : stage.steps) {
      for (const images::Selection* selection : selections_of(step)) {
        if (selection->stage || selection->text) continue;
        wanted.emplace_back(step.title, *places.emplace_back(selection)).second.keeps_times = false;
      }
    }
  }
  if (wanted.empty()) return;
  std::vector<Fd> archives = images::select(site_.jail, {{"changes", "the context", context.file}}, wanted,
                                            recipe_.limits.size, site_.new_path(), site_.control);
  for (size_t i = 0; i < places.size(); ++i) {
    const auto file = std::make_shared<Fd>(std::move(archives[i]));
    from_context_[places[i]] = {file, images::digest_of(*file)};
  }
}

BuildInput Builder::files_of(const std::string& title, const images::Selection& selection) {
  if (selection.stage) return stages_.at(*selection.stage)->select(title, selection);
  if (!selection.text) return from_context_.at(&selection);
  const auto file = std::make_shared<Fd>(io::memory_file("text"));
  write_at(*file, 0, *selection.text, "a here-document");
  return {file, images::digest(cat(selection.paths.at(0), "/", *selection.text))};
}

void Builder::build_stage(const images::Stage& stage, const std::vector<BuildInput>& layers) {
  const Root* parent = stage.parent ? stages_.at(*stage.parent).get() : nullptr;
  Root& root = *stages_.emplace_back(std::make_unique<Root>(site_, parent));
  if (on_mirror_.contains(parent)) on_mirror_.insert(&root);
  if (stage.on_debian) root.add_debian();
  for (size_t i = 0; i < layers.size(); ++i) root.add_layer(cat("layer ", i + 1, " of ", layers.size()), layers[i]);
  if (!stage.image.empty()) {
    for (size_t i = 0; const images::PulledImage::Layer& layer : pull(stage.image).layers) {
      root.add_layer(cat("layer ", ++i, " of ", quote(stage.image)),
                     {std::make_shared<Fd>(io::duplicate(layer.file)), layer.digest});
    }
  }
  for (const images::Step& step : stage.steps) take_step(root, step);
}

void Builder::take_step(Root& root, const images::Step& step) {
  std::vector<BuildInput> inputs;
  for (const images::Selection* selection : selections_of(step)) inputs.push_back(files_of(step.title, *selection));
  if (const auto* folder = std::get_if<images::FolderStep>(&step.work)) return root.make_folder(step.title, *folder);
  if (const auto* copy = std::get_if<images::CopyStep>(&step.work)) return root.copy(step.title, *copy, inputs);
  images::RunStep run = std::get<images::RunStep>(step.work);
  run.env.insert(recipe_.settings.env.begin(), recipe_.settings.env.end());
  if (!run.network) run.network = recipe_.dockerfile.value().network;
  point_apt_at_mirror(root);
  root.run(step.title, run, inputs);
}

void Builder::point_apt_at_mirror(Root& root) {
  const images::RunStep step{apt_mirror_command(recipe_.settings.env), recipe_.settings.env};
  if (!step.argv.empty() && on_mirror_.insert(&root).second) root.run("pointing APT at its mirror", step);
}

void Builder::take_own_steps(const std::vector<BuildInput>& copies) {
  Root& root = *stages_.back();
  const TemplateConfig settings = with_image(recipe_.settings, image_settings_);
  point_apt_at_mirror(root);
  for (size_t i = 0; i < recipe_.steps.size(); ++i) {
    protocol::BuildStep step = recipe_.steps[i];
    step.to = destination_of(step, settings.cwd);
    const std::string title =
        cat("step ", i + 1, " of ", recipe_.steps.size(), " (",
            step.copy ? cat("copy ", step.title.empty() ? "" : quote(step.title) + " ", "to ", quote(step.to))
                      : "run " + machine::title_of(step.run),
            ")");
    step.copy ? root.copy_archive(title, copies[i], step, settings)
              : root.run(title, {step.run, settings.env, settings.cwd, step.user, {}, step.network, step.timeout}, {},
                         settings.user);
  }
}

}  // namespace sandpool::templates
