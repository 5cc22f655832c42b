// What a saved machine's memory depends on, and whether it can run here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sandpool::store {

struct Traits {
  std::string backend;
  std::string isolation;
  std::string release;  ///< The first two numbers of the VMM's version.
  /// The set of devices, as sandpool asks for it. A back end that changes its own must still restore the older ones.
  uint64_t layout = 2;
  std::string cpu;
  uint64_t tsc_khz = 0;
  /// The series of the host's kernel, such as 6.1, if the back end needs the same one. Older manifests never have it.
  std::optional<std::string> kernel;

  void fields(auto& v) {
    v.required("backend", backend);
    v.required("isolation", isolation);
    v.required("release", release);
    v.required("layout", layout);
    v.required("cpu", cpu);
    v.required("tsc_khz", tsc_khz);
    v.optional("kernel", kernel);
  }
};

/// Empty if memory that was saved with the one can be restored with the other. Otherwise what has changed.
std::string misfit(const Traits& saved, const Traits& here);

}  // namespace sandpool::store
