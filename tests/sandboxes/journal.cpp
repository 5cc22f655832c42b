// What a daemon leaves for the next: each sandbox's journal, and the file of endings.
#include "sandboxes/journal.h"

#include <fcntl.h>

#include <unistd.h>

#include "io/files.h"
#include "sandboxes/endings.h"
#include "tests/support/daemon.h"
#include "tests/support/skips.h"

namespace sandpool::testing {
namespace {

struct Journal {
  void write(size_t label_size) {
    sandboxes::JournalEntry entry{.id = "sb-1", .uid = 7};
    entry.terms.labels["pad"] = std::string(label_size, 'x');
    writer.write(file, entry, settings, {page.get(), *page == 0 ? kPageSize : 0});
  }
  size_t label_size() const { return sandboxes::read_journal(file).entry.terms.labels.at("pad").size(); }
  std::string bytes() const { return read_text(io::fd_path(file.get())); }

  Fd file = io::memory_file("journal");
  std::shared_ptr<char> page = io::map_new_page(file);
  sandboxes::JournalWriter writer;
  std::shared_ptr<TemplateConfig> settings =
      std::make_shared<TemplateConfig>(TemplateConfig{.name = "web", .cwd = "/srv"});
};

TEST_CASE_METHOD(Journal, "a journal's write that is cut short leaves the one before") {
  constexpr size_t kHeader = 40;
  Dice dice(1);
  size_t last = 10;
  write(last);
  for (int round = 0; round < 300; ++round) {
    const std::string old_header = bytes().substr(0, kHeader);
    const size_t next = dice.below(size_t{16} << dice.below(10));
    write(next);
    REQUIRE(label_size() == next);
    if (dice.below(2) == 0) write_at(file, 0, old_header, "a journal");
    const size_t now = label_size();
    REQUIRE((now == next || now == last));
    last = now;
  }
  CHECK(size_of(file) < 32 * kKiB);
  CHECK(sandboxes::read_journal(file).settings->cwd == "/srv");
}

TEST_CASE_METHOD(Journal, "a blank journal takes a record whether or not it fits the first page") {
  for (size_t size = kPageSize / 2; size < kPageSize; ++size) {
    write(size);
    REQUIRE(label_size() == size);
    sandboxes::clear_journal(file);
    REQUIRE(*page == 0);
  }
}

TEST_CASE_METHOD(Journal, "a journal is refused if any byte of it is wrong or missing") {
  write(10);
  const std::string whole = bytes().substr(0, bytes().rfind("warm") + 5);  // which ends the record
  for (size_t at = 0; at < whole.size(); ++at) {
    CAPTURE(at);
    write_at(file, at, std::string(1, static_cast<char>(whole[at] ^ 4)), "a journal");
    CHECK(error_of([&] { label_size(); }).code == (at / 4 == 1 ? Code::unsupported : Code::corrupt));
    write_at(file, 0, whole, "a journal");
    REQUIRE(ftruncate(file.get(), static_cast<off_t>(at)) == 0);
    CHECK(error_of([&] { label_size(); }).code == Code::corrupt);
    write_at(file, 0, whole, "a journal");
  }
}

TEST_CASE("a journal and endings of format 1 can be read") {
  const auto [entry, settings] = sandboxes::read_journal(open_file(SANDPOOL_SAMPLES "/format-1/journal", O_RDONLY));
  CHECK(cat(entry.id, " ", entry.uid, " ", entry.terms.labels.at("pad"), " ", settings->name, " ", settings->cwd) ==
        "sb-1 7 xxx web /srv");

  io::Loop loop = loop_or_skip();
  const TempFolder folder;
  write_text(folder / "endings", read_text(SANDPOOL_SAMPLES "/format-1/endings"));
  const std::map<std::string, Owner> live{{"sb-1", {7, "ann"}}};
  CHECK((sandboxes::Endings(loop, folder / "endings").take_unfinished() == live));
}

TEST_CASE("the latest endings outlast their daemon and a torn file in bounded room") {
  io::Loop loop = loop_or_skip();
  const TempFolder folder;
  const Owner ann{7, "ann"};
  const size_t many = 3 * sandboxes::Endings::kMost;
  {
    sandboxes::Endings endings(loop, folder / "endings");
    endings.note_live("live", ann);
    for (size_t i = 0; i < many; ++i) endings.add(cat(i), ann, {Code::sandbox_lost, cat("ending ", i)});
    CHECK(!endings.find(ann, "0"));
  }
  const std::string bytes = read_text(folder / "endings");
  CHECK(bytes.find("ending 5000") == std::string::npos);
  write_text(folder / "endings", bytes.substr(0, bytes.size() - 3));
  sandboxes::Endings(loop, folder / "endings").add("after", ann, {Code::not_found, "released"});

  sandboxes::Endings endings(loop, folder / "endings");
  CHECK(endings.find(ann, "after").value().message == "released");
  CHECK(endings.find(ann, cat(many - 2)).value().code == Code::sandbox_lost);
  CHECK(!endings.find(ann, cat(many - 1)));
  CHECK(!endings.find({7, "bob"}, "after"));
  CHECK((endings.take_unfinished() == std::map<std::string, Owner>{{"live", ann}}));
}

}  // namespace
}  // namespace sandpool::testing
