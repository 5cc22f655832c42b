// What the CLI prints. Text that came from a guest or another client is escaped on the way.
#pragma once

#include "core/error.h"
#include "protocol/value.h"

namespace sandpool::cli {

void print_line(std::string_view text);
/// One line, unless `indented`. Bytes that are not UTF-8 become U+FFFD, and such a field gains an exact twin named
/// `<field>_hex`.
void print_json(const protocol::Value& value, bool indented = false);
/// The first row is the heading.
void print_table(const std::vector<std::vector<std::string>>& rows);
/// To stderr, after the program's name.
void warn(std::string_view text);
void print_error(const Error& error, bool json);

}  // namespace sandpool::cli
