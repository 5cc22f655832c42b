#include "images/flatten/stack.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "protocol/guest.h"

namespace sandpool::images {
namespace {

constexpr std::string_view kWhiteout = ".wh.";
constexpr std::string_view kOpaque = ".wh..wh..opq";
/// Each entry counts this much beyond its bytes, so that empty ones are bounded too.
constexpr uint64_t kEntryCost = 512;
constexpr uint64_t kNodeCost = 4 * kKiB;
/// For each file, with their names. fakeroot can hold no more.
constexpr size_t kAttributeRoom = 900;

[[noreturn]] void refuse_archive(archive* in) {
  const char* why = archive_error_string(in);
  if (archive_errno(in) == ENOSPC) throw Failure(errno_error("cannot unpack it", ENOSPC));
  throw Failure(Code::bad_request, cat("it is not a whole tar archive (", printable(why != nullptr ? why : "?"),
                                       "); give one that is plain or compressed with gzip, zstd, xz or bzip2"));
}

std::string text_of(const char* text) { return text != nullptr ? text : ""; }

/// Those of overlayfs would be taken as orders by the guest's own overlay.
bool is_kept(std::string_view attribute) {
  if (attribute.starts_with("user.overlay.") || attribute.starts_with("trusted.overlay.")) return false;
  return attribute.starts_with("user.") || attribute.starts_with("trusted.") || attribute == "security.capability" ||
         attribute == "system.posix_acl_access" || attribute == "system.posix_acl_default";
}

uint32_t id_in(archive_entry* entry, int64_t id) {
  if (id >= 0 && id < UINT32_MAX) return id;
  throw Failure(Code::bad_request,
                cat(quote(text_of(archive_entry_pathname(entry))), " has an owner or group that Linux cannot have"));
}

bool is_device(archive_entry* entry) {
  const mode_t type = archive_entry_filetype(entry);
  return type == AE_IFCHR || type == AE_IFBLK || type == AE_IFSOCK;
}

std::shared_ptr<archive> new_reader() {
  std::shared_ptr<archive> in(archive_read_new(), archive_read_free);
  for (const auto support :
       {archive_read_support_format_tar, archive_read_support_format_empty, archive_read_support_filter_gzip,
        archive_read_support_filter_zstd, archive_read_support_filter_xz, archive_read_support_filter_bzip2})
    support(in.get());
  archive_read_set_format_option(in.get(), "tar", "mac-ext", nullptr);
  return in;
}

}  // namespace

bool Stack::is_archive(int file) {
  const auto in = new_reader();
  archive_entry* entry = nullptr;
  if (archive_read_open_fd(in.get(), file, 64 * kKiB) != ARCHIVE_OK) return false;
  const int status = archive_read_next_header(in.get(), &entry);
  return status == ARCHIVE_OK || status == ARCHIVE_WARN;
}

void Stack::read(int archive, const OnEntry& on_entry) {
  tree_.begin_layer();
  const auto in = new_reader();
  if (archive_read_open_fd(in.get(), archive, 256 * kKiB) != ARCHIVE_OK) refuse_archive(in.get());
  archive_entry* entry = nullptr;
  // A name that is not ASCII brings a warning, and is left as the bytes that it was.
  for (int status = 0; (status = archive_read_next_header(in.get(), &entry)) != ARCHIVE_EOF;) {
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) refuse_archive(in.get());
    used_ += std::min<uint64_t>(archive_entry_size(entry), limit_) + kEntryCost;
    if (used_ + tree_.nodes() * kNodeCost > limit_) {
      throw Failure(Code::too_large,
                    cat("with it, the files come to more than ", format_size(limit_), "; use fewer, or ", remedy_));
    }
    on_entry(in.get(), entry, text_of(archive_entry_pathname(entry)));
  }
}

