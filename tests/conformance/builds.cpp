// Templates that clients build: from images, roots and Debian, with steps and services.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <future>
#include <thread>

#include "tests/conformance/fixture.h"
#include "tests/support/tar.h"

namespace sandpool::testing {
namespace {

constexpr const char* kManifestType = "application/vnd.oci.image.manifest.v1+json";

/// No build is cached in it, and the rest is the user's.
struct BuildCache {
  BuildCache() {
    for (const char* part : {"images", "snapshots"}) {
      make_folders(cat(default_cache_dir(), "/", part), 0700);
      std::filesystem::create_directory_symlink(cat(default_cache_dir(), "/", part), cache / part);
    }
  }
  TempFolder cache;
};

struct Workshop : BuildCache, Rig {
  explicit Workshop(const std::string& config = "")
      : Rig(config + "\ntemplates.default = {warm = 0, spare = 0}", {"--cache-dir", cache.path()}) {}

  /// What a bash script prints on both streams.
  std::string bash(const std::string& script) {
    return io::run_tool({{"/bin/bash", "-c", script + "\ntrue"},
                         {cat("PATH=", parent_path(program_path("sandpool")), ":/usr/bin"), "HOME=" + work.path(),
                          "SANDPOOL_SOCKET=" + daemon().socket()},
                         work.path()},
                        {std::chrono::minutes(9)});
  }

  /// What the CLI prints, and then its exit code.
  std::string build(const std::string& file, const std::string& options = "") {
    write_text(work / "app.toml", "warm = 1\nspare = 0\n" + file);
    return bash(cat("sandpool template build app.toml ", options, "; echo exit $?"));
  }

  std::string in_app(const std::string& script) {
    const Value result = client().call("run", shell(script, {{"template", "app"}}));
    return result["stdout"].text() + result["stderr"].text();
  }

  /// Returns its descriptor.
  std::string add_blob(const std::string& type, const std::string& bytes) {
    const std::string digest = sha256(bytes);
    make_folders(work / "lay:out/blobs/sha256", 0700);
    write_text(work / cat("lay:out/blobs/sha256/", digest), bytes);
    return cat(R"({"mediaType":")", type, R"(","size":)", bytes.size(), R"(,"digest":"sha256:)", digest, "\"}");
  }

  /// In the OCI layout `lay:out`. Returns its manifest.
  std::string write_image(const std::vector<TarEntries>& layers, const std::string& settings) {
    if (!find_program("skopeo")) skip("skopeo is not installed");
    std::vector<std::string> descriptors;
    std::vector<std::string> ids;
    for (const TarEntries& layer : layers) {
      descriptors.push_back(add_blob("application/vnd.oci.image.layer.v1.tar+gzip", tar_of(layer, true)));
      ids.push_back(cat("\"sha256:", sha256(tar_of(layer)), "\""));
    }
    const std::string config = add_blob("application/vnd.oci.image.config.v1+json",
                                        cat(R"({"os":"linux","architecture":"amd64","config":)", settings,
                                            R"(,"rootfs":{"type":"layers","diff_ids":[)", join(ids, ","), "]}}"));
    std::string manifest =
        cat(R"({"schemaVersion":2,"config":)", config, R"(,"layers":[)", join(descriptors, ","), "]}");
    write_text(work / "lay:out/index.json",
               cat(R"({"schemaVersion":2,"manifests":[)", add_blob(kManifestType, manifest), "]}"));
    write_text(work / "lay:out/oci-layout", R"({"imageLayoutVersion":"1.0.0"})");
    return manifest;
  }

  std::string sha256(const std::string& bytes) {
    write_text(work / "blob", bytes);
    return bash("sha256sum blob").substr(0, 64);
  }

  void write_root(const std::vector<std::string>& names) { write_text(work / "root.tar", tar_of(programs(names))); }

  TempFolder work;
};

/// Serves one image on the loopback, without TLS.
class Registry {
 public:
  Registry(std::string manifest, std::string blobs) : manifest_(std::move(manifest)), blobs_(std::move(blobs)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    check(bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), size), "cannot bind");
    check(listen(listener_.get(), 8), "cannot listen");
    getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    host = cat("127.0.0.1:", ntohs(address.sin_port));
    thread_ = std::jthread([this] {
      while (const Fd peer{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) answer(peer);
    });
  }
  ~Registry() { shutdown(listener_.get(), SHUT_RDWR); }

