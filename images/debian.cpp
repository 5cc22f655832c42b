#include "images/debian.h"

#include <archive.h>
#include <archive_entry.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "core/text.h"
#include "images/stages.h"

namespace sandpool::images {
namespace {

class Cpio {
 public:
  explicit Cpio(const std::string& path) : path_(path) {
    require(archive_write_set_format_cpio_newc(archive_.get()) == ARCHIVE_OK &&
            archive_write_open_filename(archive_.get(), path.c_str()) == ARCHIVE_OK);
  }

  void add(const std::string& name, mode_t mode, std::string_view data = {}) {
    const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(), name.c_str());
    archive_entry_set_mode(entry.get(), mode);
    archive_entry_set_nlink(entry.get(), 1);
    archive_entry_set_size(entry.get(), std::ssize(data));
    require(archive_write_header(archive_.get(), entry.get()) == ARCHIVE_OK &&
            archive_write_data(archive_.get(), data.data(), data.size()) == std::ssize(data));
  }

  void finish() { require(archive_write_close(archive_.get()) == ARCHIVE_OK); }

 private:
  void require(bool succeeded) const {
    if (!succeeded) throw Failure(errno_error("cannot write " + path_, archive_errno(archive_.get())));
  }

  std::string path_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_write_new(), archive_write_free};
};

}  // namespace

CacheEntry ensure_image(const Config& config, const TemplateConfig& settings, const BuildControl& control) {
  return ensure_image(config, {config.cache_dir + "/images"}, settings, 1024 * kGiB, control);
}

CacheEntry ensure_image(const Config& config, const Cache& cache, const TemplateConfig& settings, uint64_t limit,
                        const BuildControl& control) {
  const std::string script = read_text(libexec_path("build-debian-image"));
  const std::set<std::string> packages(settings.packages.begin(), settings.packages.end());
  return cached(cache, cat(script, join(packages, " ")), control, [&](const std::string& folder) {
    control.progress("building the guest image from Debian's packages; this takes a minute or two, once");
    build_image(jail::Jail::of(config), script, {packages.begin(), packages.end()}, limit, folder, control);
  });
}

vmm::MachineSpec spec_for(const CacheEntry& image, const TemplateConfig& settings) {
  return {settings.vcpus,
          settings.memory,
          settings.disk,
          image.folder + "/root.erofs",
          image.folder + "/vmlinux",
          "",
          libexec_path("sandpool-agent"),
          settings.volume_disks};
}

void write_initramfs(const std::string& path, const CacheEntry& image, std::string_view agent) {
  Cpio cpio(path);
  cpio.add("init", S_IFREG | 0755, agent);
  for (const char* folder : {"modules", "spare-modules"}) {
    cpio.add(folder, S_IFDIR | 0755);
    for (const auto& module : std::filesystem::directory_iterator(cat(image.folder, "/", folder)))
      cpio.add(cat(folder, "/", module.path().filename().string()), S_IFREG | 0644, read_text(module.path()));
  }
  cpio.finish();
}

}  // namespace sandpool::images