Inode Stack::take(archive* in, archive_entry* entry) {
  Inode inode{archive_entry_mode(entry), id_in(entry, archive_entry_uid(entry)), id_in(entry, archive_entry_gid(entry)),
              archive_entry_mtime(entry)};
  const char* name = nullptr;
  const void* value = nullptr;
  size_t size = 0;
  size_t room = kAttributeRoom;
  for (archive_entry_xattr_reset(entry); archive_entry_xattr_next(entry, &name, &value, &size) == ARCHIVE_OK;) {
    const auto same = [&](const auto& attribute) { return attribute.first == name; };  // an archive may say it twice
    if (!is_kept(name) || std::ranges::any_of(inode.attributes, same)) continue;
    const size_t needed = std::strlen(name) + 1 + size;
    if (needed > room && left_out_.empty())
      left_out_ = cat(quote(name), " of ", quote(text_of(archive_entry_pathname(entry))));
    if (needed > room) continue;
    room -= needed;
    inode.attributes.emplace_back(name, std::string(static_cast<const char*>(value), size));
  }
  if (S_ISLNK(inode.mode)) inode.data = text_of(archive_entry_symlink(entry));
  if (S_ISLNK(inode.mode) || S_ISDIR(inode.mode) || S_ISFIFO(inode.mode)) return inode;
  inode.mode = S_IFREG | (inode.mode & ALLPERMS);
  inode.data = new_file();
  const Fd file = open_file(inode.data, O_WRONLY | O_CREAT | O_EXCL);
  const int64_t length = archive_entry_size(entry);
  check(ftruncate(file.get(), length), "cannot unpack it");
  la_int64_t offset = 0;
  for (int status = 0; (status = archive_read_data_block(in, &value, &size, &offset)) != ARCHIVE_EOF;) {
    if (status != ARCHIVE_OK || offset < 0 || offset > length || static_cast<int64_t>(size) > length - offset)
      refuse_archive(in);
    write_at(file, offset, {static_cast<const char*>(value), size}, "its files");
  }
  return inode;
}

void Stack::apply(int archive, bool of_image) {
  read(archive, [&](struct archive* in, archive_entry* entry, const std::string& path) {
    const size_t start = path.rfind('/', path.find_last_not_of('/')) + 1;
    const std::string folder = path.substr(0, start);
    const std::string_view name = std::string_view(path).substr(start);
    if (of_image && name == kOpaque) return tree_.hide_within(folder);
    if (of_image && name.starts_with(kWhiteout)) {
      if (const std::string_view hidden = name.substr(kWhiteout.size()); !hidden.empty() && hidden != ".")
        tree_.hide(cat(folder, hidden));
      return;
    }
    if (const char* existing = archive_entry_hardlink(entry)) return tree_.link(path, existing);
    is_device(entry) ? tree_.hide(path) : tree_.add(path, take(in, entry));
  });
}

User Stack::account(const std::string& who) {
  return find_account(who, [this](const char* path) {
    const Inode* table = tree_.find(path);
    return table != nullptr && S_ISREG(table->mode) ? read_text(table->data) : "";
  });
}

void Stack::make_folder(const std::string& path, const std::string& owner, int64_t time) {
  User user;
  try {
    user = account(owner);
  } catch (const Failure&) {
    // A later step may add that user.
  }
  if (tree_.find(path, false) == nullptr) tree_.add(path, {S_IFDIR | 0755, user.uid, user.gid, time});
}

void Stack::copy(int archive, const std::string& to, const std::string& owner, int64_t time) {
  const User user = account(owner);
  const auto has_folder = [this](const std::string& path) {
    const Inode* there = tree_.find(path);
    return there != nullptr && S_ISDIR(there->mode);
  };
  size_t entries = 0;
  bool renamed = false;
  read(archive, [&](struct archive* in, archive_entry* entry, const std::string& name) {
    if (is_device(entry)) return;
    if (renamed) throw Failure(Code::bad_request, cat("it has several files; end ", quote(to), " with a slash"));
    const bool is_folder = archive_entry_filetype(entry) == AE_IFDIR;
    renamed = entries++ == 0 && !is_folder && !to.ends_with('/') && !to.ends_with("/.") && !has_folder(to);
    const std::string path = renamed ? to : cat(to, "/", name);
    if (const char* existing = archive_entry_hardlink(entry)) return tree_.link(path, cat(to, "/", existing));
    if (is_folder && has_folder(path)) return;
    const Inode* old = tree_.find(path, false);
    if (old != nullptr && (is_folder || S_ISDIR(old->mode))) {
      throw Failure(Code::bad_request, cat(quote(path), is_folder ? " is not a folder" : " is a folder",
                                           " in the template; copy to another place, or remove it in an earlier step"));
    }
    Inode inode = take(in, entry);
    tree_.add(path, {inode.mode, user.uid, user.gid, time, std::move(inode.data)});
  });
}

