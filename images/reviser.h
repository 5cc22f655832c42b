// A new version of a packed workspace, made from the last one and an archive of the changes. That is far quicker than
// packing it afresh, and yet has nothing of the files that were replaced or removed.
#pragma once

#include "images/stages.h"

namespace sandpool::images {

/// It works in a jail, in a new folder inside `folder`. Everything blocks, and throws `unsupported` if the old version
/// cannot be revised in this way.
class Reviser {
 public:
  Reviser(const jail::Jail& jail, const Fd& changes, uint64_t limit, const std::string& folder,
          const BuildControl& control)
      : jail_(jail), changes_(changes), limit_(limit), work_(folder + "/revise"), control_(control) {}

  /// The result gives the next piece of the new image, or an empty one at its end.
  std::function<std::string_view()> revise_image(const std::string& old_path);
  Fd revise_archive(const std::string& old_path);

 private:
  void run(const char* kind, const Fd& old) const;

  const jail::Jail& jail_;
  const Fd& changes_;
  uint64_t limit_;
  StageFolder work_;
  const BuildControl& control_;
};

}  // namespace sandpool::images
