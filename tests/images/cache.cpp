// The cache of images and snapshots.
#include "images/cache.h"

#include <filesystem>
#include <thread>

#include "images/pulls.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {
namespace {

struct CacheFixture {
  images::CacheEntry get(std::string_view inputs, bool fail = false) {
    return images::cached({root.path()}, inputs, {}, [&](const std::string& folder) {
      ++builds;
      write_text(folder + "/file", inputs);
      std::this_thread::sleep_for(Millis(5));
      if (fail) throw Failure(Code::io_error, "it broke");
    });
  }

  TempFolder root;
  std::atomic<int> builds = 0;
};

TEST_CASE_METHOD(CacheFixture, "an entry is built once even by rivals") {
  {
    const std::jthread first([&] { get("a"); });
    const std::jthread second([&] { get("a"); });
  }
  CHECK(read_text(get("a").folder + "/file") == "a");
  CHECK(builds == 1);
  CHECK(get("b").folder != get("a").folder);
}

TEST_CASE_METHOD(CacheFixture, "a failed build leaves nothing") {
  CHECK(error_of([&] { get("a", true); }).message == "it broke");
  CHECK(names_in(root.path()) == std::vector<std::string>{"locks"});
}

TEST_CASE_METHOD(CacheFixture, "a damaged entry is built again") {
  const images::CacheEntry first = get("abc");
  write_text(first.folder + GENERATE("/file", "/manifest"), "a");
  const images::CacheEntry second = get("abc");
  CHECK(read_text(second.folder + "/file") == "abc");
  CHECK(second.build_id != first.build_id);
}

TEST_CASE_METHOD(CacheFixture, "old entries are collected unless they are in use") {
  const images::CacheEntry held = get("held");
  const std::string dropped = get("dropped").folder;
  write_text(root / "notes.txt", "not the cache's");
  for (int i = 0; i < 12; ++i) get(cat(i));
  CHECK(std::filesystem::exists(held.folder));
  CHECK(std::filesystem::exists(root / "notes.txt"));
  CHECK_FALSE(std::filesystem::exists(dropped));
}

TEST_CASE("pulled layers go when they are old or too many bytes are newer") {
  const TempFolder root;
  for (const auto& [path, minutes] : {std::pair{"a/newest", 0}, {"b/newer", 1}, {"a/older", 2}, {"b/stale", 61}}) {
    make_folders(parent_path(root / path), 0700);
    write_text(root / path, "1234");
    std::filesystem::last_write_time(root / path, std::chrono::file_clock::now() - std::chrono::minutes(minutes));
  }
  const auto kept_within = [&](uint64_t most) {
    images::drop_old_layers(root.path(), most);
    return cat(names_in(root / "a").size(), " ", join(names_in(root / "b"), " "));
  };
  CHECK(kept_within(99) == "2 newer");
  CHECK(kept_within(11) == "1 newer");
  CHECK(kept_within(7) == "1 ");
}

}  // namespace
}  // namespace sandpool::testing
