// Reads tar archives into a tree, one on top of another, and writes the result out. Everything here throws Failure.
#pragma once

#include <functional>

#include "core/accounts.h"
#include "images/flatten/tree.h"

struct archive;
struct archive_entry;

namespace sandpool::images {

class Stack {
 public:
  /// Files' bytes wait in `folder`, which must exist. All layers together may unpack to `limit` bytes.
  Stack(std::string folder, uint64_t limit, std::string_view remedy = "have the operator raise builds.size")
      : folder_(std::move(folder)), limit_(limit), remedy_(remedy) {}

  /// A device takes away what was at its path. So, in an image's layer, do the names that OCI calls whiteouts.
  void apply(int archive, bool of_image);
  /// As `cp` would, to the absolute path `to`. What is copied gets that owner and time.
  void copy(int archive, const std::string& to, const std::string& owner, int64_t time);
  /// Unless something is there. It is root's if there is no such user.
  void make_folder(const std::string& path, const std::string& owner, int64_t time);
  void add_program(int file, const std::string& path);
  /// Takes away what is at that path.
  void hide(const std::string& path);

  // copying.cpp
  struct Choice {
    bool unpacks = false;
    bool keeps_times = false;
  };
  struct Placing {
    std::string to;
    std::string owner;  ///< Empty keeps the owners.
    std::string mode;   ///< In octal. Empty keeps the modes.
    int64_t time = 0;   ///< For what has none.
  };
  /// Writes the files that a COPY or an ADD names to the file `output`.
  void select(const std::vector<std::string_view>& patterns, Choice how, const std::string& output);
  /// Takes in what `select` wrote.
  void place(int archive, const Placing& how);
  void place_text(int file, const std::string& name, const Placing& how);
  /// Those on the way too, where they are missing.
  void make_folders_of(const Placing& how);

  /// Makes the places that the agent mounts things on, and removes the files that it writes.
  void make_bootable();

  /// The first extended attribute that there was no room for, if any.
  const std::string& left_out() const { return left_out_; }
  Tree& tree() { return tree_; }
  /// Once only. To set `owners` and attributes it needs root or fakeroot. Without them, all is the caller's to use.
  void write_out(const std::string& root, bool owners = true);

 private:
  using OnEntry = std::function<void(archive* in, archive_entry* entry, const std::string& path)>;

  void read(int archive, const OnEntry& on_entry);
  static bool is_archive(int file);
  std::string copy_of(int file);
  Inode stamped(Inode inode, const Placing& how);
  void place_folder(const std::string& path, const Placing& how);
  std::string place_for_file(const std::string& name, const Placing& how);
  void place_inode(const std::string& path, Inode inode);
  User account(const std::string& who);
  Inode take(archive* in, archive_entry* entry);
  std::string new_file() { return folder_ + "/" + std::to_string(++files_); }
  void write_node(const Tree::Node& node, const std::string& path, bool owners);

  std::string folder_;
  uint64_t limit_;
  std::string_view remedy_;
  uint64_t used_ = 0;
  uint64_t files_ = 0;
  std::string left_out_;
  std::pair<std::string, User> placer_;  ///< The owner that was looked up last.
  Tree tree_;
  std::map<const Inode*, std::string> written_;
};

}  // namespace sandpool::images
