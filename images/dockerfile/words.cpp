#include "images/dockerfile/words.h"

#include <fnmatch.h>

#include "core/error.h"
#include "core/text.h"
#include "core/units.h"

namespace sandpool::images::dockerfile {
namespace {

constexpr size_t kDeepestVariable = 32;
constexpr size_t kLargestDocument = 1 * kMiB;
/// A pattern is tried on each part of its value.
constexpr size_t kLongestMatched = 1 * kKiB;

bool is_space(char letter) { return kBlanks.find(letter) != std::string_view::npos; }

/// Only * and ? are special in a variable's pattern.
bool fits(const std::string& pattern, const std::string& text) {
  return fnmatch(join(split(pattern, '['), "\\[").c_str(), text.c_str(), 0) == 0;
}

std::string without_end(const std::string& value, const std::string& pattern, bool at_start, bool longest) {
  for (size_t tried = 0; tried <= value.size(); ++tried) {
    const size_t length = longest ? value.size() - tried : tried;
    const size_t rest = value.size() - length;
    if (fits(pattern, value.substr(at_start ? 0 : rest, length))) return value.substr(at_start ? length : 0, rest);
  }
  return value;
}

std::string replaced(const std::string& value, const std::string& pattern, const std::string& by, bool all) {
  std::string out;
  for (size_t at = 0; at < value.size();) {
    size_t length = value.size() - at;
    if (!fits(pattern + "*", value.substr(at))) length = 0;
    while (length > 0 && !fits(pattern, value.substr(at, length))) --length;
    out += length > 0 ? by : value.substr(at, 1);
    at += std::max<size_t>(length, 1);
    if (length > 0 && (!all || out.size() > kLongestWord)) return out + value.substr(at);
  }
  return out;
}

class Expansion {
 public:
  enum class Escapes { taken, kept };

  Expansion(const Expander& how, std::string_view text, bool is_document)
      : how_(how), whole_(text), rest_(text), is_document_(is_document) {}

  /// Up to `stop`, which it takes too. With none, up to the end.
  std::string until(char stop, Escapes escapes = Escapes::taken) {
    std::string out;
    while (stop == 0 ? !rest_.empty() : !take(stop)) {
      const char letter = next(stop);
      if (letter == '$') {
        out += variable();
      } else if (!is_document_ && (letter == '"' || letter == '\'')) {
        out += quoted(letter);
      } else if (letter != how_.escape) {
        out += letter;
      } else if (!rest_.empty()) {
        if (escapes == Escapes::kept) out += '\\';
        out += next(stop);
      }
      require_short(out);
    }
    return out;
  }

 private:
  [[noreturn]] void refuse(std::string_view problem) const {
    throw Failure(Code::bad_request, cat(quote(whole_), " ", problem));
  }

  void require_short(const std::string& text) const {
    const size_t most = is_document_ ? kLargestDocument : kLongestWord;
    if (text.size() > most) refuse(cat("comes to more than ", most, " bytes; put long text in a file, and copy that"));
  }

  bool take(char wanted) {
    if (!rest_.starts_with(wanted)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  char next(char awaited) {
    if (rest_.empty()) refuse(cat("lacks a closing ", std::string(1, awaited), "; add it"));
    return std::exchange(rest_, rest_.substr(1)).front();
  }

  std::string quoted(char mark) {
    std::string out;
    while (!take(mark)) {
      const char letter = next(mark);
      const bool escapes =
          letter == how_.escape && (rest_.starts_with('"') || rest_.starts_with('$') || rest_.starts_with(how_.escape));
      if (mark == '"' && letter == '$') {
        require_short(out += variable());
      } else {
        out += mark == '"' && escapes ? next(mark) : letter;
      }
    }
    return out;
  }

  std::string name() {
    constexpr std::string_view kDigits = "0123456789";
    constexpr std::string_view kLetters = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const size_t length = rest_.find_first_of("@*#?-$!") == 0
                              ? 1
                              : rest_.find_first_not_of(rest_.find_first_of(kDigits) == 0 ? kDigits : kLetters);
    const std::string_view found = rest_.substr(0, length);
    rest_.remove_prefix(found.size());
    return std::string(found);
  }

  std::string variable() {
    const bool in_braces = take('{');
    const std::string key = name();
    if (key.empty() && in_braces) refuse("has a ${ with no name after it; write \\$ for a dollar sign");
    if (key.empty()) return "$";
    const auto found = how_.variables.find(key);
    const bool is_set = found != how_.variables.end();
    std::string value = is_set ? found->second : "";
    if (!in_braces || take('}')) return value;
    if (++depth_ > kDeepestVariable) refuse(cat("has variables more than ", kDeepestVariable, " deep"));
    value = modified(key, value, is_set);
    --depth_;
    return value;
  }

  std::string modified(const std::string& key, const std::string& value, bool is_set) {
    const bool needs_text = take(':');
    const bool counts = is_set && !(needs_text && value.empty());
    const char sign = next('}');
    if (sign == '-' || sign == '+' || sign == '?') {
      const std::string other = until('}');
      if (sign == '?' && !counts)
        refuse(cat("needs ", key, other.empty() ? "" : cat(" (", printable(other), ")"), "; set it"));
      return sign == '+' ? (counts ? other : "") : (counts ? value : other);
    }
    if (needs_text || (sign != '#' && sign != '%' && sign != '/'))
      refuse("has a kind of ${...} that a Dockerfile does not know; do that in a RUN instruction");
    if (value.size() > kLongestMatched) refuse(cat("matches a pattern with more than ", kLongestMatched, " bytes"));
    const bool doubled = take(sign);
    const std::string pattern = until(sign == '/' ? '/' : '}', Escapes::kept);
    if (pattern.size() > kLongestMatched) refuse(cat("has a pattern of more than ", kLongestMatched, " bytes"));
    return sign == '/' ? replaced(value, pattern, until('}'), doubled)
                       : without_end(value, pattern, sign == '#', doubled);
  }

  const Expander& how_;
  std::string_view whole_;
  std::string_view rest_;
  bool is_document_;
  size_t depth_ = 0;
};

}  // namespace

std::string_view trim_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

protocol::Strings split_words(std::string_view text, char escape) {
  protocol::Strings words;
  char mark = 0;
  bool in_word = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (mark == 0 && is_space(letter)) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    words.back() += letter;
    if (letter == escape && mark != '\'') {
      words.back() += text.substr(++at, 1);
    } else if (letter == mark) {
      mark = 0;
    } else if (mark == 0 && (letter == '"' || letter == '\'')) {
      mark = letter;
    }
  }
  return words;
}

std::string Expander::word(std::string_view text) const { return Expansion(*this, text, false).until(0); }
std::string Expander::document(std::string_view text) const { return Expansion(*this, text, true).until(0); }

}  // namespace sandpool::images::dockerfile
