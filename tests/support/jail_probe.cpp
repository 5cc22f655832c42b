// Stands in for a program that has been taken over: it tries one act, on what the test has set up, and says how it
// went.
//
//   jail-probe ACT [TARGET]
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

constexpr size_t kMiB = size_t{1} << 20;

long connect_unix(const char* name, bool abstract) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = std::string_view(name).copy(address.sun_path + (abstract ? 1 : 0), sizeof address.sun_path - 1);
  const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  return fd < 0 ? fd : connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof address.sun_family + 1 + size);
}

long connect_loopback(int port) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  return fd < 0 ? fd : connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof address);
}

/// With the socket that is descriptor 3.
long aim_socket(std::string_view act, int port) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* any = reinterpret_cast<sockaddr*>(&address);
  const msghdr message{.msg_name = any, .msg_namelen = sizeof address};
  if (act == "sendto") return sendto(3, "X", 1, 0, any, sizeof address);
  if (act == "sendmsg") return sendmsg(3, &message, 0);
  if (act == "setsockopt") return setsockopt(3, IPPROTO_IP, IP_OPTIONS, nullptr, 0);
  return act == "connect" ? connect(3, any, sizeof address) : send(3, "X", 1, 0);
}

long on_file(const char* path, long (*use)(int fd)) {
  const int fd = open(path, O_RDWR);
  return fd < 0 ? fd : use(fd);
}

long fill_folder() {
  for (char name[] = "made-a"; name[5] < 'u'; ++name[5]) {
    const int fd = open(name, O_WRONLY | O_CREAT, 0600);
    if (fd < 0 || fallocate(fd, 0, 0, kMiB) < 0) return -1;
  }
  return 0;
}

long take_memory(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (memory == MAP_FAILED) return -1;
  std::memset(memory, 1, size);
  return 0;
}

long make_threads(int count) {
  for (int i = 0; i < count; ++i) {
    pthread_t thread{};
    errno = pthread_create(
        &thread, nullptr, [](void* none) { return sleep(60) == 0 ? none : nullptr; }, nullptr);
    if (errno != 0) return -1;
  }
  return 0;
}

long find_descriptor(int from) {
  for (int fd = from; fd < 4096; ++fd) {
    if (fcntl(fd, F_GETFD) >= 0) return 0;
  }
  return -1;
}

/// Prints its id, and is gone from this one's group and session. With `stay`, this one does not end either.
long leave_process(bool stay) {
  const pid_t pid = fork();
  if (pid < 0) return -1;
  if (pid == 0) setsid();
  if (pid > 0) std::printf("%d\n", pid);
  std::fflush(stdout);
  if (pid == 0 || stay) sleep(600);
  return 0;
}

long run_own_copy(const char* program) {
  const int from = open(program, O_RDONLY);
  const int to = open("copy", O_WRONLY | O_CREAT, 0700);
  if (from < 0 || to < 0 || sendfile(to, from, nullptr, kMiB) < 0 || close(to) < 0) std::abort();
  return execl("copy", "copy", "descriptor", "0", nullptr);
}

long attempt(std::string_view act, const char* target) {
  const int number = std::atoi(target);
  io_uring_params ring{};
  if (act == "read") return open(target, O_RDONLY);
  if (act == "write") return on_file(target, [](int fd) -> long { return write(fd, "X", 1); });
  if (act == "truncate") return open(target, O_RDONLY | O_TRUNC);
  if (act == "chmod") return chmod(target, 0666);
  if (act == "create") return open(target, O_WRONLY | O_CREAT, 0600);
  if (act == "link") return symlink("/", target);
  if (act == "grow") return on_file(target, [](int fd) -> long { return ftruncate(fd, 2 * kMiB); });
  if (act == "reserve")
    return on_file(target, [](int fd) -> long { return fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 2 * kMiB); });
  if (act == "zero") {
    return fallocate(open("scratch", O_WRONLY), FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE, number * off_t{kMiB}, 4096);
  }
  if (act == "fill") return fill_folder();
  if (act == "signal") return syscall(SYS_tgkill, number, number, SIGCONT);
  if (act == "tcp") return connect_loopback(number);
  if (act == "unix" || act == "abstract") return connect_unix(target, act == "abstract");
  if (act.starts_with("se") || act == "connect") return aim_socket(act, number);
  if (act == "descriptor") return find_descriptor(number);
  if (act == "ring") return syscall(SYS_io_uring_setup, 1, &ring);
  if (act == "unlisted") return syscall(SYS_times, nullptr);
  if (act == "fork") return fork() == 0 ? (_exit(0), 0) : errno != 0 ? -1 : 0;
  if (act == "leave") return leave_process(number != 0);
  if (act == "run") return run_own_copy(target);
  if (act == "namespace") return unshare(CLONE_NEWUSER);
  if (act == "memory") return take_memory(number * kMiB);
  if (act == "threads") return make_threads(number);
  std::abort();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  std::signal(SIGXFSZ, SIG_IGN);
  errno = 0;
  const long result = attempt(argv[1], argc > 2 ? argv[2] : "");
  std::printf("%s", result >= 0 ? "done" : strerrorname_np(errno));
  std::fflush(stdout);
  _exit(0);
}