  std::string host;
  std::atomic<int> blobs_served = 0;

 private:
  void answer(const Fd& peer) {
    std::string request(8 * kKiB, '\0');
    std::ignore = read(peer.get(), request.data(), request.size());
    const size_t digest = request.find("/blobs/sha256:");
    blobs_served += digest != std::string::npos ? 1 : 0;
    const std::string body =
        digest != std::string::npos ? read_text(cat(blobs_, "/", request.substr(digest + 14, 64))) : manifest_;
    const std::string reply =
        cat("HTTP/1.0 200 OK\r\nContent-Type: ", kManifestType, "\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
    send(peer.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  std::string manifest_;
  std::string blobs_;
  Fd listener_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::jthread thread_;
};

TEST_CASE_METHOD(Workshop, "a build honours an image's settings and layers wherever it comes from") {
  // Revision 2, effective, with CAP_DAC_OVERRIDE permitted.
  const std::string may_read_all = std::string("\1\0\0\2\2", 5) + std::string(15, '\0');
  const std::string manifest =
      write_image({programs({"sh", "cat", "id", "ls", "stat"}),
                   {{"etc/passwd", "app:x:7:8::/home/app:/bin/sh\n"},
                    {"etc/group", "web:x:33:\n"},
                    {"srv/gone"},
                    {"srv/opaque/old"},
                    {"srv/e\xcc\x81", "mine", S_IFREG | S_ISUID | 0640, 70000, 33},
                    {"secret", "hidden", S_IFREG | 0600},
                    {"srv/pipe", "", S_IFIFO | 0600},
                    link_entry("escape", work.path()),
                    {"bin/peek", read_text("/bin/cat"), S_IFREG | 0755, 0, 0, {{"security.capability", may_read_all}}}},
                   {{"srv/.wh.gone"},
                    {"srv/opaque/.wh..wh..opq"},
                    hard_link_entry("srv/opaque/twin", "srv/e\xcc\x81"),
                    {"escape/planted"}}},
                  R"({"Env":["PATH=/bin","A=from=image","B=image"],"WorkingDir":"/srv","User":"app:web"})");
  REQUIRE_THAT(build("image_file = 'lay:out'\nenv.B = 'file'"), Contains("==> booting") && Contains("app\nexit 0"));
  CHECK(in_app("echo $A $B $PWD $HOME; id -u; id -g; ls . opaque; stat -c '%a %u %g %h %Y' e*; stat -c %F pipe") ==
        "from=image file /srv /home/app\n7\n33\n.:\ne\xcc\x81\nopaque\npipe\n\nopaque:\ntwin\n4640 70000 33 2 "
        "1000000000\nfifo\n");
  if (has_own_kernel()) CHECK(in_app("cat /secret 2>&-; echo $?; peek /secret") == "1\nhidden");
  CHECK(in_app("ls /escape/") == "planted\n");
  CHECK_FALSE(std::filesystem::exists(work / "planted"));

  const Registry registry(manifest, work / "lay:out/blobs/sha256");
  make_folders(work / ".config/containers", 0700);
  write_text(work / ".config/containers/registries.conf",
             cat("[[registry]]\nlocation = '", registry.host, "'\ninsecure = true\n"));
  const std::string from_registry = cat("env.B = 'file'\nimage = '", registry.host, "/app:1'");
  REQUIRE_THAT(build(from_registry), Contains("exit 0") && !Contains("booting"));
  const int first = registry.blobs_served;
  REQUIRE_THAT(build(from_registry), Contains("exit 0"));
  CHECK(registry.blobs_served - first < first - 2);  // no layer again
  const auto pinned = [&](const std::string& digest) {
    return build(cat("env.B = 'file'\nimage = '", registry.host, "/app:1@sha256:", digest, "'"));
  };
  CHECK_THAT(pinned(sha256(manifest)), Contains("exit 0"));
  CHECK_THAT(pinned(sha256("another")), Contains("does not match") && Contains("exit 125"));

  bash(
      "ln -s lay:out layout; skopeo copy oci:layout docker-archive:saved.tar; gzip -1 saved.tar; tar -cf packed.tar -C "
      "layout/ .");
  for (const char* file : {"packed.tar", "saved.tar.gz"}) {
    REQUIRE_THAT(build(cat("env.B = 'file'\nimage_file = '", file, "'")), Contains("exit 0"));
    CHECK(in_app("echo $A; ls opaque") == "from=image\ntwin\n");
  }
  CHECK_THAT(build("root = 'packed.tar'"), Contains("give it as image_file"));
  CHECK_THAT(build("image_file = 'app.toml'"), Contains("cannot get the image") && Contains("exit 125"));
  CHECK(bash("sandpool template rm app").empty());
}

TEST_CASE_METHOD(Workshop, "a build's steps are cached and its new version takes over with no gap") {
  write_root({"sh", "cat", "ls", "ln", "mv", "rm", "stat", "sleep"});
  const auto file = [](const std::string& last) {
    return cat(R"(root = "root.tar"
      cwd = "/app"
      [[step]]
      copy = "sou rce"
      exclude = [".git/"]
      [[step]]
      run = "echo working; mv old new; rm gone; echo linked >a; ln a b; ln -s a c; cat /proc/sys/kernel/random/uuid /proc/uptime >id 2>&-; sleep 500 &"
      [[step]]
      run = ")",
               last, "\"");
  };
  bash("mkdir -p 'sou rce'/{old,.git}; cd 'sou rce'; echo one >old/x; touch gone .git/x");
  REQUIRE_THAT(build(file("cat new/x >version")),
               Contains("==> step 2 of 3 (run 'echo working") && Contains("\n    working\n") && Contains("exit 0"));
  CHECK(in_app("ls -A . /.sandpool-build 2>&-; cat version c; stat -c %h b") ==
        ".:\na\nb\nc\nid\nnew\nversion\none\nlinked\n2\n");
  const std::string id = in_app("cat id");
  const std::string held = client().call("acquire", {{"template", "app"}})["sandbox"].text();

  CHECK_THAT(build(file("echo no such luck; exit 3")),
             Contains("step 3 of 3 (run 'echo no such luck; exit 3') failed: it exited with code 3: no such luck") &&
                 Contains("exit 125"));
  CHECK(in_app("cat version") == "one\n");

  bash("touch -d yesterday 'sou rce/gone'; touch 'sou rce/.git/y'");
  auto rebuilt = std::async(std::launch::async, [&] { return build(file("echo two >version"), "--quiet --json"); });
  std::string versions;
  while (rebuilt.wait_for(Millis(300)) != std::future_status::ready) {
    if (const std::string version = in_app("cat version"); !versions.ends_with(version)) versions += version;
  }
  CHECK_THAT(rebuilt.get(), Contains(R"("cached_steps":2,"replaced":true})"));
  CHECK((versions == "one\n" || versions == "one\ntwo\n"));
  CHECK(in_app("cat version id") == "two\n" + id);
  client().checkpoint(held, {"old"});
  client().release(held);
  CHECK_THAT(bash("sandpool template ls | tr -s ' '"),
             Contains("\ndefault configured ready") && Contains("\napp built ready"));

  restart(SIGKILL);
  CHECK(in_app("cat version") == "two\n");
  CHECK(bash("sandpool template rm app; sandpool template ls | grep -c app; sandpool run -n -c old cat version; "
             "sandpool rm old") == "0\none\n");
  CHECK(eventually([&] { return stored("bytes") < 1 * kMiB; }));
}

TEST_CASE_METHOD(Workshop, "a build with no shell has its service running in every sandbox") {
  write_root({"sleep", "touch", "ls"});
  const std::string root = "root = 'root.tar'\nstep = [{run = ['touch', '/made']}]\n";
  REQUIRE_THAT(build(root + "start = ['sleep', '500']\nready = ['ls', '/made']"), Contains("exit 0"));
  const Value box = client().call("acquire", {{"template", "app"}})["sandbox"];
  const Value service = client().call("processes", {{"sandbox", box}})["processes"].items().at(0);
  CHECK(service["argv"] == Value(Array{"sleep", "500"}));
  CHECK(service["running"].flag());
  client().release(box.text());
  CHECK(bash("sandpool run -n -t app ls /made /bin") == "/made\n\n/bin:\nls\nsleep\ntouch\n");

  CHECK_THAT(build(root + "after_copy = ['ls', '/absent']"),
             Contains("the after_copy command 'ls /absent' exited with code 2: ls: cannot access"));
  CHECK_THAT(build(root + "start = ['ls', '/absent']\nready = 80"),
             Contains("the start command 'ls /absent' exited with code 2: ls: cannot access"));
  CHECK_THAT(build(root + "start = ['sleep', '500']\nready = 80\nready_timeout = '1s'"),
             Contains("not ready within 1s, as nothing listens on port 80"));
  CHECK(bash("sandpool template rm app").empty());
}

TEST_CASE_METHOD(Workshop, "a build on Debian keeps all of it") {
  const std::string survey =
      "stat -c '%a %u %g %h %Y %n' /usr/bin/su /usr/bin/perl /home/user /etc/shadow /tmp; python3 -c 'print(1)'";
  write_text(work / "note", "hello\n");
  REQUIRE_THAT(
      build("user = 'user'\ncwd = '/work'\nstep = [{copy = 'note', user = 'user'}, {run = 'cat note >/made'}]"),
      Contains("exit 0"));
  CHECK(in_app("echo again >>note; cat /made note; stat -c %U /made .") == "hello\nhello\nagain\nroot\nuser\n");
  const auto lines = [](const std::string& text) { return text.substr(0, text.rfind("\n1777")); };
  CHECK(lines(in_app(survey)) == lines(output(survey)));
  CHECK(bash("sandpool template rm app").empty());
}

TEST_CASE("a build whose input never ends reaches its timeout") {
  Workshop shop("builds.timeout = '1s'");
  CHECK_THAT(refusal([&] {
               shop.client().call("build_template", {{"template", "app"}, {"layers", Array{512}}, {"stream", true}});
             }),
             Contains("timeout") && Contains("builds.timeout"));
}

TEST_CASE("a build is bounded and its owner's alone and can be cancelled") {
  Workshop shop(cat("builds.size = '8MiB'\nproxy_uids = [", getuid(), "]\nquotas.'", getuid(), "/none'.templates = 0"));
  Client& client = shop.client();
  const auto refused = [&](const std::string& layer, Map more = {}) {
    more.insert(more.end(), {{"template", "app"}, {"layers", Array{layer.size()}}, {"data", Bytes{layer}}});
    return refusal([&] { client.call("build_template", more); });
  };
  CHECK_THAT(refused(tar_of({{"../out"}})), Contains("layer 1 of 1: the path '../out' has '..'"));
  CHECK_THAT(refused(tar_of({{"zeros", std::string(9 * kMiB, '\0')}}, true)), Contains("more than 8 MiB"));
  CHECK_THAT(refused("", {{"steps", Array{Map{{"copy", 512}}}}}), Contains("the input is shorter"));
  CHECK_THAT(refused("", {{"tenant", "none"}}), Contains("quota_exceeded"));
  CHECK_THAT(refused("", {{"backend", "other"}}), Contains("unsupported"));
  CHECK_THAT(refusal([&] { client.call("build_template", {{"template", "default"}}); }), Contains("the daemon's own"));

  const std::string root = tar_of(programs({"sh", "sleep", "truncate"}));
  const auto grow = [](const char* path) { return Map{{"run", Array{"truncate", "-s", "5M", path}}}; };
  CHECK_THAT(refused(root, {{"steps", Array{grow("/a"), grow("/b"), grow("/c")}}}),
             Contains("step 2 of 3") && Contains("more than 8 MiB"));
  const Array steps{Map{{"run", Array{"sh", "-c", "echo first"}}},
                    Map{{"run", Array{"sh", "-c", "echo second; sleep 500"}}}};
  for (const char* tenant : {"one", "two"}) {
    std::string shown;
    const auto id =
        client.submit("build_template",
                      {{"template", "app"},
                       {"tenant", tenant},
                       {"layers", Array{root.size()}},
                       {"data", Bytes{root}},
                       {"steps", steps}},
                      [&](std::string_view event, std::string_view data) { shown += event == "stdout" ? data : ""; });
    client.wait_until([&] { return shown.ends_with("second\n") || client.done(id); });
    CHECK(shown == "first\nsecond\n");  // the other's first step is in the cache
    CHECK_THAT(refused("", {{"tenant", tenant}}), Contains("conflict"));
    client.call("cancel", {{"request", id}, {"tenant", tenant}});
    CHECK_THAT(refusal([&] { client.wait(id); }), Contains("cancelled"));
    CHECK(shop.daemon().machine_folders().empty());
  }
}

}  // namespace
}  // namespace sandpool::testing
