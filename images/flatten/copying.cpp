// The part of a stack that does a Dockerfile's COPY and ADD: choosing files from one tree, and placing them in another.
//
// In between they are a tar archive. Each source is there as `file/NAME`, as `folder/` and its contents, or as
// `archive/` and its contents.
#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <fnmatch.h>

#include <filesystem>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "images/flatten/stack.h"

namespace sandpool::images {
namespace {

class SelectionWriter {
 public:
  explicit SelectionWriter(const std::string& path) {
    require(archive_write_set_format_pax_restricted(out_.get()));
    require(archive_write_set_format_option(out_.get(), "pax", "hdrcharset", "BINARY"));
    require(archive_write_open_filename(out_.get(), path.c_str()));
  }

  /// A time that is not kept is 0.
  void add_source(const std::string& name, const Tree::Node& node, bool keeps_times) {
    first_names_.clear();
    add(name, node, keeps_times);
  }

  void finish() { require(archive_write_close(out_.get())); }

 private:
  void add(const std::string& name, const Tree::Node& node, bool keeps_times) {
    const Inode& inode = *node.inode;
    const std::shared_ptr<archive_entry> entry(archive_entry_new(), archive_entry_free);
    archive_entry_copy_pathname(entry.get(), name.c_str());
    archive_entry_set_mode(entry.get(), inode.mode);
    archive_entry_set_uid(entry.get(), inode.uid);
    archive_entry_set_gid(entry.get(), inode.gid);
    archive_entry_set_mtime(entry.get(), keeps_times ? inode.mtime : 0, 0);
    for (const auto& [key, value] : inode.attributes)
      archive_entry_xattr_add_entry(entry.get(), key.c_str(), value.data(), value.size());
    if (S_ISLNK(inode.mode)) archive_entry_copy_symlink(entry.get(), inode.data.c_str());
    Fd file;
    if (S_ISREG(inode.mode)) {
      const auto [first, is_first] = first_names_.try_emplace(&inode, name);
      is_first ? void(file = open_file(inode.data, O_RDONLY))
               : archive_entry_copy_hardlink(entry.get(), first->second.c_str());
    }
    const uint64_t size = file ? size_of(file) : 0;
    archive_entry_set_size(entry.get(), static_cast<int64_t>(size));
    require(archive_write_header(out_.get(), entry.get()));
    for (uint64_t at = 0; at < size; at += buffer_.size()) {
      const std::string_view piece = read_at(file, at, buffer_, name);
      require(archive_write_data(out_.get(), piece.data(), piece.size()) < 0 ? ARCHIVE_FATAL : ARCHIVE_OK);
    }
    for (const auto& [child, below] : node.children) add(cat(name, "/", child), *below, keeps_times);
  }

  void require(int status) const {
    if (status < ARCHIVE_WARN) throw Failure(errno_error("cannot write its files", archive_errno(out_.get())));
  }

