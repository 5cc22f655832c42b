// What a container engine needs of the guest's kernel, whose modules are loaded at their first use.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

TEST_CASE_METHOD(Rig, "a guest has bridges and veth pairs and loop devices and FUSE and nested cgroups on demand") {
  if (!has_own_kernel()) skip("gVisor has a kernel of its own, with no modules");
  const char* loaded = "grep -cE '^(bridge|veth|loop|nf_tables) ' /proc/modules || true";
  CHECK(output(loaded) == "0\n");
  output(R"(set -e
    ip link add hub type bridge; ip addr add 10.9.0.1/24 dev hub; ip link set hub up
    ip netns add inner; ip link add outer type veth peer name eth netns inner; ip link set outer master hub up
    ip -n inner addr add 10.9.0.2/24 dev eth; ip -n inner link set eth up
    truncate -s 16M /image; mke2fs -q /image; mount -o loop /image /mnt; mkdir /mnt/l /mnt/u /mnt/w /mnt/m; echo kept >/mnt/l/f
    mount -t overlay -o lowerdir=/mnt/l,upperdir=/mnt/u,workdir=/mnt/w overlay /mnt/m
    mkdir -p /sys/fs/cgroup/engine/one; echo +memory >/sys/fs/cgroup/engine/cgroup.subtree_control
    echo 64M >/sys/fs/cgroup/engine/one/memory.max
    : </dev/fuse
    python3 -c 'import socket; s = socket.socket(16, 3, 12); s.send(bytes([20, 0, 0, 0, 16, 10, 1]) + bytes(13)); s.recv(999)'
    (echo 0 >/sys/fs/cgroup/engine/one/cgroup.procs; cd /mnt/m; exec ip netns exec inner python3 -m http.server 80) >/dev/null 2>&1 &)");
  CHECK(output(loaded) == "4\n");
  const char* fetch = "for i in $(seq 300); do curl -sf http://10.9.0.2/f && break; sleep 0.2; done";
  CHECK(output(fetch) == "kept\n");
  CHECK(output_in(client().fork(box()).at(0), fetch) == "kept\n");
}

}  // namespace
}  // namespace sandpool::testing
