// sandpool-flatten LIMIT (KIND TITLE TO OWNER TIME)...
//
// Makes the folder `root` of the layers on its descriptors, from 3 on. The daemon runs it in a jail, under fakeroot
// unless its one layer is a workspace.
#include <sys/resource.h>

#include <cstdio>
#include <span>

#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"
#include "images/flatten/stack.h"

int main(int argc, char** argv) {
  using namespace sandpool;
  constexpr size_t kWordsEach = 5;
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
    images::Stack stack("files", std::stoull(words[0]),
                        words.size() > 1 && words[1] == "workspace" ? "workspaces.size" : "builds.size");
    int fd = 3;
    for (auto layer = std::span(words).subspan(1); !layer.empty(); layer = layer.subspan(kWordsEach), ++fd) {
      const std::string& kind = layer[0];
      title = layer[1];
      if (kind == "workspace") {
        stack.apply(fd, false);
        stack.write_out("root", false);
        return 0;
      }
      if (kind == "copy") {
        stack.copy(fd, layer[2], layer[3], std::stoll(layer[4]));
      } else if (kind == "folder") {
        stack.make_folder(layer[2], layer[3], std::stoll(layer[4]));
      } else {
        kind == "program" ? stack.add_program(fd, layer[2]) : stack.apply(fd, kind == "image");
      }
    }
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
