// Applying untrusted layers and copied files to a root file system.
#include <fcntl.h>

#include "images/flatten/stack.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"
#include "tests/support/tar.h"

namespace sandpool::testing {
namespace {

struct Layered {
  Fd file_with(const std::string& bytes) {
    write_text(folder / "layer", bytes);
    return open_file(folder / "layer", O_RDONLY);
  }
  void apply(const TarEntries& entries, bool of_image = true) {
    stack.apply(file_with(tar_of(entries)).get(), of_image);
  }
  void copy(const TarEntries& entries, const std::string& to, const std::string& owner = "root") {
    stack.copy(file_with(tar_of(entries)).get(), to, owner, 7);
  }

  /// Such as "a/ a/file=text link->a".
  std::string listing(const images::Tree::Node* node = nullptr, const std::string& prefix = "") {
    std::string all;
    for (const auto& [name, child] : (node != nullptr ? *node : stack.tree().root()).children) {
      const images::Inode& inode = *child->inode;
      all += cat(" ", prefix, name,
                 S_ISDIR(inode.mode)   ? "/"
                 : S_ISLNK(inode.mode) ? "->" + inode.data
                                       : "=" + read_text(inode.data),
                 listing(child.get(), cat(prefix, name, "/")));
    }
    return node != nullptr ? all : std::string(trim(all));
  }

