#include "images/dockerfile/syntax.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "images/dockerfile/words.h"

namespace sandpool::images::dockerfile {
namespace {

constexpr size_t kLongestTitle = 60;

/// Each with the flags that it may have.
const std::map<std::string_view, std::string_view>& keywords() {
  static const std::map<std::string_view, std::string_view> all{
      {"ADD", "chown chmod link checksum"},
      {"ARG", ""},
      {"CMD", ""},
      {"COPY", "from chown chmod link"},
      {"ENTRYPOINT", ""},
      {"ENV", ""},
      {"EXPOSE", ""},
      {"FROM", "platform"},
      {"HEALTHCHECK", "interval timeout start-period start-interval retries"},
      {"LABEL", ""},
      {"MAINTAINER", ""},
      {"RUN", "mount network"},
      {"SHELL", ""},
      {"STOPSIGNAL", ""},
      {"USER", ""},
      {"VOLUME", ""},
      {"WORKDIR", ""}};
  return all;
}

/// Takes it off the text, with the blanks after it.
std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find_first_of(kBlanks));
  text = trim_blanks(text.substr(word.size()));
  return word;
}

class Reader {
 public:
  explicit Reader(std::string_view text) : lines_(split(text, text.find('\n') != text.npos ? '\n' : '\r')) {
    for (std::string_view& line : lines_) line = line.substr(0, line.find_last_not_of('\r') + 1);
  }

  Syntax read() {
    try {
      while (next_ < lines_.size() && read_directive(trim_blanks(lines_[next_]))) line_ = ++next_ + 1;
      while (skip_comments()) syntax_.instructions.push_back(read_instruction());
    } catch (const Failure& failure) {
      throw Failure(failure.error().code, cat("line ", line_, " of the Dockerfile: ", failure.what()));
    }
    return std::move(syntax_);
  }

 private:
  bool read_directive(std::string_view line) {
    const size_t equals = line.find('=');
    if (!line.starts_with('#') || equals == std::string_view::npos) return false;
    const std::string name = in_upper_case(trim_blanks(line.substr(1, equals - 1)));
    const std::string_view value = trim_blanks(line.substr(equals + 1));
    if (name == "ESCAPE" && value != "\\" && value != "`") throw Failure(Code::bad_request, "the escape is \\ or `");
    if (name == "ESCAPE") syntax_.escape = value[0];
    if (name == "SYNTAX" && value.find("docker/dockerfile") == std::string_view::npos)
      throw Failure(Code::unsupported, cat("the syntax ", quote(value), " is not Docker's own; remove that line"));
    return name == "ESCAPE" || name == "SYNTAX" || name == "CHECK";
  }

  /// And empty lines. Gives whether anything is left.
  bool skip_comments() {
    while (next_ < lines_.size() && (trim_blanks(lines_[next_]).empty() || trim_blanks(lines_[next_]).starts_with('#')))
      ++next_;
    return next_ < lines_.size();
  }

  std::string read_continued_line() {
    std::string whole;
    while (skip_comments()) {
      const std::string_view line = lines_[next_++];
      const size_t last = line.find_last_not_of(" \t");
      const bool goes_on = line[last] == syntax_.escape && (last == 0 || line[last - 1] != syntax_.escape);
      whole += goes_on ? line.substr(0, last) : line;
      if (!goes_on) break;
    }
    return whole;
  }

  Instruction read_instruction() {
    Instruction out{.line = line_ = next_ + 1};
    const std::string whole = read_continued_line();
    std::string_view rest = trim_blanks(whole);
    out.keyword = in_upper_case(take_word(rest));
    require_known(out.keyword);
    while (rest.starts_with("--")) {
      const std::string word = split_words(rest.substr(0, kLongestWord), '\\').front();
      rest = trim_blanks(rest.substr(word.size()));
      if (word == "--") break;
      add_flag(out, word.substr(2));
    }
    if (rest.empty())
      throw Failure(Code::bad_request, out.keyword + " has nothing after it; complete it, or remove it");
    out.rest = rest;
    out.list = json_list(rest);
    if (!out.list && (out.keyword == "RUN" || out.keyword == "COPY" || out.keyword == "ADD")) read_documents(out);
    return out;
  }

