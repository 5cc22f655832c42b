// What the supervisor keeps of a machine beside its VMM, so that the next daemon can take the machine over.
#pragma once

#include "machine/origin.h"

namespace sandpool::machine {

struct MachineLabel {
  std::string name;
  bool batching = true;
  std::string origin;  ///< The id of its manifest, or the key of its configured template.
  store::Hardware hardware;
  uint64_t shared_bytes = 0;

  void fields(auto& v) {
    v.required("name", name);
    v.required("batching", batching);
    v.required("origin", origin);
    v.required("hardware", hardware);
    v.required("shared_bytes", shared_bytes);
  }
};

/// The origin's files stay open, so checkpoints work even if its template is rebuilt or deleted meanwhile.
supervisor::Belongings belongings_of(const std::string& name, bool batching,
                                     const std::shared_ptr<const Origin>& origin);

/// The manifest of a surviving machine's origin, unless that is a configured template. Throws `corrupt`.
std::optional<store::Manifest> manifest_in(const supervisor::Files& files);
/// It lacks its back end. `manifest` is the one that those files have, if any.
Origin origin_of(const MachineLabel& label, const supervisor::Files& files, store::Pin manifest);

}  // namespace sandpool::machine
