// Runs the stages of the image builder, each in a jail and a folder of its own, and takes what they leave.
#pragma once

#include "images/cache.h"
#include "jail/jail.h"

namespace sandpool::images {

inline constexpr auto kLongestStage = std::chrono::hours(1);

/// For downloading: the network, but it can run nothing that it has fetched.
jail::Policy fetch_policy();
/// Likewise, for skopeo.
jail::Policy pull_policy();
/// The daemon's own, for those two.
std::vector<std::string> proxy_variables();
/// For packing and unpacking: no network.
jail::Policy pack_policy();
/// Likewise, but the packages' own programs run.
jail::Policy install_policy();
jail::ResourceLimits stage_limits();

/// A stage's folder, which is removed with this object. What is in it may be hostile, so no link is followed, and any
/// other kind of file than the one asked for is a Failure. The stage must have ended.
class StageFolder {
 public:
  explicit StageFolder(std::string path);
  StageFolder(const StageFolder&) = delete;
  StageFolder& operator=(const StageFolder&) = delete;
  ~StageFolder();

  const std::string& path() const { return path_; }
  Fd open(const std::string& name) const;
  void copy_file(const std::string& name, const std::string& into) const;
  /// One that holds only files.
  void copy_folder(const std::string& name, const std::string& into) const;

 private:
  std::string path_;
};

/// Leaves root.erofs, root.tar.zst, vmlinux, modules/, spare-modules/ and kvm-modules/ in `folder`. `script` is the
/// text of build-debian-image.
void build_image(const jail::Jail& jail, std::string_view script, const std::vector<std::string>& packages,
                 uint64_t limit, const std::string& folder, const BuildControl& control);

}  // namespace sandpool::images