  TempFolder folder;
  TempFolder files;
  images::Stack stack{files.path(), 4 * kMiB};
};

TEST_CASE_METHOD(Layered, "a whiteout hides only what lower layers have wherever it comes in its own") {
  apply({{"a/old", "1"}, {"a/deep/old", "1"}, {"gone/x", "1"}, {"again", "1"}, {"kept", "1"}});
  apply({{"a/deep/new", "2"},
         {"a/.wh..wh..opq"},
         {"a/late", "2"},
         {".wh.gone"},
         {"again", "2"},
         {".wh.again"},
         {".wh.absent"},
         {".wh."},
         {"a/.wh.."}});
  CHECK(listing() == "a/ a/deep/ a/deep/new=2 a/late=2 again=2 kept=1");
  apply({{".wh.kept", "3"}, {"a", "", S_IFCHR}}, false);
  CHECK(listing() == ".wh.kept=3 again=2 kept=1");
}

TEST_CASE_METHOD(Layered, "a layer replaces files and folders and links with each other") {
  apply({{"folder/x", "1"}, {"file", "1"}, link_entry("link", "folder"), {"merged/x", "1"}});
  apply(
      {folder_entry("link"), {"folder", "2"}, folder_entry("file"), folder_entry("merged", 0700), folder_entry("./")});
  CHECK(listing() == "file/ folder=2 link/ merged/ merged/x=1");
  CHECK(stack.tree().find("merged")->mode == (S_IFDIR | 0700));
}

TEST_CASE_METHOD(Layered, "a hard link keeps its file when the first name is replaced") {
  apply({{"one", "old"}, hard_link_entry("two", "one"), hard_link_entry("one", "one")});
  CHECK(stack.tree().find("one") == stack.tree().find("two"));
  apply({hard_link_entry("three", "./two"), {"one", "new"}});
  CHECK(listing() == "one=new three=old two=old");
}

TEST_CASE_METHOD(Layered, "no path or link in a layer leads out of its root") {
  const TempFolder host;
  write_text(host / "secret", "the host's");
  apply({link_entry("up", "../../.."),
         {"up/planted", "1"},
         link_entry("out", host.path()),
         {"out/planted", "2"},
         {"out/.wh.secret"},
         {"/absolute", "3"}});
  CHECK(names_in(host.path()) == std::vector<std::string>{"secret"});
  CHECK(read_text(stack.tree().find("planted")->data) == "1");
  CHECK(read_text(stack.tree().find(host / "planted")->data) == "2");
  CHECK(stack.tree().find("absolute") != nullptr);

  const auto refused = [&](const TarEntries& entries) { return refusal([&] { apply(entries); }); };
  CHECK_THAT(refused({{"../x", "1"}}), Contains("'../x' has '..'"));
  CHECK_THAT(refused({{".wh..."}}), Contains("has '..'"));
  CHECK_THAT(refused({hard_link_entry("x", host / "secret")}), Contains("not a file of the image"));
  CHECK_THAT(refused({hard_link_entry("x", "out/secret")}), Contains("not a file of the image"));
  CHECK_THAT(refused({hard_link_entry("x", "tmp")}), Contains("not a file of the image"));
  CHECK_THAT(refused({link_entry("loop", "loop"), {"loop/x", "1"}}), Contains("a loop of links"));
  CHECK_THAT(refused({{"planted/x", "1"}}), Contains("leads through a file"));
  CHECK_THAT(refused({link_entry(".", "/etc")}), Contains("replace the root"));
}

TEST_CASE_METHOD(Layered, "a layer that is too large or too deep or cut short is refused") {
  const auto refused = [&](const std::string& bytes) {
    return refusal([&] { stack.apply(file_with(bytes).get(), true); });
  };
  CHECK_THAT(refused(tar_of({{join(std::vector<std::string>(200, "d"), "/")}})), Contains("128 folders"));
  CHECK_THAT(refused(tar_of({{std::string(300, 'n')}})), Contains("255 bytes"));
  CHECK_THAT(refused(tar_of({{"x", "", S_IFREG, 1LL << 40}})), Contains("owner or group"));
  CHECK_THAT(refused(tar_of({{"x", std::string(9000, 'x')}}).substr(0, 4000)), Contains("not a whole tar archive"));
  CHECK_THAT(refused(Dice(1).bytes(2000)), Contains("not a whole tar archive"));
  const std::string bomb = tar_of({{"zeros", std::string(5 * kMiB, '\0')}}, true);
  CHECK_THAT(refused(bomb), Contains("too_large") && Contains("builds.size"));
}

TEST_CASE_METHOD(Layered, "a layer pays for the folders that it implies and keeps the attributes that fit") {
  apply({{"x",
          "",
          S_IFREG,
          0,
          0,
          {{"user.big", std::string(2000, 'x')}, {"user.small", "1"}, {"trusted.overlay.opaque", "y"}}}});
  CHECK(stack.tree().find("x")->attributes == decltype(images::Inode::attributes){{"user.small", "1"}});
  CHECK(stack.left_out() == "'user.big' of 'x'");
  TarEntries deep;
  for (int i = 0; i < 20; ++i) deep.push_back({cat(i, "/", join(std::vector<std::string>(100, "d"), "/"))});
  CHECK_THAT(refusal([&] { apply(deep); }), Contains("too_large"));
}

TEST_CASE_METHOD(Layered, "files are copied as cp would and get the owner that is asked for") {
  apply({{"etc/passwd", "app:x:7:8::/home/app:/bin/sh"}, folder_entry("usr/lib", 0711), link_entry("lib", "usr/lib")});
  copy({folder_entry("./", 0700), {"./.wh.a", "1"}}, "/lib");
  copy({{"./b", "2"}}, "/lib", "app");
  copy({{"./b", "3"}}, "/renamed");
  copy({{"./b", "4"}}, "/new/");
  CHECK_THAT(listing(), Contains("lib->usr/lib new/ new/b=4 renamed=3 usr/ usr/lib/ usr/lib/.wh.a=1 usr/lib/b=2"));
  CHECK(stack.tree().find("lib")->mode == (S_IFDIR | 0711));
  const images::Inode& copied = *stack.tree().find("lib/b");
  CHECK(cat(copied.uid, ":", copied.gid, " at ", copied.mtime) == "7:8 at 7");
  CHECK_THAT(refusal([&] { copy({{"./usr", "5"}}, "/"); }), Contains("is a folder"));
  CHECK_THAT(refusal([&] { copy({folder_entry("./")}, "/renamed"); }), Contains("is not a folder"));
  CHECK_THAT(refusal([&] { copy({}, "/", "nobody"); }), Contains("no user 'nobody'"));
}

TEST_CASE("any layers leave a tree that the agent can boot") {
  const std::vector<std::string> names{"a", "b", "dev", "mnt", "etc", "..", ".", ".wh.a", ".wh.dev", ".wh..wh..opq"};
  for (uint64_t seed = 0; seed < 60; ++seed) {
    INFO("seed " << seed);
    Dice dice(seed);
    Layered layered;
    const auto path = [&] {
      std::string made = names[dice.below(5)];
      while (dice.below(2) == 0) made = cat(made, "/", names[dice.below(names.size())]);
      return dice.below(4) == 0 ? "/" + made : made;
    };
    for (int i = 0; i < 30; ++i) {
      const std::array kinds{TarEntry{path(), "x"}, folder_entry(path()), link_entry(path(), path()),
                             hard_link_entry(path(), path())};
      try {
        layered.apply({kinds.at(dice.below(kinds.size()))});
      } catch (const Failure& failure) {
        REQUIRE(failure.error().code == Code::bad_request);
      }
    }
    layered.stack.make_bootable();
    for (const char* place : {"dev", "proc", "mnt"}) REQUIRE(S_ISDIR(layered.stack.tree().find(place, false)->mode));
    REQUIRE_THAT(layered.listing(), !Contains(".wh.a=") && !Contains("../ "));
  }
}

TEST_CASE("a user is found by name or number and with another group") {
  const auto found = [](std::string_view who) {
    const User user = find_account(who, [](std::string_view path) {
      return path == "/etc/passwd" ? "app:x:7:8::/home/app:/bin/sh\n" : "staff:x:50:other,app\nweb:x:33:\n";
    });
    std::string text = cat(user.uid, ":", user.gid, " ", user.home);
    for (const gid_t group : user.groups) text += cat(" ", group);
    return text;
  };
  CHECK(found("app") == "7:8 /home/app 8 50");
  CHECK(found("7:web") == "7:33 /home/app 33");
  CHECK(found("9") == "9:0 / 0");
  CHECK(found("9:10") == "9:10 / 10");
  CHECK(found("root:staff") == "0:50 /root 50");
  CHECK_THAT(refusal([&] { found("app:none"); }), Contains("no group 'none'"));
}

}  // namespace
}  // namespace sandpool::testing
