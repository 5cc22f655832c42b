#include "tests/support/tar.h"

#include <archive.h>
#include <archive_entry.h>

#include <memory>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "io/child.h"

namespace sandpool::testing {

std::string tar_of(const TarEntries& entries, bool gzip) {
  std::string bytes;
  const std::shared_ptr<archive> out(archive_write_new(), archive_write_free);
  archive_write_set_format_pax_restricted(out.get());
  if (gzip) archive_write_add_filter_gzip(out.get());
  archive_write_set_bytes_per_block(out.get(), 0);
  const auto append = [](archive* /*out*/, void* to, const void* data, size_t size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(data), size);
    return static_cast<la_ssize_t>(size);
  };
  archive_write_open(out.get(), &bytes, nullptr, append, nullptr);
  for (const TarEntry& one : entries) {
    const std::shared_ptr<archive_entry> entry(archive_entry_new(), archive_entry_free);
    archive_entry_copy_pathname(entry.get(), one.path.c_str());
    archive_entry_set_mode(entry.get(), one.mode != 0 ? one.mode : S_IFREG | 0644);
    archive_entry_set_uid(entry.get(), one.uid);
    archive_entry_set_gid(entry.get(), one.gid);
    archive_entry_set_mtime(entry.get(), 1'000'000'000, 0);
    archive_entry_set_size(entry.get(), S_ISREG(one.mode) ? std::ssize(one.data) : 0);
    if (S_ISLNK(one.mode)) archive_entry_copy_symlink(entry.get(), one.data.c_str());
    if (one.mode == 0) archive_entry_copy_hardlink(entry.get(), one.data.c_str());
    for (const auto& [name, value] : one.attributes)
      archive_entry_xattr_add_entry(entry.get(), name.c_str(), value.data(), value.size());
    if (archive_write_header(out.get(), entry.get()) < ARCHIVE_WARN)
      throw Failure(Code::internal, "cannot add " + one.path);
    if (S_ISREG(one.mode)) archive_write_data(out.get(), one.data.data(), one.data.size());
  }
  archive_write_close(out.get());
  return bytes;
}

TarEntries programs(const std::vector<std::string>& names) {
  io::Invocation ldd{{"/usr/bin/ldd"}};
  std::set<std::string> paths;
  for (const std::string& name : names) paths.insert(ldd.argv.emplace_back("/bin/" + name));
  io::run_tool(ldd, {.on_line = [&](std::string_view line) {
                 const size_t start = line.find('/');
                 if (line.starts_with('\t') && start != std::string_view::npos)
                   paths.emplace(line.substr(start, line.rfind(" (") - start));
               }});
  TarEntries entries;
  for (const std::string& path : paths) entries.push_back({path.substr(1), read_text(path), S_IFREG | 0755});
  return entries;
}

}  // namespace sandpool::testing
