// What earlier releases have stored, which must still open.
#include <fcntl.h>

#include <filesystem>

#include "tests/store/model.h"
#include "vmm/qemu/arguments.h"
#include "workspaces/volume_folder.h"

namespace sandpool::testing {
namespace {

/// What the stored sample holds: a checkpoint with a file, its child, and a detached sandbox.
Model fill_sample(Store& in, const std::string& scratch) {
  Dice dice(2);
  Model model;
  write_text(scratch, "a root file system");
  ManifestWriter base(in, ManifestWriter::Purpose::base);
  base.copy_file(store::kRootRole, scratch);
  const store::Pin first = change(in, model, base.finish(kHardware), dice);
  in.put(checkpoint_record("cp-1"), first);
  const store::Pin second = change(in, model, first, dice);
  in.put(checkpoint_record("cp-2", "cp-1"), second);
  in.put(
      {.id = "sb-1", .kind = std::string(store::kSandbox), .expires_ms = 5, .context = {.terms = {{.detached = true}}}},
      second);
  return model;
}

std::string qemu_layout(VolumeDisks disks) {
  return join(vmm::qemu::restore_arguments({"qemu", false}, {.vcpus = 1, .memory = 256 * kMiB, .volume_disks = disks}),
              "\n") +
         "\n";
}

TEST_CASE("the stored sample of each format opens whole") {
  const int format = GENERATE(1, 2);
  const std::string samples = cat(SANDPOOL_SAMPLES "/format-", format);
  const TempFolder folder;
  Store today(folder / "today", kNoQuota);
  const Model expected = fill_sample(today, folder / "root");
  std::filesystem::copy(samples + "/store", folder / "sample", std::filesystem::copy_options::recursive);
  Store sample(folder / "sample", kNoQuota);
  CHECK(sample.open("cp-2").record.parent == "cp-1");
  CHECK(sample.open("cp-2").record.owner == Owner{1000, "tenant"});
  CHECK(sample.open("sb-1").record.context.terms.detached);
  CHECK(sample.open("sb-1").record.expires_ms == 5);
  for (const store::Entry& entry : {sample.open("cp-2"), imported(sample, read_text(samples + "/export.tar.zst"))}) {
    CHECK((contents(sample, entry.manifest) == expected));
    CHECK(read_text(sample.blobs().check_file(*entry.manifest, store::kRootRole)) == "a root file system");
    CHECK(entry.record.name == "name of cp-2");
    CHECK(entry.record.context.env.at("MODE") == "fast");
    CHECK(store::misfit(entry.manifest->hardware.traits, kHardware.traits).empty());
    CHECK(entry.manifest->hardware.volume_disks == VolumeDisks{0, 0});
  }
  CHECK(qemu_layout(format == 1 ? VolumeDisks{0, 0} : VolumeDisks{2, 1}) ==
        read_text(cat(samples, "/qemu-layout-", format, ".txt")));
  if (format == 1) return;

  const store::Entry built = sample.open("tp-1");
  CHECK(built.manifest->part(store::kRootRole) != nullptr);
  CHECK(contents(sample, built.manifest).devices == "a root file system");  // its only part
  CHECK(built.record.context.shrunk == Size{1, 128 * kMiB, kGiB});
  CHECK(built.record.context.volumes.at(0).path == "/data");
  const workspaces::VolumeRecord volume = workspaces::VolumeFolder(samples + "/volume").read_record().value();
  CHECK(cat(volume.uid, volume.tenant, volume.name, volume.size, volume.was_written) ==
        cat(1000, "tenant", "data", kGiB, true));
}

// Run by hand in an empty folder, once for each new format. A sample is never written again.
TEST_CASE("write a sample of the present format", "[.sample]") {
  const TempFolder folder;
  Store in("store", kNoQuota);
  fill_sample(in, folder / "root");
  ManifestWriter built(in, ManifestWriter::Purpose::checkpoint);
  built.add_root(open_file(folder / "root", O_RDONLY), {});
  in.put({.id = "tp-1",
          .kind = std::string(store::kTemplate),
          .name = "app",
          .context = {.shrunk = Size{1, 128 * kMiB, kGiB}, .volumes = {{"data", "/data", true, "read0", "1f"}}}},
         built.finish(kHardware));
  write_text("export.tar.zst", exported(in, in.open("cp-2")));
  write_text(cat("qemu-layout-", store::Traits().layout, ".txt"), qemu_layout({}));
  make_folders("volume", 0755);
  workspaces::VolumeFolder("./volume")
      .write_record(
          {.uid = 1000, .tenant = "tenant", .name = "data", .size = kGiB, .stamp = "1f", .was_written = true});
  CHECK(unlink("store/reserve") == 0);
}

}  // namespace
}  // namespace sandpool::testing
