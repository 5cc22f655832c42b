// The checkpoint store, with made-up machines that are checked against a model.
#include "store/store.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <filesystem>
#include <thread>

#include "io/unix_socket.h"
#include "protocol/codec.h"
#include "store/importer.h"
#include "store/pack.h"
#include "tests/store/model.h"

namespace sandpool::testing {
namespace {

TEST_CASE("every checkpoint stays whole under seeded changes and deletions and reopenings") {
  const int seed = GENERATE(range(0, 6));
  CAPTURE(seed);
  Dice dice(seed);
  const TempFolder folder;
  std::optional<Store> open(std::in_place, folder / "store", kNoQuota);
  std::map<std::string, Model> kept;
  std::pair<store::Pin, Model> running;
  const auto any = [&] { return std::next(kept.begin(), static_cast<long>(dice.below(kept.size())))->first; };
  for (int step = 0; step < 40; ++step) {
    const size_t choice = kept.empty() ? 0 : dice.below(10);
    if (choice < 5) {
      Model model = running.second;
      open->put(checkpoint_record(cat(step)),
                change(*open, model, running.first, dice, kept.empty() ? nullptr : open->open(any()).manifest));
      kept[cat(step)] = model;
    } else if (choice < 7) {
      const std::string id = any();
      running = {open->open(id).manifest, kept[id]};
    } else if (choice < 9) {
      open->erase(kept.extract(any()).key());
      open->collect();
    } else {
      running = {};
      open.emplace(folder / "store", kNoQuota);
    }
    if (running.first) REQUIRE((contents(*open, running.first) == running.second));
    for (const auto& [id, model] : kept) REQUIRE((contents(*open, open->open(id).manifest) == model));
  }
  for (const auto& [id, model] : kept) {
    CHECK((contents(*open, imported(*open, exported(*open, open->open(id))).manifest) == model));
    open->erase(id);
  }
  running = {};
  open->collect();
  CHECK(names_in(folder / "store/blobs").empty());
}

TEST_CASE("a deleted parent keeps only the pages that its child needs") {
  const TempFolder folder;
  Store in(folder / "store", kNoQuota);
  const std::string pages = Dice(1).bytes(20 * kMiB);
  {
    ManifestWriter parent(in, ManifestWriter::Purpose::checkpoint);
    store::read_bytes(parent, "memory", pages);
    in.put(checkpoint_record("parent"), parent.finish(kHardware));
    ManifestWriter child(in, ManifestWriter::Purpose::checkpoint, in.open("parent").manifest);
    store::read_bytes(child, "memory", pages.substr(17 * kMiB, 1 * kMiB));
    in.put(checkpoint_record("child", "parent"), child.finish(kHardware));
  }
  CHECK(in.open("child").manifest->added_bytes == 0);
  in.erase("parent");
  in.collect();
  CHECK(in.usage().bytes < 2 * kMiB);
  CHECK(in.open("child").record.parent.empty());
  CHECK((contents(in, in.open("child").manifest).memory == pages.substr(17 * kMiB, 1 * kMiB)));
}

TEST_CASE("a long chain names few packs and stays whole as it is deleted in a seeded order") {
  constexpr size_t kDepth = 110;
  constexpr size_t kRestoredAt = ManifestWriter::kMostSmallPacks - 1;  // the later ones all start from that one's packs
  Dice dice(GENERATE(1, 2));
  const TempFolder folder;
  Store in(folder / "store", kNoQuota);
  const std::string memory = dice.bytes(kDepth * kPageSize);
  const Owner owner = checkpoint_record("").owner;
  std::vector<size_t> kept;
  {
    store::Pin origin;
    store::Pin parent;
    uint64_t pages_stored = 0;
    for (size_t depth = 1; depth <= kDepth; ++depth) {
      ManifestWriter writer(in, ManifestWriter::Purpose::checkpoint, origin, parent);
      writer.begin("memory", depth * kPageSize, ManifestWriter::Rest::unchanged);
      const size_t start = origin ? kRestoredAt * kPageSize : 0;
      writer.add(start, std::string_view(memory).substr(start, depth * kPageSize - start));
      in.put(checkpoint_record(cat(kept.emplace_back(depth))), parent = writer.finish(kHardware));
      REQUIRE(parent->packs.size() <= ManifestWriter::kMostSmallPacks + 1);
      REQUIRE(in.usage_of(owner, {}).first == in.blobs().bytes(store::Blobs::Source::checkpoint));
      pages_stored += parent->added_bytes / kPageSize - 1;  // its index takes a block
      if (depth == kRestoredAt) origin = parent;
    }
    CHECK(pages_stored < 3 * kDepth);
  }
  while (!kept.empty()) {
    std::swap(kept.back(), kept[dice.below(kept.size())]);
    REQUIRE((contents(in, in.open(cat(kept.back())).manifest).memory == memory.substr(0, kept.back() * kPageSize)));
    in.erase(cat(kept.back()));
    in.collect();
    kept.pop_back();
    REQUIRE(in.usage_of(owner, {}).first == in.blobs().bytes(store::Blobs::Source::checkpoint));
  }
  CHECK(names_in(folder / "store/blobs").empty());
}

TEST_CASE("a store that is killed at a seeded point keeps what it had acknowledged") {
  const TempFolder folder;
  // Each step adds a checkpoint and deletes the one before.
  const auto model_after = [](int steps, Store& in) {
    Model model;
    store::Pin last;
    for (int step = 0; step <= steps; ++step) {
      Dice dice(step);
      last = change(in, model, last, dice);
    }
    return model;
  };
  Store scratch(folder / "scratch", kNoQuota);
  size_t survivors = 0;
  for (int seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    const std::string path = folder / cat(seed);
    Pipe progress = make_pipe();
    const pid_t child = fork();
    if (child == 0) {
      Store in(path, kNoQuota);
      Model model;
      store::Pin last;
      for (int step = 0; step < 6; ++step) {
        Dice dice(step);
        in.put(checkpoint_record(cat(step)), last = change(in, model, last, dice));
        write_all(progress.write.get(), "+", "a pipe");
        in.erase(cat(step - 1));
        in.collect();
        write_all(progress.write.get(), "-", "a pipe");
      }
      _exit(0);
    }
    progress.write.reset();
    Dice dice(seed);
    int acknowledged = 0;
    char mark = 0;
    for (size_t left = dice.below(5); left > 0; --left) acknowledged += read(progress.read.get(), &mark, 1) > 0 ? 1 : 0;
    std::this_thread::sleep_for(std::chrono::microseconds(dice.below(5000)));
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    while (read(progress.read.get(), &mark, 1) > 0) ++acknowledged;

    Store in(path, kNoQuota);
    std::set<int> found;
    for (const store::Record& record : in.records()) {
      found.insert(std::stoi(record.id));
      CHECK((contents(in, in.open(record.id).manifest) == model_after(std::stoi(record.id), scratch)));
      in.erase(record.id);
      in.collect();
    }
    const int last_added = (acknowledged + 1) / 2 - 1;
    if (last_added >= 0) CHECK(found.contains(last_added));
    if (acknowledged % 2 == 0) CHECK_FALSE(found.contains(last_added - 1));
    CHECK(names_in(path + "/blobs").empty());
    survivors += found.size();
  }
  CHECK(survivors > 15);  // a child that always failed at once would pass all of the above
}

TEST_CASE("an archive with any byte changed or missing is refused and leaves nothing") {
  const TempFolder folder;
  Store from(folder / "from", kNoQuota);
  Store to(folder / "to", kNoQuota);
  Dice dice(3);
  Model model;
  const std::string whole = exported(from, {checkpoint_record("a"), change(from, model, nullptr, dice)});
  for (int i = 0; i < 60; ++i) {
    const size_t at = i < 15 ? i : i < 30 ? whole.size() - 1 - 2 * (i - 15) : dice.below(whole.size());
    CAPTURE(at);
    std::string flipped = whole;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << dice.below(8)));
    CHECK(error_of([&] { imported(to, flipped); }).code == Code::corrupt);
    CHECK(error_of([&] { imported(to, whole.substr(0, at)); }).code == Code::corrupt);
  }
  CHECK(error_of([&] { imported(to, whole + "more"); }).code == Code::corrupt);
  CHECK(names_in(folder / "to/blobs").empty());
  CHECK((contents(to, imported(to, whole).manifest) == model));
}

