#include "server/audit_entry.h"

#include <algorithm>
#include <array>

namespace sandpool::server {
namespace {

constexpr std::array<std::string_view, 6> kSubjects{"sandbox", "checkpoint", "template", "volume", "secret", "preview"};
constexpr size_t kLongestSubject = 128;

/// Anything else may be a path or a command in the wrong field.
std::string_view if_a_name(std::string_view text) {
  const auto fits = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  return text.size() <= kLongestSubject && std::ranges::all_of(text, fits) ? text : "?";
}

}  // namespace

AuditEntry::AuditEntry(uint64_t connection, const std::string& op, bool routine, const protocol::Map& arguments)
    : routine_(routine), fields_{{"connection", connection}, {"op", if_a_name(op)}} {
  note(arguments);
}

void AuditEntry::note(const protocol::Map& map) {
  for (const auto& [name, value] : map) {
    const auto* const subject = std::ranges::find(kSubjects, name);
    if (subject == kSubjects.end() || !(value.get_if<std::string>() || value.get_if<protocol::Bytes>())) continue;
    std::erase_if(fields_, [&](const log::Field& field) { return field.key == *subject; });
    fields_.emplace_back(*subject, if_a_name(value.text()));
  }
}

void AuditEntry::finish(const Owner& owner, const protocol::Map* reply) {
  std::string outcome = reply != nullptr ? "ok" : "abandoned";
  for (size_t i = 0; reply != nullptr && i < reply->size(); ++i) {
    const auto& [name, value] = (*reply)[i];
    if (name == "error") outcome = value["code"].text();
    if (const auto* result = value.get_if<protocol::Map>(); result != nullptr && name == "result") note(*result);
  }
  if (routine_ && outcome != "permission_denied") return;
  fields_.emplace_back("outcome", outcome);
  fields_.emplace_back("ms", elapsed(began_).count());
  audit::record("request", owner, fields_);
}

}  // namespace sandpool::server
