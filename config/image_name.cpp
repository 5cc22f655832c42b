#include "config/image_name.h"

#include "core/error.h"
#include "core/text.h"

namespace sandpool {

ImageName::ImageName(std::string_view text) {
  constexpr size_t kLongest = 512;
  constexpr std::string_view kLower = "abcdefghijklmnopqrstuvwxyz0123456789._-";
  const std::string any_case = cat(kLower, "ABCDEFGHIJKLMNOPQRSTUVWXYZ");
  const auto has_only = [](std::string_view part, std::string_view letters) {
    return !part.empty() && part[0] != '-' && part.find_first_not_of(letters) == std::string_view::npos;
  };
  std::string_view rest = text.substr(text.starts_with("docker://") ? 9 : 0);
  const std::string_view digest = rest.substr(std::min(rest.find('@'), rest.size()));
  rest.remove_suffix(digest.size());
  const size_t colon = rest.find_last_of(":/");
  const std::string_view tag = colon != std::string_view::npos && rest[colon] == ':' ? rest.substr(colon) : "";
  rest.remove_suffix(tag.size());
  whole = cat(rest, !digest.empty() ? digest : tag.empty() ? ":latest" : tag);

  const std::string_view first = rest.substr(0, rest.find('/'));
  const bool has_registry = first != rest && (first == "localhost" || first.find_first_not_of(kLower) != first.npos ||
                                              first.find('.') != first.npos);
  registry = has_registry ? first : kDefaultRegistry;
  if (has_registry) rest.remove_prefix(first.size() + 1);
  const bool is_sound = text.size() <= kLongest && has_only(registry, any_case + ":[]") &&
                        has_only(rest, cat(kLower, "/")) && std::isalnum(rest[0]) != 0 &&
                        (tag.empty() || has_only(tag.substr(1), any_case)) &&
                        (digest.empty() || has_only(digest.substr(1), cat(kLower, ":")));
  if (!is_sound) {
    throw Failure(Code::bad_request, cat(quote(text),
                                         " is not an image's name; write it in lower case, like "
                                         "alpine:3.20 or registry.example.com/team/app:1"));
  }
}

bool ImageName::is_on_loopback() const {
  const std::string host = registry.substr(0, registry.find(':', registry.rfind(']') + 1));
  return host == "localhost" || host == "[::1]" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

}  // namespace sandpool