TEST_CASE("an import from a socket ends with its input and is cancelled by its closing") {
  const TempFolder folder;
  Store in(folder.path(), kNoQuota);
  const std::string whole = read_text(SANDPOOL_SAMPLES "/format-1/export.tar.zst");
  const bool cancelled = GENERATE(false, true);
  const auto ends = io::socket_pair();
  const std::jthread client([&] {
    write_all(ends.first.get(), cancelled ? whole.substr(0, whole.size() / 2) : whole, "a socket");
    shutdown(ends.first.get(), cancelled ? SHUT_RDWR : SHUT_WR);
  });
  if (cancelled) {
    CHECK(error_of([&] { store::read_archive(in, ends.second, jail::Jail::of({})); }).code == Code::corrupt);
    CHECK(names_in(folder / "blobs").empty());
  } else {
    CHECK(store::read_archive(in, ends.second, jail::Jail::of({})).record.name == "name of cp-2");
  }
}

TEST_CASE("nothing that the unpacker says is trusted") {
  using Kind = store::RecordHead::Kind;
  const TempFolder folder;
  Store in(folder.path(), kNoQuota);
  const auto entry = [](std::string_view name, uint64_t size) { return store::stream_record(Kind::entry, size, name); };
  const auto piece = [](uint64_t at, std::string_view bytes) { return store::stream_record(Kind::piece, at, bytes); };
  const auto header = [&](uint64_t format) {
    std::string bytes;
    protocol::encode(protocol::to_map(store::ArchiveHeader{format}), bytes);
    return entry(store::kHeaderEntry, bytes.size()) + piece(0, bytes);
  };
  const auto take = [&](std::string_view stream) {
    return store::take_in(in, [&](std::span<char> into) {
      const size_t size = stream.copy(into.data(), into.size());
      stream.remove_prefix(size);
      return size;
    });
  };
  const std::string start = header(store::kFormat);
  const std::string file = entry("files/root", 4) + piece(0, "root");
  const std::string end = store::stream_record(Kind::end);
  const std::string page(kPageSize, 'x');
  std::string many;
  for (size_t i = 0; i < store::kMostEntries; ++i) many += entry(cat("parts/", i), 0);

  for (const std::string& middle :
       {file + file, start, many, piece(0, "x"), entry("parts/../x", 0), entry("parts/..", 0), entry("other/x", 0),
        entry("parts/x", store::kLargestEntry + 1), entry("files/x", 1) + piece(0, "xx"),
        entry("files/x", 2) + piece(0, "x"), entry("files/x", 2) + piece(1, "x"), entry("parts/x", 1) + piece(0, ""),
        entry("parts/x", kMiB) + piece(kPageSize, page) + piece(0, page),
        entry("parts/x", kMiB) + piece(UINT64_MAX, page), entry("parts/x", kMiB) + piece(0, std::string(kMiB, 'x')),
        store::stream_record(Kind{9}), store::stream_record(Kind::error, static_cast<uint64_t>(Code::shutting_down))}) {
    CAPTURE(quote(middle));
    CHECK(error_of([&] { take(cat(start, middle, end)); }).code == Code::corrupt);
  }
  const std::string whole = start + file + end;
  for (size_t size = start.size() - 1; size < whole.size(); size += 5)
    CHECK(error_of([&] { take(whole.substr(0, size)); }).code == Code::corrupt);
  CHECK_THAT(refusal([&] { take(file + end); }), Contains("corrupt") && Contains("does not start"));
  CHECK(error_of([&] { take(header(store::kFormat + 1)); }).code == Code::incompatible);
  CHECK(names_in(folder / "blobs").empty());
  CHECK(take(whole).manifest->files.size() == 1);
}