std::string Stack::copy_of(int file) {
  const Fd source(file);
  std::string bytes(size_of(source), '\0');
  std::string path = new_file();
  write_text(path, read_at(source, 0, bytes, "a file"));
  return path;
}

void Stack::add_program(int file, const std::string& path) {
  tree_.add(path, {.mode = S_IFREG | 0700, .data = copy_of(file)});
}

void Stack::hide(const std::string& path) {
  tree_.begin_layer();
  tree_.hide(path);
}

void Stack::make_bootable() {
  const auto has = [this](const char* path) { return tree_.find(path, false) != nullptr; };
  if ((has("oci-layout") || (has("manifest.json") && has("repositories"))) && !has("bin") && !has("usr"))
    throw Failure(Code::bad_request, "it is an image's archive; give it as image_file, and not as root");
  tree_.begin_layer();
  for (const std::string_view path : protocol::guest::kMadeAtBoot) tree_.hide(path);
  for (const char* path : {"dev", "proc", "sys", "run", "mnt"}) {
    if (const Inode* there = tree_.find(path, false); there == nullptr || !S_ISDIR(there->mode)) tree_.add(path, {});
  }
  if (const Inode* etc = tree_.find("etc"); etc == nullptr || !S_ISDIR(etc->mode)) tree_.add("etc", {});
  if (tree_.find("tmp", false) == nullptr) tree_.add("tmp", {S_IFDIR | S_ISVTX | ACCESSPERMS});
}

void Stack::write_out(const std::string& root, bool owners) { write_node(tree_.root(), root, owners); }

// Each folder on the way was made just before, so there is no link to follow.
void Stack::write_node(const Tree::Node& node, const std::string& path, bool owners) {
  const Inode& inode = *node.inode;
  const char* name = path.c_str();
  const std::string failed = "cannot write " + quote(path);
  if (node.inode.use_count() > 1) {
    const auto [first, is_first] = written_.try_emplace(&inode, path);
    if (!is_first) return void(check(linkat(AT_FDCWD, first->second.c_str(), AT_FDCWD, name, 0), failed));
  }
  check(S_ISDIR(inode.mode)   ? mkdir(name, 0700)
        : S_ISLNK(inode.mode) ? symlink(inode.data.c_str(), name)
        : S_ISREG(inode.mode) ? rename(inode.data.c_str(), name)
                              : mknod(name, S_IFIFO | 0600, 0),
        failed);
  for (const auto& [child, below] : node.children) write_node(*below, cat(path, "/", child), owners);
  if (owners) check(lchown(name, inode.uid, inode.gid), failed);
  const mode_t mode = owners ? inode.mode & ALLPERMS : protocol::guest::mode_in_workspace(inode.mode);
  if (!S_ISLNK(inode.mode)) check(chmod(name, mode), failed);
  for (const auto& [key, value] : inode.attributes) {
    if (!owners) break;
    check(lsetxattr(name, key.c_str(), value.data(), value.size(), 0),
          cat("cannot keep the attribute ", quote(key), " of"), quote(path));
  }
  const std::array<timespec, 2> times{{{inode.mtime, 0}, {inode.mtime, 0}}};
  check(utimensat(AT_FDCWD, name, times.data(), AT_SYMLINK_NOFOLLOW), failed);
}

}  // namespace sandpool::images
