#include "config/mirrors.h"

#include <algorithm>
#include <array>

#include "core/address.h"
#include "core/error.h"
#include "core/text.h"

namespace sandpool {
namespace {

constexpr const char* kPipMirror = "PIP_INDEX_URL";
constexpr const char* kNpmMirror = "npm_config_registry";
constexpr const char* kAptMirror = "SANDPOOL_APT_MIRROR";

/// With its port, if it has one. Empty unless the text has an HTTP URL.
std::string_view host_in(std::string_view text) {
  const size_t start = std::min(text.find("http://"), text.find("https://"));
  if (start == std::string_view::npos) return {};
  text.remove_prefix(text.find("//", start) + 2);
  text = text.substr(0, text.find_first_of("/ \n"));
  return text.substr(text.rfind('@') + 1);
}

bool is_url(std::string_view text) {
  return text.starts_with("http") && !host_in(text).empty() && printable(text) == text &&
         text.find_first_of(" #&\\") == std::string_view::npos;
}

}  // namespace

void add_mirrors(const Variables& mirrors, Variables& env) {
  for (const auto& [tool, given] : mirrors) {
    const std::string url(trim(given));
    if (tool != "pip" && tool != "npm" && tool != "apt")
      throw Failure(Code::bad_request,
                    cat("there is no mirror for ", quote(tool), "; ", suggest(tool, {"pip", "npm", "apt"})));
    if (!is_url(url) && !(tool == "apt" && url.starts_with("deb "))) {
      throw Failure(Code::bad_request, cat("the mirror for ", tool, " is ", quote(url),
                                           "; give a URL that starts with https:// or http://",
                                           tool == "apt" ? ", or lines of a sources.list" : ""));
    }
    env.emplace(tool == "pip" ? kPipMirror : tool == "npm" ? kNpmMirror : kAptMirror, url);
    if (tool == "pip") env.emplace("UV_DEFAULT_INDEX", url);
    if (tool == "pip" && url.starts_with("http:")) env.emplace("PIP_TRUSTED_HOST", host_in(url));
  }
}

std::vector<std::string> apt_mirror_command(const Variables& env) {
  if (!env.contains(kAptMirror)) return {};
  return {"/bin/sh", "-ec", R"(cd /etc/apt
for file in sources.list sources.list.d/debian.sources sources.list.d/ubuntu.sources; do
  [ -e $file ] || continue
  case $SANDPOOL_APT_MIRROR in
    http*) sed -i -E "s#https?://[^/ ]+/(debian|ubuntu)#${SANDPOOL_APT_MIRROR%/}#" $file ;;
    *) rm $file ;;
  esac
done
case $SANDPOOL_APT_MIRROR in deb*) printf '%s\n' "$SANDPOOL_APT_MIRROR" >sources.list ;; esac)"};
}

bool has_mirror_by_address(const Variables& env) {
  return std::ranges::any_of(std::array{kPipMirror, kNpmMirror, kAptMirror}, [&](const char* name) {
    const auto found = env.find(name);
    const std::string_view host = found != env.end() ? host_in(found->second) : "";
    return !host.empty() && (host.starts_with('[') || Address::parse(host.substr(0, host.find(':'))));
  });
}

}  // namespace sandpool
