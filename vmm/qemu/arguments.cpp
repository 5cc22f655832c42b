#include "vmm/qemu/arguments.h"

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "io/files.h"
#include "protocol/guest.h"
#include "vmm/kernel.h"

namespace sandpool::vmm::qemu {
namespace {

using Arguments = std::vector<std::string>;

void add(Arguments& out, const char* option, std::string value) {
  out.emplace_back(option);
  out.push_back(std::move(value));
}

void add_device(Arguments& out, std::string_view name, std::string_view node, std::string_view more = "") {
  // By default a full host disk would pause the machine; the guest should see an error instead.
  add(out, "-device",
      cat("virtio-blk-device,drive=", node, ",serial=", name,
          ",werror=report,rerror=report,event_idx=on,request-merging=on", more));
}

void add_disk(Arguments& out, std::string_view name, const std::string& source, std::string_view more = "") {
  add(out, "-blockdev", cat("node-name=", name, ",", source));
  add_device(out, name, name, more);
}

// A hole needs no file, so a clone of a fork server has nothing more to be given.
void add_volume_disk(Arguments& out, const Setup& setup, const VolumeDisk& disk, bool has_file) {
  add(out, "-blockdev",
      cat("node-name=", disk.name, ",driver=raw,", disk.writable ? "discard=unmap," : "read-only=on,",
          has_file ? "file.driver=file,file.locking=off,file.filename=" + disk.file()
                   : cat("file.driver=null-co,file.read-zeroes=on,file.size=", kLargestVolume)));
  if (!disk.writable || setup.disk_rate == 0) return add_device(out, disk.name, disk.name);
  const std::string limited = disk.name + "-limited";
  add(out, "-blockdev",
      cat("node-name=", limited, ",driver=throttle,throttle-group=rate,discard=unmap,file=", disk.name));
  add_device(out, disk.name, limited);
}

std::string scratch_source(Arguments& out, const Setup& setup) {
  if (setup.disk_rate == 0)
    return cat("driver=file,locking=off,cache.no-flush=on,discard=unmap,filename=", store::kScratchFile);
  const nlohmann::ordered_json group{{"qom-type", "throttle-group"},
                                     {"id", "rate"},
                                     {"limits", {{"bps-total", setup.disk_rate}, {"iops-total", setup.disk_ops}}}};
  add(out, "-object", group.dump());
  return cat("driver=throttle,throttle-group=rate,cache.no-flush=on,discard=unmap,",
             "file.driver=file,file.locking=off,file.filename=", store::kScratchFile);
}

void add_devices(Arguments& out, const Setup& setup) {
  // A request has at most as many pages as its queue has entries.
  constexpr std::string_view kLargeRequests = ",queue-size=1024";
  add(out, "-chardev", cat("socket,id=channel,server=on,wait=off,fd=", kChannelFd));
  add(out, "-device", "virtio-serial-device,max_ports=2");
  add(out, "-device", cat("virtserialport,chardev=channel,name=", protocol::guest::kPortName));
  add_disk(out, protocol::guest::kRootSerial,
           cat("driver=file,read-only=on,locking=off,filename=", io::fd_path(kRootFd)));
  add_disk(out, protocol::guest::kScratchSerial, scratch_source(out, setup), kLargeRequests);
  add_disk(out, protocol::guest::kLaneSerial,
           cat("driver=file,locking=off,cache.no-flush=on,filename=", io::fd_path(kLaneFd)), kLargeRequests);
  add_disk(out, protocol::guest::kWorkspaceSerial,
           cat("driver=raw,read-only=on,file.driver=file,file.locking=off,file.filename=", store::kWorkspaceFile));
}

Arguments common_arguments(const Setup& setup, const MachineSpec& spec, bool share_memory,
                           const std::vector<VolumeFile>& volumes = {}) {
  Arguments out{setup.binary, "-nodefaults", "-no-user-config", "-no-reboot"};
  // Debian's kernel finds virtio devices only through ACPI. It stops its tick when idle only with a PIT and ARAT.
  // One IOAPIC leaves room for 8 devices; the empty places of a second cost memory and time in every clone.
  add(out, "-machine",
      cat("microvm,memory-backend=ram,acpi=on,pit=on,pic=on,rtc=on,pcie=off,usb=off,ioapic2=",
          spec.volume_disks.fits_in({}) ? "off" : "on"));
  // Where SeaBIOS is the default, it puts the ACPI tables at the top of memory, and some sizes of initramfs overwrite
  // them.
  add(out, "-bios", "qboot.rom");
  add(out, "-accel", setup.kvm ? "kvm" : "tcg,tb-size=256");
  // Many images need x86-64-v2. OpenBLAS takes this model for an Opteron, and so uses 3DNow! without asking.
  add(out, "-cpu", setup.kvm ? "host,-vmx,-svm" : "qemu64,+arat,+ssse3,+sse4.1,+sse4.2,+popcnt,+3dnow,+3dnowext");
  add(out, "-smp", cat(spec.vcpus));
  add(out, "-m", cat(spec.memory / kMiB, "M"));
  add(out, "-object",
      cat("memory-backend-file,id=ram,size=", spec.memory, ",share=", share_memory ? "on" : "off",
          ",mem-path=", io::fd_path(kMemoryFd)));
  add(out, "-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
  add(out, "-display", "none");
  add(out, "-serial", "stdio");
  add(out, "-chardev", cat("socket,id=qmp,fd=", kQmpFd));
  add(out, "-mon", "chardev=qmp,mode=control");
  add_devices(out, setup);
  for (const VolumeDisk& disk : list_disks(spec.volume_disks)) {
    const auto is_there = [&](const VolumeFile& one) { return one.disk.name == disk.name && one.is_there_at_launch; };
    add_volume_disk(out, setup, disk, std::ranges::any_of(volumes, is_there));
  }
  return out;
}

std::string kernel_options(const Setup& setup, uint64_t tsc_khz) {
  std::string options = cat(kKernelOptions, " reboot=t pci=off");
  if (setup.kvm) return options;
  // The emulator caches translated code by address, and timing loops are unreliable in it.
  return cat(options,
             " norandmaps randomize_kstack_offset=off mitigations=off hardened_usercopy=off no_timer_check "
             "tsc=reliable tsc_early_khz=",
             tsc_khz);
}

}  // namespace

Arguments boot_arguments(const Setup& setup, const MachineSpec& spec, uint64_t tsc_khz) {
  Arguments out = common_arguments(setup, spec, true);
  add(out, "-kernel", io::fd_path(kKernelFd));
  add(out, "-initrd", io::fd_path(kInitramfsFd));
  add(out, "-append", kernel_options(setup, tsc_khz));
  return out;
}

Arguments restore_arguments(const Setup& setup, const MachineSpec& spec, const std::vector<VolumeFile>& volumes) {
  Arguments out = common_arguments(setup, spec, false, volumes);
  add(out, "-incoming", "defer");
  return out;
}

}  // namespace sandpool::vmm::qemu