  static void require_known(const std::string& keyword) {
    if (keywords().contains(keyword)) return;
    if (keyword == "ONBUILD")
      throw Failure(Code::unsupported, "ONBUILD is not supported; write its instruction in the stage that needs it");
    std::vector<std::string_view> known;
    for (const auto& one : keywords()) known.push_back(one.first);
    throw Failure(Code::bad_request, cat(quote(keyword), " is not an instruction; ", suggest(keyword, known),
                                         " (A line that goes on must end in a backslash.)"));
  }

  static void add_flag(Instruction& out, const std::string& word) {
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const std::string_view allowed = keywords().at(out.keyword);
    if (name.empty() || std::ranges::count(split(allowed, ' '), name) == 0) {
      throw Failure(Code::unsupported,
                    cat(out.keyword, " ", quote("--" + name), " is not supported; do without it",
                        allowed.empty() ? "" : cat(". Its flags are --", join(split(allowed, ' '), ", --"))));
    }
    if (equals == std::string::npos && name != "link")
      throw Failure(Code::bad_request, cat("--", name, " has no value; write --", name, "=VALUE"));
    out.flags.emplace_back(name, equals == std::string::npos ? "" : word.substr(equals + 1));
  }

  void read_documents(Instruction& out) {
    const protocol::Strings words = split_words(out.rest, '\\');
    for (size_t i = 0; i < words.size(); ++i) {
      std::string word = words[i];
      const size_t start = word.find_first_not_of("0123456789");
      if (start == std::string::npos || word.compare(start, 2, "<<") != 0) continue;
      if (word.size() == start + 2 && i + 1 < words.size()) word += words[++i];
      HereDocument document{.drops_tabs = word.compare(start + 2, 1, "-") == 0, .word = word};
      document.name = word.substr(start + (document.drops_tabs ? 3 : 2));
      if (document.name.empty() || document.name.find('<') != std::string::npos) continue;
      document.expands = std::erase_if(document.name, [](char letter) { return letter == '"' || letter == '\''; }) == 0;
      std::erase(document.name, '\\');
      read_text_of(out.documents.emplace_back(std::move(document)));
    }
  }

  void read_text_of(HereDocument& document) {
    while (next_ < lines_.size()) {
      const std::string_view line = lines_[next_++];
      const size_t start = document.drops_tabs ? std::min(line.find_first_not_of('\t'), line.size()) : 0;
      if (line.substr(start) == document.name) return;
      document.text.append(line).push_back('\n');
    }
    throw Failure(Code::bad_request, cat("its here-document never ends; add a line with only ", quote(document.name),
                                         " on it, and no spaces"));
  }

  std::vector<std::string_view> lines_;
  size_t next_ = 0;
  size_t line_ = 1;  ///< For errors.
  Syntax syntax_;
};

}  // namespace

std::string HereDocument::content() const {
  if (!drops_tabs) return text;
  std::vector<std::string_view> lines = split(text, '\n');
  for (std::string_view& line : lines) line.remove_prefix(std::min(line.find_first_not_of('\t'), line.size()));
  return join(lines, "\n");
}

std::string Instruction::title() const {
  const std::string text = join(split_words(rest.substr(0, 8 * kLongestTitle), '\\'), " ");
  return cat("line ", line, " (", keyword, " ", printable(text.substr(0, kLongestTitle)),
             text.size() > kLongestTitle ? "...)" : ")");
}

std::optional<protocol::Strings> json_list(std::string_view text) {
  if (!text.starts_with('[')) return {};
  const auto shallow = [](int depth, nlohmann::json::parse_event_t /*event*/, nlohmann::json& /*value*/) {
    return depth < 2;
  };
  const auto parsed = nlohmann::json::parse(text, shallow, false);
  if (!parsed.is_array()) return {};
  for (const auto& item : parsed) {
    if (!item.is_string() || item.get_ref<const std::string&>().find('\0') != std::string::npos)
      throw Failure(Code::bad_request, "its list may hold only strings, with no NUL in them");
  }
  return parsed.get<protocol::Strings>();
}

Syntax parse(std::string_view text) {
  if (text.find('\0') != std::string_view::npos)
    throw Failure(Code::bad_request, "the Dockerfile has NUL bytes, as one in UTF-16 does; save it as UTF-8");
  return Reader(text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0)).read();
}

}  // namespace sandpool::images::dockerfile
