// Reading TOML files, with errors that name the file, line and key. Only for core's own sources.
#pragma once

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "config/config.h"
#include "core/error.h"
#include "core/text.h"

namespace sandpool {

inline toml::table parse_toml(std::string_view text, const std::string& file) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw Failure(Code::bad_request, cat(file, ":1: the file is UTF-16; save it as UTF-8"));
  }
  if (text.find('\0') != std::string_view::npos)
    throw Failure(Code::bad_request, cat(file, " is not text; give a TOML file"));
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const size_t number = error.source().begin.line;
    const auto lines = split(text, '\n');
    const std::string_view line = number >= 1 && number <= lines.size() ? trim(lines[number - 1]) : "";
    throw Failure(Code::bad_request, cat(file, ":", number, ": ", quote(line), ": ", printable(error.description()),
                                         is_utf8(text) ? "" : "; save the file as UTF-8"));
  }
}

/// Reads one table, and remembers which keys were asked for so that it can refuse the others.
class Section {
 public:
  Section(const toml::table& table, std::string file, std::string prefix)
      : table_(table), file_(std::move(file)), prefix_(std::move(prefix)) {}

  [[noreturn]] void fail(std::string_view key, std::string_view problem) const {
    const toml::node* node = table_.get(key);
    const auto line = (node != nullptr ? node->source() : table_.source()).begin.line;
    throw Failure(Code::bad_request, cat(file_, ":", line, ": ", printable(cat(prefix_, key)), ": ", problem));
  }

  bool has(std::string_view key) const { return table_.contains(key); }

  bool has_number(std::string_view key) const { return table_[key].is_integer(); }

  std::vector<std::string> keys() const {
    std::vector<std::string> names;
    for (const auto& entry : table_) names.emplace_back(entry.first.str());
    return names;
  }

  bool text(std::string_view key, std::string& out, std::string_view expected = "a string in quotes") {
    const toml::node* node = find(key);
    if (node != nullptr) out = as_text(key, *node, expected);
    return node != nullptr;
  }

  void version(uint32_t newest) {
    uint32_t given = newest;
    number("version", given, 1, UINT32_MAX);
    if (given > newest) fail("version", cat("this sandpool reads version ", newest, "; upgrade it"));
  }

  /// A string for the shell, or a list that is a program and its arguments.
  bool command(std::string_view key, std::vector<std::string>& argv) {
    if (table_[key].is_array()) {
      texts(key, argv);
    } else if (std::string script; text(key, script, "a command in quotes, or a list of a program and its arguments")) {
      argv = {"/bin/sh", "-c", script};
    }
    if (has(key) && (argv.empty() || argv[0].empty())) fail(key, "names no program; give one, or remove the key");
    return has(key);
  }

  void choice(std::string_view key, std::string& out, const std::vector<std::string_view>& choices) {
    if (text(key, out)) require_choice(key, out, choices);
  }

  void choices(std::string_view key, std::vector<std::string>& out, const std::vector<std::string_view>& choices) {
    texts(key, out);
    if (has(key) && out.empty()) fail(key, cat("is empty; list some of ", join(choices, ", "), ", or remove the key"));
    for (const std::string& value : out) require_choice(key, value, choices);
  }

  void flag(std::string_view key, bool& out) {
    const toml::node* node = find(key);
    if (node != nullptr && !node->is_boolean()) fail(key, "must be true or false, without quotes");
    if (node != nullptr) out = node->as_boolean()->get();
  }

  void path(std::string_view key, std::string& out) {
    if (!text(key, out)) return;
    if (out.empty()) fail(key, "is empty; give a path, or remove the key");
    if (out.starts_with("~/")) out = resolve_path(environment("HOME"), out.substr(2));
    out = resolve_path(std::filesystem::absolute(file_).parent_path().string(), out);
  }

  void number(std::string_view key, uint32_t& out, uint32_t least, uint32_t most) {
    if (const toml::node* node = find(key)) out = as_number(key, *node, least, most);
  }

  void size(std::string_view key, uint64_t& out, uint64_t least, uint64_t most) {
    const std::string expected = cat("a size such as \"512MiB\", from ", format_size(least), " to ", format_size(most));
    std::string written;
    if (!text(key, written, expected)) return;
    const auto bytes = parse_size(written);
    if (!bytes || *bytes < least || *bytes > most) fail(key, cat("must be ", expected, ", not ", quote(written)));
    out = (*bytes + kMiB - 1) / kMiB * kMiB;
  }

