// A Dockerfile's words: their quotes, escapes and variables. Everything here throws `bad_request`.
#pragma once

#include "protocol/fields.h"

namespace sandpool::images::dockerfile {

/// Of a word, once its variables are filled in. It is the most that Linux allows for one argument.
inline constexpr size_t kLongestWord = 128 * 1024 - 1;

/// All that divides words. Text that is not empty once it is trimmed therefore has a word.
inline constexpr std::string_view kBlanks = " \t\n\v\f\r";

std::string_view trim_blanks(std::string_view text);

/// Divides at the spaces that are outside quotes, and leaves each word as it is written.
protocol::Strings split_words(std::string_view text, char escape);

struct Expander {
  const protocol::StringMap& variables;
  char escape = '\\';

  /// Fills in the variables, and takes the quotes and escapes away.
  std::string word(std::string_view text) const;
  /// As in a shell's here-document, quotes are ordinary letters.
  std::string document(std::string_view text) const;
};

}  // namespace sandpool::images::dockerfile
