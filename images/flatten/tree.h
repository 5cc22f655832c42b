// A file system in memory, to which untrusted layers are applied. Its links lead only within itself, so no name in a
// layer is ever given to the host. Everything here throws Failure.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace sandpool::images {

struct Inode {
  mode_t mode = S_IFDIR | 0755;
  uint32_t uid = 0;
  uint32_t gid = 0;
  int64_t mtime = 0;
  /// A link's target, or where a plain file's bytes are.
  std::string data;
  std::vector<std::pair<std::string, std::string>> attributes;
};

class Tree {
 public:
  static constexpr size_t kDeepest = 128;
  static constexpr size_t kLongestPath = 3072;
  static constexpr size_t kMostLinks = 40;
  static constexpr size_t kMostNodes = 2'000'000;

  struct Node {
    std::shared_ptr<Inode> inode;  ///< Hard links share it.
    std::map<std::string, std::unique_ptr<Node>, std::less<>> children;
    size_t layer = 0;
  };

  /// `hide` and `hide_within` spare what is added from now on.
  void begin_layer() { ++layer_; }

  // Links are followed in all but a path's last part, and missing folders are made. No path may have a part "..".
  /// It replaces what is there, but a folder keeps the contents of a folder.
  void add(std::string_view path, Inode inode);
  void link(std::string_view path, std::string_view existing);
  void hide(std::string_view path);
  void hide_within(std::string_view folder);

  /// Null if there is nothing.
  const Inode* find(std::string_view path, bool follow = true);
  const Node* find_node(std::string_view path) { return walk(path, true, false); }
  /// Where the path leads if its last part is a link.
  std::string without_link(std::string path);
  /// All that it has ever had, with the folders that paths only imply.
  size_t nodes() const { return made_; }
  const Node& root() const { return root_; }

 private:
  Node* walk(std::string_view path, bool follow, bool make);
  void attach(std::string_view path, std::shared_ptr<Inode> inode);
  Node& make_child(Node& parent, std::string_view name, size_t depth, size_t length);
  void prune(Node& folder) const;

  Node root_{std::make_shared<Inode>()};
  size_t layer_ = 1;
  size_t made_ = 0;
  // Of the node that `walk` last gave.
  size_t depth_ = 0;
  size_t length_ = 0;
};

}  // namespace sandpool::images
