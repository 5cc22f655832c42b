// Holds the protocol's page and the SDKs against the table of ops.
#include "protocol/ops.h"

#include <filesystem>
#include <set>

#include "core/fd.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

/// A message's fields, with a `?` after each that may be left out.
struct FieldNames {
  void required(std::string_view name, auto& /*value*/) { names.emplace_back(name); }
  void optional(std::string_view name, auto& /*value*/) { names.push_back(cat(name, is_result ? "" : "?")); }
  template <class T>
  void optional(std::string_view name, std::optional<T>& /*value*/) {
    names.push_back(cat(name, "?"));
  }
  void nullable(std::string_view name, auto& value) { optional(name, value); }

  bool is_result = false;
  std::vector<std::string> names;
};

template <class Message>
std::vector<std::string> fields_of(bool is_result) {
  FieldNames visitor{is_result};
  Message().fields(visitor);
  return visitor.names;
}

std::string as_cell(const std::vector<std::string>& names) {
  return names.empty() ? " " : cat(" `", join(names, "`, `"), "` ");
}

/// The rows of all tables with that heading.
std::vector<std::string> rows_below(std::string_view heading) {
  const std::string page = read_text(SANDPOOL_SOURCE "/docs/protocol.md");
  std::vector<std::string> rows;
  bool inside = false;
  for (const std::string_view line : split(page, '\n')) {
    if (inside && line.starts_with("| `")) rows.emplace_back(line);
    inside = line.starts_with(heading) || (inside && line.starts_with("|"));
  }
  return rows;
}

std::string sources_in(const std::string& folder, std::string_view extension) {
  std::string all;
  for (const auto& file : std::filesystem::directory_iterator(SANDPOOL_SOURCE "/" + folder)) {
    if (file.path().extension() == extension) all += read_text(file.path());
  }
  return all;
}

TEST_CASE("the protocol's page has a row for each op of the table with its arguments and its result") {
  const std::vector<std::string> rows = rows_below("| op | arguments | result |");
  auto check_row = [&]<class Row>(Row /*only its type*/) {
    const std::string wanted = cat("| `", Row::kInfo.name, "` |", as_cell(fields_of<typename Row::Arguments>(false)),
                                   "|", as_cell(fields_of<typename Row::Result>(true)), "|");
    INFO("docs/protocol.md needs a row that starts with:\n" << wanted);
    CHECK(std::ranges::any_of(rows, [&](const std::string& row) { return row.starts_with(wanted); }));
  };
  protocol::AllOps::for_each(check_row);
  INFO("the page has an op that the table lacks, or has one twice");
  CHECK(rows.size() <= protocol::all_ops().size());
}

TEST_CASE("the protocol's page explains each field of the entries in results") {
  const auto check_table = [](std::string_view heading, const std::vector<std::string>& fields) {
    std::set<std::string> explained;
    for (const std::string& row : rows_below(heading)) {
      for (const std::string_view name : split(split(row, '|').at(1), ',')) explained.emplace(trim(name));
    }
    std::set<std::string> wanted;
    for (const std::string& field : fields) wanted.insert(cat("`", field.substr(0, field.find('?')), "`"));
    CHECK(explained == wanted);
  };
  check_table("| field of an entry in `sandboxes`", fields_of<protocol::SandboxInfo>(true));
  check_table("| field of an entry in `results`", fields_of<protocol::Shown>(true));
  check_table("| field of an entry in `pools`", fields_of<protocol::PoolStats>(true));
  check_table("| field of `store`", fields_of<protocol::StoreStats>(true));
}

TEST_CASE("the Python SDK sends each op of the table and knows its arguments") {
  const std::string sdk = sources_in("client/python/src/sandpool", ".py");
  const auto has = [&](const auto&... parts) { return sdk.find(cat(parts...)) != std::string::npos; };
  auto check_op = [&]<class Row>(Row /*only its type*/) {
    const bool wanted = !Row::kInfo.has(protocol::kNotInSdk);
    INFO("op " << Row::kInfo.name << ": add a method to client/python, or give its row the trait kNotInSdk");
    if (wanted) CHECK(has("\"", Row::kInfo.name, "\""));
    for (const std::string& field : wanted ? fields_of<typename Row::Arguments>(false) : std::vector<std::string>()) {
      const std::string name = field.substr(0, field.find('?'));
      const std::string stem = name.ends_with("_ms") ? name.substr(0, name.size() - 3) : name;
      INFO("argument " << name);
      CHECK((has("\"", name, "\"") || has(stem, "=") || has(" ", stem, ": ")));
    }
  };
  protocol::AllOps::for_each(check_op);
}

TEST_CASE("the SDKs and the CLI send no op that the table lacks") {
  const std::string clients =
      sources_in("client/python/src/sandpool", ".py") + sources_in("client", ".cpp") + sources_in("client/cli", ".cpp");
  std::set<std::string> sent;
  for (const std::string_view call : {"call(\"", "submit(\"", "channel.open(\"", "link.request(\"", "pour(\""}) {
    for (size_t at = 0; (at = clients.find(call, at)) != std::string::npos;) {
      at += call.size();
      sent.insert(clients.substr(at, clients.find('"', at) - at));
    }
  }
  CHECK(sent.size() > 40);
  for (const protocol::OpInfo& op : protocol::all_ops()) sent.erase(std::string(op.name));
  CAPTURE(sent);
  CHECK(sent.empty());
}

}  // namespace
}  // namespace sandpool::testing
