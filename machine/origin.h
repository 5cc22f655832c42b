// What machines start from.
#pragma once

#include "store/store.h"
#include "vmm/vmm.h"

namespace sandpool::machine {

/// What a machine's unchanged memory is, so that a checkpoint need hold only the rest.
struct Origin {
  std::shared_ptr<const vmm::Backend> backend;
  /// One in the store, or else a configured template that its first checkpoint will copy there.
  store::Pin manifest;
  store::BaseSnapshot base;
  /// For one from the store: the memory that its machines share.
  uint64_t shared_bytes = 0;
  /// Likewise: its manifest, for the supervisor to keep.
  Fd manifest_file;
  /// Likewise: its root, if that had to be unpacked. Other origins with the same root share it while it is here.
  std::shared_ptr<const Fd> root;

  const std::string& id() const { return manifest ? manifest->id : base.key; }
  const store::Hardware& hardware() const { return manifest ? manifest->hardware : base.hardware; }
};

/// A template or a checkpoint, in memory and ready to be cloned. Its clones keep only the origin.
struct LoadedSnapshot {
  std::shared_ptr<const vmm::Snapshot> snapshot;
  std::shared_ptr<const Origin> origin;
  std::shared_ptr<const void> cache_entries;  ///< Of a configured template. They stay while this does.
};

}  // namespace sandpool::machine