  void duration(std::string_view key, Millis& out, Millis least) {
    const std::string expected = cat("a duration such as \"30s\", from ", format_duration(least), " to 365d");
    std::string written;
    if (!text(key, written, expected)) return;
    const auto parsed = parse_duration(written);
    if (!parsed || *parsed < least) fail(key, cat("must be ", expected, ", not ", quote(written)));
    out = *parsed;
  }

  void duration_or_never(std::string_view key, std::optional<Millis>& out) {
    constexpr std::string_view kExpected = R"("never", or a duration such as "10m", from 1s to 365d)";
    std::string written;
    if (!text(key, written, kExpected)) return;
    out = parse_duration(written);
    if (written != "never" && out.value_or(Millis(0)) < std::chrono::seconds(1))
      fail(key, cat("must be ", kExpected, ", not ", quote(written)));
  }

  void texts(std::string_view key, std::vector<std::string>& out) {
    if (const toml::array* items = list(key)) {
      out.clear();
      for (const toml::node& item : *items) out.push_back(as_text(key, item, "a list of strings"));
    }
  }

  bool network_rules(std::string_view key, std::vector<std::string>& out) {
    texts(key, out);
    if (has(key)) check(key, [&] { parse_network_rules(out); });
    return has(key);
  }

  /// Blames the key for any Failure of `test`.
  template <class Test>
  void check(std::string_view key, Test test) const {
    try {
      test();
    } catch (const Failure& failure) {
      fail(key, failure.what());
    }
  }

  void numbers(std::string_view key, std::vector<uint32_t>& out) {
    if (const toml::array* items = list(key)) {
      for (const toml::node& item : *items) out.push_back(as_number(key, item, 0, UINT32_MAX));
    }
  }

  template <class Read>
  void section(std::string_view key, Read read) {
    const toml::node* node = find(key);
    if (node == nullptr) return;
    if (!node->is_table()) fail(key, cat("must be a table; write it as [", printable(cat(prefix_, key)), "]"));
    Section inner(*node->as_table(), file_, cat(prefix_, key, "."));
    read(inner);
    inner.refuse_unknown();
  }

  /// Each of the tables that are written as [[key]].
  template <class Read>
  void sections(std::string_view key, Read read) {
    const toml::node* node = find(key);
    if (node == nullptr) return;
    const std::string problem = cat("must be a list of tables; start each with [[", printable(cat(prefix_, key)), "]]");
    if (!node->is_array()) fail(key, problem);
    for (const toml::node& item : *node->as_array()) {
      if (!item.is_table()) fail(key, problem);
      Section inner(*item.as_table(), file_, cat(prefix_, key, "."));
      read(inner);
      inner.refuse_unknown();
    }
  }

  void refuse_unknown() const {
    for (const std::string& key : keys()) {
      if (std::ranges::find(known_, key) == known_.end()) {
        fail(key, cat("unknown key; ", suggest(key, {known_.begin(), known_.end()})));
      }
    }
  }

 private:
  void require_choice(std::string_view key, const std::string& value,
                      const std::vector<std::string_view>& choices) const {
    if (std::ranges::count(choices, value) == 0)
      fail(key, cat("unknown value ", quote(value), "; ", suggest(value, choices)));
  }

  const toml::node* find(std::string_view key) {
    known_.emplace_back(key);
    return table_.get(key);
  }

  const toml::array* list(std::string_view key) {
    const toml::node* node = find(key);
    if (node != nullptr && !node->is_array()) fail(key, "must be a list; put it in [ ]");
    return node != nullptr ? node->as_array() : nullptr;
  }

  std::string as_text(std::string_view key, const toml::node& node, std::string_view expected) const {
    if (!node.is_string()) fail(key, cat("must be ", expected));
    const std::string& value = node.as_string()->get();
    if (value.find('\0') != std::string::npos) fail(key, "must not contain a NUL character");
    return value;
  }

  uint32_t as_number(std::string_view key, const toml::node& node, uint32_t least, uint32_t most) const {
    const int64_t value = node.is_integer() ? node.as_integer()->get() : -1;
    if (value < least || value > most) fail(key, cat("must be a whole number from ", least, " to ", most));
    return static_cast<uint32_t>(value);
  }

  const toml::table& table_;
  std::string file_;
  std::string prefix_;
  std::vector<std::string> known_;
};

/// The keys that a template has both in the daemon's configuration and in a file of its own.
void read_template(Section& in, TemplateConfig& out);

}  // namespace sandpool
