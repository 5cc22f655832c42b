// Runs the three steps of the script that fetches a sandbox's commits.
#include <fcntl.h>

#include <filesystem>

#include "client/fetch_script.h"
#include "client/workspace/shipment.h"
#include "core/text.h"

namespace sandpool {
namespace {

constexpr uint64_t kLargestPack = 4 * kGiB;
constexpr Millis kLongestPacking = std::chrono::minutes(15);
constexpr size_t kLongestComplaint = 4 * kKiB;

std::vector<std::string> step(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"/bin/sh", "-c", kFetchScript, "fetch"});
  return arguments;
}

std::string run_on_host(const FetchOptions& options, std::vector<std::string> arguments, const Fd& input) {
  std::string complaint;
  try {
    return git::run_program(options.repository, step(std::move(arguments)), input, true, [&](std::string_view line) {
      if (complaint.size() < kLongestComplaint) complaint += cat(line, "\n");
    });
  } catch (const Failure& failure) {
    throw Failure(complaint.empty() ? failure.error().code : Code::conflict,
                  cat("cannot fetch into ", quote(options.repository), ": ",
                      complaint.empty() ? failure.what() : trim(complaint)));
  }
}

void receive_pack(Client& client, const std::string& sandbox, const FetchOptions& options, std::string known,
                  const Fd& into) {
  protocol::Exec pack;
  pack.argv = step({"pack", options.revision});
  pack.cwd = options.cwd;
  pack.timeout = kLongestPacking;
  pack.stdin_data = {std::move(known)};
  uint64_t size = 0;
  std::string complaint;
  const protocol::ExecResult packed = client.exec(sandbox, pack, [&](std::string_view event, std::string_view data) {
    if (event != "stdout") return void(complaint += data.substr(0, kLongestComplaint - complaint.size()));
    if (size + data.size() > kLargestPack)
      throw Failure(Code::too_large, cat("the commits take more than ", format_size(kLargestPack), "; fetch fewer"));
    write_at(into, std::exchange(size, size + data.size()), data, "the commits");
  });
  if (packed.exit_code != 0)
    throw Failure(Code::not_found,
                  cat("git failed in the sandbox: ", packed.timed_out ? "it took too long" : trim(complaint)));
}

}  // namespace

Fetched fetch_commits(Client& client, const std::string& sandbox, const FetchOptions& options) {
  const protocol::Value info = client.call("list", {{"sandbox", sandbox}})["sandboxes"].items().at(0);
  const std::string& id = info["sandbox"].text();
  const std::string branch =
      options.branch.value_or("sandpool/" + (info["name"].is_nil() ? id.substr(0, 11) : info["name"].text()));
  FetchOptions where = options;
  Listing listing;
  try {
    listing = listing_in(client, id);
    where.cwd = resolve_path(protocol::kWorkspaceFolder, options.cwd.value_or(""));
  } catch (const Failure& failure) {  // with no listing, all of the history comes
    if (failure.error().code != Code::not_found && failure.error().code != Code::unsupported) throw;
  }
  const std::string top = cat(protocol::kWorkspaceFolder, "/");
  const std::string folder = std::filesystem::path(where.cwd.value_or("") + "/").lexically_normal();
  const std::string history = folder.starts_with(top) ? value_in(listing, kHistoryKey + folder.substr(top.size())) : "";
  const std::string prefix = folder == top ? value_in(listing, kPrefixKey) : "";

  const git::TemporaryFolder scratch;
  const Fd given = open_file(scratch.path() + "/given", O_RDWR | O_CREAT);
  write_at(given, 0, join(split(history, ' '), "\n") + "\n", "the commits");
  const Fd pack = open_file(scratch.path() + "/pack", O_RDWR | O_CREAT);
  receive_pack(client, id, where, run_on_host(options, {"known"}, given), pack);
  const std::string taken = run_on_host(
      options, {"take", branch, options.force ? "true" : "false", prefix, prefix.empty() ? "" : history}, pack);
  const auto words = split(trim(taken), ' ');
  return {branch, std::string(words.at(0)), std::stoull(std::string(words.at(1)))};
}

}  // namespace sandpool
