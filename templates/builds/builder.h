// Carries out a recipe, from its input to a snapshot in the store. All of it blocks.
//
// Each step leaves a layer in the cache, under a key that covers all before it. A sandbox is booted only for commands
// that are not cached, and serves until a step changes the files from outside.
#pragma once

#include "images/layers.h"
#include "machine/blocking_machine.h"
#include "templates/builds/recipe.h"
#include "templates/snapshots.h"

namespace sandpool::templates {

class Builder {
 public:
  /// Its machines and its input lie in `folder`. Of `config` it reads only what never changes.
  Builder(const Config& config, const Owner& owner, const Recipe& recipe, const vmm::Backend& backend,
          std::string folder, const images::BuildControl& control, machine::BlockingMachine::OnOutput on_output);

  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  /// Brings the cache back within its bounds.
  ~Builder();

  store::Pin build(const Fd& input, store::Store& store);
  uint64_t cached_steps() const { return cached_steps_; }

 private:
  struct Input {
    Fd file;
    std::string digest;
  };

  Input receive(const Fd& input, uint64_t size) const;
  void lay_base(std::vector<Input> layers);
  void take_step(const protocol::BuildStep& step, const std::string& title, Input copied);
  void run_step(const protocol::BuildStep& step, const std::string& title, const Fd& changes);
  void count_written(uint64_t bytes);
  void boot();
  void run_tool(const char* action, const machine::BlockingMachine::OnOutput& on_output);
  /// `key` stands for all of `layers_`.
  images::CacheEntry pack(const std::string& key);

  const Config& config_;
  Owner owner_;
  const Recipe& recipe_;
  const vmm::Backend& backend_;
  std::string folder_;
  const images::BuildControl& control_;
  machine::BlockingMachine::OnOutput on_output_;
  images::Cache cache_;
  images::CacheEntry image_;
  std::vector<images::Layer> layers_;
  /// Stands for all of `layers_`.
  std::string chain_;
  uint64_t cached_steps_ = 0;
  std::vector<images::CacheEntry> held_;
  uint64_t written_ = 0;  ///< By all commands so far.
  images::CacheEntry boot_root_;
  std::optional<io::OwnedFolder> boot_files_;
  std::optional<machine::BlockingMachine> guest_;
};

}  // namespace sandpool::templates
