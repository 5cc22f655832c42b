#include "client/cli/output.h"

#include <unistd.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "client/cli/status_line.h"
#include "core/fd.h"
#include "core/text.h"
#include "protocol/replies.h"

namespace sandpool::cli {
namespace {

using Json = nlohmann::ordered_json;

struct ToJson {
  Json operator()(std::monostate /*nil*/) const { return nullptr; }
  Json operator()(const auto& plain) const { return plain; }
  Json operator()(const protocol::Bytes& bytes) const { return bytes.data; }

  Json operator()(const protocol::Array& items) const {
    Json array = Json::array();
    for (const protocol::Value& item : items) array.push_back(std::visit(*this, item.storage()));
    return array;
  }

  Json operator()(const protocol::Map& map) const {
    Json object = Json::object();
    for (const auto& [key, value] : map) {
      object[key] = std::visit(*this, value.storage());
      const auto* bytes = value.get_if<protocol::Bytes>();
      if (bytes != nullptr && !is_utf8(bytes->data)) object[key + "_hex"] = hex(bytes->data);
    }
    return object;
  }
};

size_t characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

void print_line(std::string_view text) {
  StatusLine::end();
  write_all(STDOUT_FILENO, cat(text, "\n"), "the output");
}

void print_json(const protocol::Value& value, bool indented) {
  print_line(std::visit(ToJson(), value.storage()).dump(indented ? 2 : -1, ' ', true, Json::error_handler_t::replace));
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.at(0).size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths.at(i) = std::max(widths.at(i), characters(printable(row[i])));
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      line.append(cell).append(widths[i] - characters(cell) + 2, ' ');
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

void warn(std::string_view text) {
  StatusLine::end();
  std::string safe;
  for (const std::string_view line : split(text, '\n')) safe += printable(line) + "\n";
  std::fputs(cat("sandpool: ", safe).c_str(), stderr);
}

void print_error(const Error& error, bool json) {
  if (json) return print_json(protocol::Map{{"error", protocol::error_value(error)}});
  warn(cat(error.message, " [", code_name(error.code), "]"));
}

}  // namespace sandpool::cli
