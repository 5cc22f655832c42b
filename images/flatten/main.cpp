// sandpool-flatten LIMIT (KIND TITLE TO OWNER TIME MODE NAME)...
//
// Makes the folder `root` of the layers on its descriptors, from 3 on. The daemon runs it in a jail, under fakeroot
// unless its one layer is a workspace. If the last words select files, it leaves 0.tar, 1.tar and so on instead.
// images/layers.h has the kinds.
#include <sys/resource.h>

#include <cstdio>
#include <span>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "images/flatten/stack.h"

namespace {

std::string_view remedy_for_size(const std::string& first_kind) {
  if (first_kind == "volume") return "give it a larger size";
  return first_kind == "workspace" ? "have the operator raise workspaces.size" : "have the operator raise builds.size";
}

void lay(sandpool::images::Stack& stack, const std::string& kind, int fd, const sandpool::images::Stack::Placing& how,
         const std::string& name) {
  if (kind == "copy") return stack.copy(fd, how.to, how.owner, how.time);
  if (kind == "folder") return stack.make_folder(how.to, how.owner, how.time);
  if (kind == "program") return stack.add_program(fd, how.to);
  if (kind == "place") return stack.place(fd, how);
  if (kind == "text") return stack.place_text(fd, name, how);
  if (kind == "folders") return stack.make_folders_of(how);
  if (kind == "hide") return stack.hide(how.to);
  stack.apply(fd, kind == "image");
}

}  // namespace

int main(int argc, char** argv) {
  using namespace sandpool;
  constexpr size_t kWordsEach = 7;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() % kWordsEach != 1) {
    std::fputs("sandpool-flatten is a part of sandpoold. Do not run it by hand.\n", stderr);
    return 2;
  }
  std::string title;
  try {
    const rlimit memory{3 * kGiB, 3 * kGiB};
    setrlimit(RLIMIT_AS, &memory);
    make_folders("files", 0700);
    images::Stack stack("files", std::stoull(words[0]), remedy_for_size(words.size() > 1 ? words[1] : ""));
    int fd = 3;
    size_t selections = 0;
    for (auto layer = std::span(words).subspan(1); !layer.empty(); layer = layer.subspan(kWordsEach), ++fd) {
      const std::string& kind = layer[0];
      title = layer[1];
      if (kind == "workspace" || kind == "volume") {
        stack.apply(fd, false);
        stack.write_out("root", false);
        return 0;
      }
      const images::Stack::Placing how{layer[2], layer[3], layer[5], std::stoll(layer[4])};
      if (kind == "select" || kind == "unpack") {
        stack.select(split(how.to, '\n'), {kind == "unpack", how.time != 0}, cat(selections++, ".tar"));
      } else {
        lay(stack, kind, fd, how, layer[6]);
      }
    }
    if (selections > 0) return 0;
    if (!stack.left_out().empty())
      std::puts(cat("note: extended attributes that are too large are left out, first ", stack.left_out()).c_str());
    title = "the root file system";
    stack.make_bootable();
    stack.write_out("root");
    return 0;
  } catch (const std::exception& exception) {
    std::fputs(cat("refused: ", title, ": ", exception.what(), "\n").c_str(), stderr);
    return 1;
  }
}
