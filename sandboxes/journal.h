// The journal: what the next daemon must know of a sandbox to take it over. docs/store.md has the format.
//
// Each machine has its own, in a file in memory that the supervisor keeps. So a write waits for no disk, and damage
// costs one sandbox. A write counts once it has returned, and not at all if it is cut short.
#pragma once

#include "config/config.h"
#include "core/fd.h"
#include "protocol/ops/previews.h"
#include "protocol/ops/sandboxes.h"

namespace sandpool::sandboxes {

/// It covers the labels that the supervisor keeps, too.
inline constexpr uint32_t kJournalVersion = 1;

/// Its times are in nanoseconds of the host's monotonic clock, as no machine outlives a boot of the host.
struct JournalEntry {
  std::string id;
  uint64_t uid = 0;
  protocol::Acquire terms;
  uint64_t began = 0;
  uint64_t expires = 0;
  uint64_t written = 0;  ///< If a sandbox has two machines, the one that was written last is its own.
  bool warm = false;
  std::optional<std::string> tenant;
  std::optional<std::string> parent;
  std::optional<bool> paused;
  std::optional<protocol::Bytes> workspace;  ///< Its manifest, if the machine's origin lacks it.
  /// The latest addresses that it has looked up, each with a space and the name. None if it has never had a network.
  std::optional<protocol::Strings> resolved;
  std::optional<std::string> ending_code;  ///< With `ending`, the error for later requests.
  std::optional<std::string> ending;
  std::optional<std::vector<protocol::Preview>> previews;

  void fields(auto& v) {
    v.required("id", id);
    v.required("uid", uid);
    v.required("terms", terms);
    v.required("began", began);
    v.required("expires", expires);
    v.required("written", written);
    v.required("warm", warm);
    v.optional("tenant", tenant);
    v.optional("parent", parent);
    v.optional("paused", paused);
    v.optional("workspace", workspace);
    v.optional("resolved", resolved);
    v.optional("ending_code", ending_code);
    v.optional("ending", ending);
    v.optional("previews", previews);
  }
};

struct JournalContents {
  JournalEntry entry;
  std::shared_ptr<const TemplateConfig> settings;
};

class JournalWriter {
 public:
  /// `blank_page` is the file's start in memory. Give it only if the file is blank: it saves the system calls.
  void write(const Fd& file, JournalEntry entry, const std::shared_ptr<const TemplateConfig>& settings,
             std::span<char> blank_page = {});

 private:
  struct EncodedSettings {
    std::string bytes;
    uint64_t checksum = 0;
  };

  std::string buffer_;
  /// Most sandboxes share theirs with a template.
  std::map<std::shared_ptr<const TemplateConfig>, EncodedSettings> encoded_settings_;
};

/// Makes it blank. The supervisor then kills the machine if the daemon ends.
void clear_journal(const Fd& file);
/// Throws `corrupt`, or `unsupported` for another version's.
JournalContents read_journal(const Fd& file);

}  // namespace sandpool::sandboxes
