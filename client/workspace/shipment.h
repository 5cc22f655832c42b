// One state of a folder, and the archive that takes a daemon or a sandbox there from an earlier state.
#pragma once

#include <chrono>

#include "client/workspace/listing.h"
#include "client/workspace/selection.h"

namespace sandpool {

/// Of the files that the sandbox's workspace was last given.
Listing listing_in(Client& client, const std::string& sandbox);

/// Looks at each file that is to be sent, and reads none.
struct Survey {
  Survey(const Fd& root, const WorkspaceFiles& files);

  const Fd& root;
  Selection selection;
  std::string folder_id;
  /// Their keys in a listing.
  std::set<std::string> choices;
  std::vector<std::pair<std::string, struct stat>> entries;
  uint64_t bytes = 0;
  /// Names this state.
  std::string version;
  /// From then on, a write changes the version. Before, it might get the same time as the last one.
  std::chrono::system_clock::time_point settled;
};

class Shipment {
 public:
  /// With an empty `earlier`, it has everything. It runs git, which can take a while.
  Shipment(Survey& survey, Listing earlier, OldObjects old_objects);

  /// As it is if no file has changed since the survey.
  std::string listing() const;
  /// Such a file is sent as it is now, unless `exact`: then this throws `interrupted`.
  void send(const Client::Sink& sink, bool exact);

 private:
  void add_made(const std::string& folder, const std::string& prefix);

  Survey& survey_;
  Listing earlier_;
  /// What is sent besides the folder's own files: each file's path here, and in the workspace.
  std::vector<std::pair<std::string, std::string>> made_;
  /// The entries of the listing for all but the folder's own files.
  std::map<std::string, std::string> others_;
  std::set<std::string> unsettled_;  ///< They have changed since the survey.
};

}  // namespace sandpool
