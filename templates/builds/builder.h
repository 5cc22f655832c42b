// Carries out a recipe, from its input to a root file system. All of it blocks.
#pragma once

#include "templates/builds/root.h"

namespace sandpool::templates {

class Builder {
 public:
  /// Its machines and its input lie in `folder`. Of `config` it reads only what never changes.
  Builder(const Config& config, const Recipe& recipe, const vmm::Backend& backend, std::string folder,
          const images::BuildControl& control, machine::BlockingMachine::OnOutput on_output);

  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  /// Brings the cache back within its bounds.
  ~Builder();

  /// Takes every step. The rest is for after that.
  void build(const Fd& input);

  const Root& root() const { return *stages_.back(); }
  /// Then its root is that of its site's `debian`, and needs no packing.
  bool is_plain_debian() const { return is_plain_debian_; }
  const BuildSite& site() const { return site_; }
  /// Of its image or its Dockerfile. A command that is not to be the service is left out.
  const images::ImageSettings& image_settings() const { return image_settings_; }

 private:
  BuildInput receive(const Fd& input, uint64_t size) const;
  void get_debian();
  images::Plan make_plan();
  const images::PulledImage& pull(const std::string& name);
  void select_from_context(const images::Plan& plan, const BuildInput& context);
  BuildInput files_of(const std::string& title, const images::Selection& selection);
  void build_stage(const images::Stage& stage, const std::vector<BuildInput>& layers);
  void take_step(Root& root, const images::Step& step);
  void point_apt_at_mirror(Root& root);
  void choose_service(const images::Plan& plan);
  void take_own_steps(const std::vector<BuildInput>& copies);

  const Config& config_;
  const Recipe& recipe_;
  BuildSite site_;
  std::map<std::string, images::PulledImage> images_;
  std::map<const images::Selection*, BuildInput> from_context_;
  std::vector<std::unique_ptr<Root>> stages_;
  std::set<const Root*> on_mirror_;
  images::ImageSettings image_settings_;
  bool is_plain_debian_ = false;
};

/// Where the daemon keeps the layers that it has downloaded.
std::string layers_folder(const Config& config);

}  // namespace sandpool::templates
