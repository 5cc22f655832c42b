// Divides a Dockerfile into its instructions. No library for C or C++ does that as Docker does.
#pragma once

#include "protocol/fields.h"

namespace sandpool::images::dockerfile {

struct HereDocument {
  std::string name;
  std::string text;
  bool expands = true;      ///< Its name is not in quotes.
  bool drops_tabs = false;  ///< They are still in `text`.
  /// As it is written among the instruction's words, without any space after the <<.
  std::string word;

  std::string content() const;
};

struct Instruction {
  size_t line = 0;
  std::string keyword;  ///< In capitals.
  std::vector<std::pair<std::string, std::string>> flags;
  /// What follows them, on one line.
  std::string rest;
  /// The same, if it is a JSON array of strings.
  std::optional<protocol::Strings> list;
  std::vector<HereDocument> documents;

  /// "line 3 (RUN make)"
  std::string title() const;
};

struct Syntax {
  char escape = '\\';
  std::vector<Instruction> instructions;
};

/// Throws `bad_request` or `unsupported`, with the line. It refuses every instruction and flag that cannot be built.
Syntax parse(std::string_view text);
/// Empty unless the text is a JSON array of strings.
std::optional<protocol::Strings> json_list(std::string_view text);

}  // namespace sandpool::images::dockerfile
