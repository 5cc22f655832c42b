#include "client/workspace.h"

#include <fcntl.h>

#include <cstring>

#include "client/workspace/shipment.h"
#include "core/ids.h"
#include "core/text.h"

namespace sandpool {
namespace {

/// Each leaves a little unused room, and a pack of git's.
constexpr uint64_t kMostRevisions = 100;
/// It must fit in a frame, and in the daemon's reply.
constexpr size_t kLargestStoredListing = 15 * kMiB;
constexpr size_t kLargestListing = 256 * kMiB;

Fd open_workspace_folder(const std::string& folder) {
  return Fd(check(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), "cannot open the workspace's folder",
                  quote(folder)));
}

/// Whether the action fails with one of those codes, as the daemon's answer or our own. Any other error is thrown.
bool fails_with(std::initializer_list<Code> expected, const std::function<void()>& action) {
  try {
    action();
    return false;
  } catch (const Failure& failure) {
    if (std::ranges::count(expected, failure.error().code) == 0 || !failure.error().errno_name.empty()) throw;
    return true;
  }
}

class Sender {
 public:
  Sender(Client& client, Survey& survey)
      : client_(client), survey_(survey), family_(survey.folder_id + "/"), name_(family_ + survey.version) {}

  bool is_missing() {
    return fails_with({Code::not_found}, [&] { client_.call("find_workspace", {{"workspace", name_}}); });
  }

  std::string send() {
    protocol::LatestWorkspace latest;
    fails_with({Code::not_found}, [&] {
      latest =
          protocol::from_result<protocol::LatestWorkspace>(client_.call("latest_workspace", {{"workspace", name_}}));
    });
    Listing earlier = parse_listing(latest.listing.data);
    const bool can_revise =
        !earlier.empty() && std::strtoul(value_in(earlier, kRevisionsKey).c_str(), nullptr, 10) < kMostRevisions;
    const auto revise = [&] { put_as_it_is(std::move(earlier), latest.workspace); };
    if (!can_revise || fails_with({Code::not_found, Code::unsupported, Code::corrupt}, revise)) put_as_it_is({}, {});
    return name_;
  }

  const std::string& name() const { return name_; }

 private:
  void put_as_it_is(Listing earlier, const std::optional<std::string>& base) {
    // Now, as the daemon does not wait long for a silent client.
    Shipment shipment(survey_, std::move(earlier), OldObjects::dropped);
    const auto put = [&](bool exact) {
      protocol::PutWorkspace request{{name_}, {}, true, survey_.bytes, base};
      if (std::string listing = shipment.listing(); exact && listing.size() <= kLargestStoredListing)
        request.listing = {std::move(listing)};
      client_.pour("put_workspace", protocol::to_map(std::move(request)),
                   [&](const Client::Sink& sink) { shipment.send(sink, exact); });
    };
    // Of callers who come together, one sends it and the others wait for that. It may have done so by now.
    const auto find_or_put = [&] {
      while (is_missing() && fails_with({Code::conflict}, [&] { put(true); })) continue;
    };
    if (!fails_with({Code::interrupted}, find_or_put)) return;
    // A folder that is changing may come back to the state that was surveyed, so it gets a name that nobody will ask
    // for.
    name_ = family_ + hex(random_bytes(12));
    put(false);
  }

  Client& client_;
  Survey& survey_;
  std::string family_;
  std::string name_;
};

/// The listing comes from the guest, so it can only stop a sync, and never chooses what is sent.
void require_earlier_choices(const Listing& earlier, const Survey& survey) {
  for (const auto& [key, value] : earlier) {
    if (!key.starts_with(kChoiceKey) || survey.choices.contains(key)) continue;
    throw Failure(Code::conflict, cat("the workspace was sent with ", quote("--" + key.substr(strlen(kChoiceKey))),
                                      "; give that again"));
  }
}

protocol::Updated send_changes(Client& client, const std::string& sandbox, Survey& survey, bool force) {
  Listing earlier = listing_in(client, sandbox);
  if (!force && earlier.contains(kFolderKey) && earlier.at(kFolderKey) != survey.folder_id) {
    throw Failure(Code::conflict,
                  "the workspace came from another folder; name that one, or put this one in its place with `force`");
  }
  require_earlier_choices(earlier, survey);
  const protocol::UpdateRequest request{{value_in(earlier, kVersionKey), force}, {}, true};
  Shipment shipment(survey, std::move(earlier), OldObjects::kept);
  return protocol::from_result<protocol::Updated>(client.pour(
      "update_workspace", in_sandbox(sandbox, request), [&](const Client::Sink& sink) { shipment.send(sink, false); }));
}

}  // namespace

std::string send_workspace(Client& client, const std::string& folder, const WorkspaceFiles& files,
                           const std::function<void()>& on_sending) {
  const Fd root = open_workspace_folder(folder);
  Survey survey(root, files);
  Sender sender(client, survey);
  if (!sender.is_missing()) return sender.name();
  on_sending();
  return sender.send();
}

Listing listing_in(Client& client, const std::string& sandbox) {
  std::string encoded;
  client.call("workspace_files", {{"sandbox", sandbox}, {"stream", true}}, [&](auto /*event*/, std::string_view data) {
    if ((encoded += data).size() > kLargestListing)
      throw Failure(Code::too_large, "the sandbox's list of its workspace's files is too long to be true");
  });
  return parse_listing(encoded);
}

protocol::Updated sync_workspace(Client& client, const std::string& sandbox, const std::string& folder,
                                 const WorkspaceFiles& files, bool force) {
  const Fd root = open_workspace_folder(folder);
  Survey survey(root, files);
  return send_changes(client, sandbox, survey, force);
}

bool source_has_workspace(Client& client, const protocol::LeaseTerms& terms) {
  if (terms.image) return false;
  const protocol::Source source{terms.template_name, terms.checkpoint};
  return client.call("has_workspace", protocol::to_map(source))["has_workspace"].flag();
}

protocol::Acquired acquire_with_workspace(Client& client, protocol::Acquire terms, const std::string& folder,
                                          const WorkspaceFiles& files) {
  if (!source_has_workspace(client, terms)) {
    terms.workspace = send_workspace(client, folder, files);
    return client.acquire(std::move(terms));
  }
  if (terms.read_only.value_or(false))
    throw Failure(Code::bad_request,
                  "its checkpoint or template has a workspace, which keeps its mode; leave read-only out");
  const Fd root = open_workspace_folder(folder);
  Survey survey(root, files);
  // A retry may find a sandbox that is in use. It must not overwrite that with other files, or release it.
  const bool may_be_retry = terms.idempotency_key.has_value();
  if (may_be_retry) terms.labels["sandpool.workspace"] = survey.version;
  const protocol::Acquired acquired = client.acquire(std::move(terms));
  try {
    send_changes(client, acquired.sandbox, survey, true);
  } catch (const Failure&) {
    if (!may_be_retry) fails_with({Code::not_found, Code::unavailable}, [&] { client.release(acquired.sandbox); });
    throw;
  }
  return acquired;
}

}  // namespace sandpool
