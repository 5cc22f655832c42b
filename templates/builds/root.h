// One root file system in the making, as a list of layers. All of it blocks.
//
// Each step leaves a layer in the cache, under a key that covers all before it. A sandbox is booted only for commands
// that are not cached, and serves until a step changes the files from outside.
#pragma once

#include <set>

#include "core/text.h"
#include "images/layers.h"
#include "machine/blocking_machine.h"
#include "templates/builds/recipe.h"

namespace sandpool::templates {

/// What all the stages of one build share.
struct BuildSite {
  const jail::Jail& jail;
  const Recipe& recipe;
  const vmm::Backend& backend;
  std::string folder;  ///< For its machines and its files.
  const images::BuildControl& control;
  machine::BlockingMachine::OnOutput on_output;
  images::Cache cache;
  images::CacheEntry debian;  ///< Every template has its kernel.
  std::vector<images::CacheEntry> held;
  uint64_t written = 0;  ///< By all commands so far.
  uint64_t cached_steps = 0;
  std::set<std::string> refused;  ///< What any command so far was not allowed to reach.

  std::string new_path() const { return cat(folder, "/", new_sandbox_id()); }
};

/// A file that a build was given, or has made.
struct BuildInput {
  std::shared_ptr<Fd> file;
  std::string digest;
};

class Root {
 public:
  /// It starts with the layers of any `parent`.
  explicit Root(BuildSite& site, const Root* parent = nullptr);

  void add_debian();
  void add_layer(const std::string& title, const BuildInput& layer);
  /// As a template file's step does.
  void copy_archive(const std::string& title, const BuildInput& archive, const protocol::BuildStep& step,
                    const TemplateConfig& settings);
  /// There is an input for each of its sources.
  void copy(const std::string& title, const images::CopyStep& step, const std::vector<BuildInput>& inputs);
  void make_folder(const std::string& title, const images::FolderStep& step);
  /// There is an input for each of its mounts that has files. `folder_owner` gets a working folder that is missing.
  void run(const std::string& title, const images::RunStep& step, const std::vector<BuildInput>& inputs = {},
           const std::string& folder_owner = "root");
  /// Ends its sandbox.
  void finish() { guest_.reset(); }

  BuildInput select(const std::string& title, const images::Selection& selection);
  /// Leaves root.erofs in `folder`.
  void pack(const std::string& folder) const;
  /// Stands for all of its layers.
  const std::string& key() const { return key_; }
  /// One for each of its layers that has files.
  const protocol::Strings& digests() const { return digests_; }

 private:
  struct Guest {
    io::OwnedFolder files;
    std::optional<machine::BlockingMachine> machine;
  };

  /// Gives the entry for a step with these inputs, which becomes the root's key. `rules` are a command's.
  const images::CacheEntry& take_step(const std::string& title, const protocol::Array& inputs, bool is_counted,
                                      const std::function<void(const std::string& folder)>& work,
                                      const std::string& rules = {});
  /// For a step that the host does. Gives the time for its files.
  int64_t take_step(const std::string& title, const protocol::Array& inputs, bool is_counted = true);
  /// Gives what it was not allowed to reach.
  std::vector<std::string> run_in_guest(const std::string& title, const images::RunStep& step,
                                        const std::string& folder_owner);
  void collect_changes(const images::RunStep& step, const Fd& changes);
  void count_written(uint64_t bytes);
  void boot(std::vector<images::Layer> mounts);
  void run_tool(protocol::Strings arguments, const machine::BlockingMachine::OnOutput& on_output);

  BuildSite& site_;
  std::vector<images::Layer> layers_;
  std::string key_;
  protocol::Strings digests_;
  std::unique_ptr<Guest> guest_;
};

}  // namespace sandpool::templates