TEST_CASE("a manifest that passes its checksum but makes no sense is corrupt") {
  const auto with_runs = [](std::vector<store::Run> runs) {
    return store::encode(store::Manifest{.parts = {{"memory", 4 * kPageSize, std::move(runs)}}, .packs = {{"a.pack"}}});
  };
  CHECK(store::decode_manifest(with_runs({{0, 0, 4, 0}})).parts.size() == 1);
  const std::string claims_a_gibibyte("\x28\xb5\x2f\xfd\xa0\0\0\0\x40\1\0\0", 12);
  CHECK_THAT(
      refusal([&] { store::decode_manifest(cat(store::hash_of(claims_a_gibibyte).bytes(), claims_a_gibibyte)); }),
      Contains("wrong size"));
  for (const std::string& bytes :
       {with_runs({{0, 0, 1, 1}}), with_runs({{3, 0, 2, 0}}), with_runs({{UINT64_MAX, 0, 2, 0}}),
        with_runs({{0, UINT64_MAX, 1, 0}}), with_runs({{0, 0, 0, 0}}), with_runs({{1, 0, 1, 0}, {0, 1, 1, 0}}),
        store::encode(store::Manifest{.files = {{"../outside"}}}), store::encode(store::Record{})})
    CHECK(error_of([&] { store::decode_manifest(bytes); }).code == Code::corrupt);
}