  std::shared_ptr<archive> out_{archive_write_new(), archive_write_free};
  std::map<const Inode*, std::string> first_names_;
  std::string buffer_ = std::string(256 * kKiB, '\0');
};

bool has_wildcard(std::string_view path) { return path.find_first_of("*?[") != std::string_view::npos; }

/// As in Docker, a path cannot climb out of its tree.
std::vector<std::string> paths_matching(Tree& tree, const std::string& pattern) {
  std::vector<std::string> found{""};
  for (const auto& part : std::filesystem::path("/./" + pattern).lexically_normal().relative_path()) {
    if (part.empty()) continue;
    for (const std::string& folder : std::exchange(found, {})) {
      const Tree::Node* node = tree.find_node(folder);
      if (node == nullptr) continue;
      if (!has_wildcard(pattern)) found.push_back(cat(folder, "/", part.string()));
      for (auto child = node->children.begin(); has_wildcard(pattern) && child != node->children.end(); ++child) {
        if (fnmatch(part.c_str(), child->first.c_str(), 0) == 0) found.push_back(cat(folder, "/", child->first));
      }
    }
  }
  std::erase_if(found, [&](const std::string& path) { return tree.find_node(path) == nullptr; });
  return found;
}

}  // namespace

void Stack::select(const std::vector<std::string_view>& patterns, Choice how, const std::string& output) {
  SelectionWriter out(output);
  for (const std::string_view pattern : patterns) {
    const std::vector<std::string> paths = paths_matching(tree_, std::string(pattern));
    if (paths.empty() && !has_wildcard(pattern)) {
      throw Failure(Code::not_found, cat("there is no ", quote(pattern), " to copy; check the path",
                                         how.keeps_times ? "" : ", and that .dockerignore does not leave it out"));
    }
    for (const std::string& path : paths) {
      const Tree::Node& node = *tree_.find_node(path);
      if (how.unpacks && S_ISREG(node.inode->mode) && is_archive(open_file(node.inode->data, O_RDONLY).get())) {
        Stack contents(new_file(), limit_ - std::min(limit_, used_), remedy_);
        make_folders(contents.folder_, 0700);
        contents.apply(open_file(node.inode->data, O_RDONLY).get(), false);
        used_ += contents.used_;
        out.add_source("archive", contents.tree_.root(), true);
      } else {
        out.add_source(S_ISDIR(node.inode->mode) ? "folder" : "file/" + base_name(path), node, how.keeps_times);
      }
    }
  }
  out.finish();
}

// Unlike a user who runs a command, an owner that is only a number has the group of that number.
Inode Stack::stamped(Inode inode, const Placing& how) {
  if (!how.owner.empty()) {
    if (placer_.first != how.owner) placer_ = {how.owner, account(how.owner)};
    inode.uid = placer_.second.uid;
    inode.gid = how.owner.find_first_not_of("0123456789") == std::string::npos ? inode.uid : placer_.second.gid;
  }
  if (!how.mode.empty() && !S_ISLNK(inode.mode)) inode.mode = (inode.mode & S_IFMT) | std::stoul(how.mode, nullptr, 8);
  if (inode.mtime == 0) inode.mtime = how.time;
  return inode;
}

void Stack::place_folder(const std::string& path, const Placing& how) {
  const Inode* there = tree_.find(path);
  if (there != nullptr && !S_ISDIR(there->mode))
    throw Failure(Code::bad_request, cat(quote(path), " is not a folder; use another place, or remove it first"));
  if (there != nullptr) return;
  place_folder(parent_path(path), {.owner = how.owner, .time = how.time});
  if (tree_.find(path, false) == nullptr) tree_.add(path, stamped({}, how));  // or it is a link that leads nowhere yet
}

std::string Stack::place_for_file(const std::string& name, const Placing& how) {
  const Inode* there = tree_.find(how.to);
  const bool goes_inside = how.to.ends_with('/') || (there != nullptr && S_ISDIR(there->mode));
  std::string path = goes_inside ? resolve_path(how.to, name) : tree_.without_link(how.to);
  place_folder(parent_path(path), {.owner = how.owner, .time = how.time});
  return path;
}

void Stack::place_inode(const std::string& path, Inode inode) {
  const Inode* there = tree_.find(path, S_ISDIR(inode.mode));
  if (there != nullptr && S_ISDIR(there->mode) != S_ISDIR(inode.mode)) {
    throw Failure(Code::bad_request, cat(quote(path), S_ISDIR(there->mode) ? " is a folder" : " is not a folder",
                                         " in the image; copy to another place, or remove it in an earlier step"));
  }
  if (there == nullptr || !S_ISLNK(tree_.find(path, false)->mode) || !S_ISDIR(inode.mode))
    tree_.add(path, std::move(inode));
}

void Stack::place(int archive, const Placing& how) {
  placer_ = {};
  bool is_renamed = false;
  read(archive, [&](struct archive* in, archive_entry* entry, const std::string& name) {
    const auto inner = [](const std::string& whole) { return whole.substr(std::min(whole.find('/'), whole.size())); };
    if (is_renamed)
      throw Failure(Code::bad_request, cat("it has several sources; end ", quote(how.to), " with a slash"));
    if (name.starts_with("file/")) {
      const std::string path = place_for_file(inner(name).substr(1), how);
      place_inode(path, stamped(take(in, entry), how));
      is_renamed = !S_ISDIR(tree_.find(how.to)->mode);
    } else if (inner(name).size() <= 1) {
      place_folder(how.to, how);
    } else if (const char* existing = archive_entry_hardlink(entry)) {
      tree_.link(how.to + inner(name), how.to + inner(existing));
    } else if (name.starts_with("archive/")) {
      place_inode(how.to + inner(name), stamped(take(in, entry), {.owner = how.owner}));
    } else {
      place_inode(how.to + inner(name), stamped(take(in, entry), how));
    }
  });
}

void Stack::place_text(int file, const std::string& name, const Placing& how) {
  placer_ = {};
  place_inode(place_for_file(name, how), stamped({.mode = S_IFREG | 0644, .data = copy_of(file)}, how));
}

void Stack::make_folders_of(const Placing& how) {
  placer_ = {};
  place_folder(how.to, how);
}

}  // namespace sandpool::images
