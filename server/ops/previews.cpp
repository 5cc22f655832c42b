// The handlers of protocol/ops/previews.h.
#include <nettle/memops.h>

#include "server/checks.h"
#include "server/connection.h"
#include "server/ops/handlers.h"
#include "server/relay.h"

namespace sandpool::server {
namespace {

using protocol::InSandbox;
using protocol::Preview;
using sandboxes::Sandboxes;

constexpr size_t kMostPreviews = 64;
constexpr Millis kUsualPreviewTtl = std::chrono::hours(1);
/// A gateway repeats its offer every second.
constexpr Millis kLongestGatewaySilence = std::chrono::seconds(10);
/// An open connection outlasts its preview by no more than this.
constexpr Millis kRecheckEvery{500};

bool has_expired(const Preview& preview) { return Millis(preview.expires_ms) <= wall_clock(); }

std::vector<Preview> previews_of(const sandboxes::Sandbox& sandbox) {
  std::vector<Preview> previews = sandbox.info().previews;
  std::erase_if(previews, has_expired);
  return previews;
}

protocol::PreviewInfo describe(const Preview& preview, const PreviewGateway& gateway) {
  if (gateway.url.empty() || elapsed(gateway.heard) > kLongestGatewaySilence) {
    throw Failure(Code::dependency_failed,
                  "no gateway serves this daemon's previews; start sandpool-gateway, or use `sandpool forward`");
  }
  std::string url = cat(gateway.url, preview.token ? "/?sandpool_token=" : "/", preview.token.value_or(""));
  return {preview, url.replace(url.find('*'), 1, preview.preview)};
}

// Each has a new origin, where no page of an earlier one can have left a script.
io::Task<protocol::PreviewInfo> add_preview(Request& request, InSandbox<protocol::AddPreview> wanted,
                                            Sandboxes& sandboxes, const PreviewGateway& gateway) {
  require_within("port", wanted.port, 1, UINT16_MAX);
  const Millis ttl = wanted.ttl.value_or(kUsualPreviewTtl);
  require_within("ttl_ms", ttl.count(), 1, kLongestDuration.count());
  std::vector<Preview> previews = previews_of(*request.sandbox());
  if (previews.size() >= kMostPreviews)
    throw Failure(Code::quota_exceeded, cat("the sandbox has ", kMostPreviews, " previews already; revoke some"));
  previews.push_back({cat(wanted.port, "-", request.sandbox()->id(), "-", hex(random_bytes(8))), wanted.port,
                      wanted.is_public ? std::nullopt : std::optional(hex(random_bytes(20))),
                      static_cast<uint64_t>((wall_clock() + ttl).count())});
  const protocol::PreviewInfo added = describe(previews.back(), gateway);
  co_await sandboxes.set_previews(request.sandbox(), std::move(previews));
  co_return added;
}

protocol::PreviewList list_previews(Request& request, const InSandbox<protocol::Empty>& /*arguments*/,
                                    const PreviewGateway& gateway) {
  protocol::PreviewList listed;
  for (const Preview& one : previews_of(*request.sandbox())) listed.previews.push_back(describe(one, gateway));
  return listed;
}

io::Task<> revoke_previews(Request& request, const InSandbox<protocol::RevokePreviews>& which, Sandboxes& sandboxes) {
  std::vector<Preview> previews = request.sandbox()->info().previews;
  const auto is_meant = [&](const Preview& one) {
    return which.preview.value_or(one.preview) == one.preview && which.port.value_or(one.port) == one.port;
  };
  if (std::erase_if(previews, is_meant) == 0 && (which.preview || which.port))
    throw Failure(Code::not_found, "the sandbox has no such preview; see `sandpool preview SANDBOX`");
  return sandboxes.set_previews(request.sandbox(), std::move(previews));
}

void require_gateway(const Request& request) {
  if (!request.connection().is_proxy())
    throw Failure(Code::permission_denied, cat("only a user in proxy_uids may use `", request.op(), "`"));
}

void serve_previews(Request& request, const protocol::ServePreviews& offer, PreviewGateway& gateway) {
  require_gateway(request);
  const std::string& url = offer.url;
  if ((!url.starts_with("http://*.") && !url.starts_with("https://*.")) || url.size() > 300 || printable(url) != url)
    throw Failure(Code::bad_request, "field 'url' is not like https://*.example.com");
  gateway = {url, Clock::now()};
}

protocol::FoundTenant find_tenant(Request& request, const protocol::FindTenant& wanted, const Sandboxes& sandboxes) {
  require_gateway(request);
  const Sandboxes::Handle sandbox = sandboxes.visitable(wanted.id);
  if (!sandbox || sandbox->info().owner.uid != request.owner().uid || sandbox->info().owner.tenant.empty())
    throw Failure(Code::not_found, "none of your tenants has a detached sandbox with that id");
  return {sandbox->info().owner.tenant};
}

struct Visit {
  Sandboxes::Handle sandbox;
  Preview preview;
};

Visit admit(const protocol::VisitPreview& visitor, const Sandboxes& sandboxes) {
  const std::vector<std::string_view> parts = split(visitor.preview, '-');
  const Sandboxes::Handle sandbox = parts.size() == 4 ? sandboxes.visitable(cat(parts[1], "-", parts[2])) : nullptr;
  if (!sandbox) throw Failure(Code::not_found, "the sandbox of this preview has ended");
  const std::string given = visitor.token.value_or("");
  for (const Preview& one : sandbox->info().previews) {
    if (one.preview != visitor.preview || has_expired(one)) continue;
    if (!one.token ||
        (given.size() == one.token->size() && memeql_sec(given.data(), one.token->data(), given.size()) != 0))
      return {sandbox, one};
    throw Failure(Code::permission_denied, "this preview is private; open the whole link that you were given");
  }
  throw Failure(Code::permission_denied, "this preview has expired or has been revoked; ask for a new link");
}

Preview check_preview(Request& request, const protocol::VisitPreview& visitor, const Sandboxes& sandboxes) {
  require_gateway(request);
  return admit(visitor, sandboxes).preview;
}

io::Task<protocol::Carried> connect_preview(Request& request, protocol::ConnectPreview visitor,
                                            const Sandboxes& sandboxes) {
  require_gateway(request);
  request.open_input({}, true);
  const Visit visit = admit(visitor, sandboxes);
  visit.sandbox->note_use();
  if (!visit.sandbox->takes_calls()) co_await visit.sandbox->wake_regardless();
  io::Timer timer(request.connection().loop());
  std::function<void()> recheck = [&] {
    timer.after(kRecheckEvery, recheck);
    request.attempt([&] { admit(visitor, sandboxes); });
  };
  timer.after(kRecheckEvery, recheck);
  Relay relay(request, *visit.sandbox,
              {"connect",
               protocol::to_map(protocol::Connect{visit.preview.port}),
               {true, visitor.window},
               0,
               Relay::Input::stream});
  co_await relay.run();
  co_return relay.result<protocol::Carried>();
}

}  // namespace

void add_preview_ops(Router& router, Sandboxes& sandboxes, PreviewGateway& gateway) {
  router.add<"add_preview">(add_preview, sandboxes, gateway);
  router.add<"list_previews">(list_previews, gateway);
  router.add<"revoke_previews">(revoke_previews, sandboxes);
  router.add<"serve_previews">(serve_previews, gateway);
  router.add<"find_tenant">(find_tenant, sandboxes);
  router.add<"check_preview">(check_preview, sandboxes);
  router.add<"connect_preview">(connect_preview, sandboxes);
}

}  // namespace sandpool::server
