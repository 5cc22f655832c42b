#include "vmm/qemu/descriptors.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "core/text.h"
#include "jail/forks/messages.h"
#include "vmm/qemu/arguments.h"

namespace sandpool::vmm::qemu {
namespace {

using Role = Descriptor::Role;

uint64_t hex_after(const std::string& text, std::string_view label) {
  const size_t at = text.find(label);
  return at == std::string::npos ? 0 : std::strtoull(&text[at + label.size()], nullptr, 16);
}

Descriptor describe(const std::string& process, int fd) {
  const auto target_of = [&](int one) { return std::filesystem::read_symlink(cat(process, "/fd/", one)).string(); };
  const std::string target = target_of(fd);
  const std::string details = read_text(cat(process, "/fdinfo/", fd));
  if (fd == kQmpFd) return {Role::control};
  if (fd == kChannelFd) return {Role::listener};
  if (fd == STDOUT_FILENO || fd == STDERR_FILENO) return {Role::console};
  if (fd == jail::forks::kServerFd || target == "/dev/null") return {};
  if (target.starts_with("socket:")) return {Role::channel};
  if (target == target_of(kLaneFd)) return {Role::lane};
  if (target.starts_with("/memfd:sandpool-")) return {};  // it has been mapped or read
  if (target == target_of(kRootFd)) return {Role::root};
  if (target.ends_with(cat("/", store::kScratchFile))) return {Role::scratch};
  if (target.ends_with(cat("/", store::kWorkspaceFile))) return {Role::workspace};
  if (target == "anon_inode:[eventfd]") return {Role::event, hex_after(details, "eventfd-count:")};
  if (target == "anon_inode:[signalfd]") return {Role::signal, hex_after(details, "sigmask:")};
  if (target == "anon_inode:[eventpoll]" && details.find("tfd:") == std::string::npos) return {Role::epoll};
  throw Failure(Code::unsupported, cat("this QEMU holds ", printable(target), ", which its clones would share"));
}

}  // namespace

std::vector<Descriptor> descriptors_of(pid_t qemu) {
  const std::string process = cat("/proc/", qemu);
  std::vector<Descriptor> all;
  for (const auto& entry : std::filesystem::directory_iterator(process + "/fd")) {
    const int fd = std::stoi(entry.path().filename());
    all.resize(std::max<size_t>(all.size(), fd + 1));
    all[fd] = describe(process, fd);
  }
  if (std::ranges::count(all, Role::channel, &Descriptor::role) != 1)
    throw Failure(Code::unsupported, "this QEMU's sockets are not as expected");
  return all;
}

Fd make_like(const Descriptor& original) {
  constexpr const char* kFailure = "cannot make a clone's descriptors";
  if (original.role == Role::event) return Fd(check(eventfd(original.value > 0 ? 1 : 0, EFD_CLOEXEC), kFailure));
  if (original.role == Role::epoll) return Fd(check(epoll_create1(EPOLL_CLOEXEC), kFailure));
  sigset_t signals{};
  std::memcpy(&signals, &original.value, sizeof original.value);
  return Fd(check(signalfd(-1, &signals, SFD_CLOEXEC), kFailure));
}

}  // namespace sandpool::vmm::qemu
