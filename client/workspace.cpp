#include "client/workspace.h"

#include <fcntl.h>
#include <sys/stat.h>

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
  Sender(Client& client, Survey& survey, const std::string& family)
      : client_(client), survey_(survey), family_(family), name_(family + survey.version) {}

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
    Shipment shipment(survey_, std::move(earlier));  // now, as the daemon does not wait long for a silent client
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

}  // namespace

std::string send_workspace(Client& client, const std::string& folder, const WorkspaceFiles& files,
                           const std::function<void()>& on_sending) {
  const Fd root = open_workspace_folder(folder);
  Survey survey(root, files);
  struct stat own {};
  fstat(root.get(), &own);
  Sender sender(client, survey, cat(own.st_dev, "-", own.st_ino, "/"));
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
  Listing earlier = listing_in(client, sandbox);
  Survey survey(root, files);
  const protocol::UpdateRequest request{{value_in(earlier, kVersionKey), force}, {}, true};
  Shipment shipment(survey, std::move(earlier));
  return protocol::from_result<protocol::Updated>(client.pour(
      "update_workspace", in_sandbox(sandbox, request), [&](const Client::Sink& sink) { shipment.send(sink, false); }));
}

bool source_has_workspace(Client& client, const protocol::LeaseTerms& terms) {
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
  const protocol::Acquired acquired = client.acquire(std::move(terms));
  try {
    sync_workspace(client, acquired.sandbox, folder, files, true);
  } catch (const Failure&) {
    fails_with({Code::not_found, Code::unavailable}, [&] { client.release(acquired.sandbox); });
    throw;
  }
  return acquired;
}

}  // namespace sandpool