TEST_CASE("a pack whose index points outside it is corrupt") {
  const TempFolder folder;
  const auto open_with = [&](uint64_t frame_end) {
    const std::array<uint64_t, 4> index{frame_end, 0, 0, 1};  // then a page's hash, and the count
    const std::string_view bytes(reinterpret_cast<const char*>(index.data()), sizeof index);
    write_text(folder / "pack", cat("sandpool pack 1\nframe", bytes));
    const store::Pack pack(folder / "pack", hex(store::hash_of(bytes).bytes()));
  };
  CHECK_NOTHROW(open_with(21));
  for (const uint64_t outside : {uint64_t{15}, uint64_t{22}, UINT64_MAX})
    CHECK(error_of([&] { open_with(outside); }).code == Code::corrupt);
}

TEST_CASE("an export whose reader has gone fails") {
  const TempFolder folder;
  Store in(folder.path(), kNoQuota);
  ManifestWriter writer(in, ManifestWriter::Purpose::checkpoint);
  store::read_bytes(writer, "memory", Dice(1).bytes(1 * kMiB));
  const store::Entry entry{checkpoint_record("a"), writer.finish(kHardware)};
  CHECK(error_of([&] { store::write_archive(in, entry, open_file("/dev/full", O_WRONLY)); }).code == Code::io_error);
}

TEST_CASE("a catalogue that is lost or newer or damaged stops the store and removes nothing") {
  const TempFolder folder;
  {
    Store in(folder.path(), kNoQuota);
    Dice dice(1);
    Model model;
    in.put(checkpoint_record("a"), change(in, model, nullptr, dice));
  }
  const std::string path = folder / "catalogue.db";
  const auto objection = [&] { return refusal([&] { const Store in(folder.path(), kNoQuota); }); };
  std::string newer = read_text(path);
  newer.at(63) = 3;  // SQLite's user_version
  write_text(path, newer);
  CHECK_THAT(objection(), Contains("format 3") && Contains("upgrade"));
  write_text(path, std::string(8192, 'x'));
  CHECK_THAT(objection(), Contains("corrupt") && Contains("catalogue.db"));
  unlink(path.c_str());
  CHECK_THAT(objection(), Contains("lost catalogue.db"));
  CHECK(names_in(folder / "blobs").size() == 1);
}

}  // namespace
}  // namespace sandpool::testing
