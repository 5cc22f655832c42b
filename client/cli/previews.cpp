// `sandpool preview`.
#include "protocol/ops/previews.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

int list_previews(Client& client, const Options& options) {
  const protocol::Value listed = client.call("list_previews", {{"sandbox", options.sandbox}});
  std::vector<std::vector<std::string>> rows{{"PORT", "ACCESS", "EXPIRES IN", "URL"}};
  for (const protocol::PreviewInfo& one : protocol::from_result<protocol::PreviewList>(listed).previews) {
    rows.push_back({cat(one.port), one.token ? "private" : "public",
                    format_duration(std::max(Millis(one.expires_ms) - wall_clock(), Millis(0))), one.url});
  }
  options.json ? print_json(listed) : print_table(rows);
  return 0;
}

/// The first label of its host.
std::string preview_in(std::string_view url) {
  if (const size_t scheme = url.find("://"); scheme != std::string_view::npos) url.remove_prefix(scheme + 3);
  return std::string(url.substr(0, url.find('.')));
}

}  // namespace

int preview(const Options& options) {
  const std::string& which = options.source;
  const bool is_port =
      !which.empty() && which.size() < 10 && which.find_first_not_of("0123456789") == std::string::npos;
  if (!is_port && !options.undo && (!which.empty() || options.is_public || options.ttl))
    throw Failure(Code::bad_request, "a preview needs a port, as in `sandpool preview SANDBOX 8000`");
  Client client = connect(options);
  if (which.empty() && !options.undo) return list_previews(client, options);
  protocol::Map request{{"sandbox", options.sandbox}};
  if (is_port) request.emplace_back("port", uint64_t{std::stoul(which)});
  if (!is_port && !which.empty()) request.emplace_back("preview", preview_in(which));
  if (options.is_public) request.emplace_back("public", true);
  if (const auto ttl = duration(options.ttl, "--ttl")) request.emplace_back("ttl_ms", protocol::to_value(*ttl));
  const protocol::Value result = client.call(options.undo ? "revoke_previews" : "add_preview", std::move(request));
  if (options.json) print_json(result);
  if (!options.json && !options.undo) print_line(result["url"].text());
  return 0;
}

}  // namespace sandpool::cli
