#include "images/pulls.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/scope_exit.h"
#include "core/text.h"
#include "images/stages.h"
#include "io/files.h"
#include "protocol/ops/templates.h"

namespace sandpool::images {
namespace {

using nlohmann::json;

constexpr std::string_view kAlgorithm = "sha256:";
constexpr size_t kDigestLength = 64;

// skopeo fetches no layer that is in the layout already, even as an empty file.
constexpr const char* kPullScript = R"(set -e
mkdir -p blobs/sha256 .docker .config/containers
while read -r digest; do : >"blobs/sha256/$digest"; done <&3
put() { cat >"$1"; [ -s "$1" ] || rm "$1"; }
put .config/containers/auth.json <&4; put .docker/config.json <&5; put .config/containers/registries.conf <&6
export PATH=/usr/bin:/bin HOME=$PWD XDG_RUNTIME_DIR=$PWD TMPDIR=$PWD
skopeo=("$0" --override-os=linux --override-arch=amd64 --tmpdir=.)
"${skopeo[@]}" copy --remove-signatures --dest-oci-accept-uncompressed-layers ${2:+--src-tls-verify=false} -- "$1" oci:.:latest
[ -z "$3" ] || "${skopeo[@]}" inspect --config --raw ${2:+--tls-verify=false} -- "$1" >config.json)";

/// A copy of the first that exists, which a jail's own uid can read.
Fd first_of(const std::vector<std::string>& paths) {
  Fd copy = io::memory_file("settings");
  const auto found =
      std::ranges::find_if(paths, [](const std::string& path) { return access(path.c_str(), R_OK) == 0; });
  if (found != paths.end()) write_at(copy, 0, read_text(*found), *found);
  return copy;
}

/// Its logins, Docker's logins, and its registries.conf.
std::array<Fd, 3> settings_for(const PullRights& rights) {
  if (!rights.is_own_user) return {first_of({rights.auth_file}), first_of({}), first_of({})};
  const std::string home = environment("HOME");
  return {first_of({rights.auth_file, environment("REGISTRY_AUTH_FILE"),
                    environment("XDG_RUNTIME_DIR") + "/containers/auth.json",
                    cat("/run/containers/", geteuid(), "/auth.json"), home + "/.config/containers/auth.json"}),
          first_of({environment("DOCKER_CONFIG") + "/config.json", home + "/.docker/config.json"}),
          first_of({environment("CONTAINERS_REGISTRIES_CONF"), home + "/.config/containers/registries.conf"})};
}

json read_json(const Fd& file) {
  const auto shallow = [](int depth, json::parse_event_t /*event*/, json& /*value*/) { return depth < 16; };
  const std::string text = read_text(io::fd_path(file.get()));
  if (text.find("\\u0000") != std::string::npos) throw Failure(Code::corrupt, "its settings have a NUL in them");
  return json::parse(text, shallow);
}

std::string digest_in(const json& descriptor) {
  const std::string digest = descriptor.at("digest");
  if (!digest.starts_with(kAlgorithm) || digest.size() != kAlgorithm.size() + kDigestLength ||
      digest.find_first_not_of("0123456789abcdef", kAlgorithm.size()) != std::string::npos)
    throw Failure(Code::unsupported, cat("it has the digest ", quote(digest), ", which is not one of SHA-256"));
  return digest.substr(kAlgorithm.size());
}

template <class T>
void take_member(const json& object, const char* key, T& out) {
  if (object.contains(key) && !object[key].is_null()) out = object[key].get<T>();
}

ImageSettings settings_in(const json& config) {
  if (const std::string built_for = config.value("architecture", ""); !built_for.empty() && built_for != "amd64")
    throw Failure(Code::unsupported, cat("it is for ", quote(built_for), "; use one for amd64"));
  json given;
  json health;
  protocol::Strings variables;
  protocol::Strings test;
  ImageSettings out;
  take_member(config, "config", given);
  take_member(given, "Env", variables);
  take_member(given, "WorkingDir", out.cwd);
  take_member(given, "User", out.user);
  take_member(given, "Shell", out.shell);
  take_member(given, "Entrypoint", out.entrypoint);
  take_member(given, "Cmd", out.command);
  take_member(given, "OnBuild", out.triggers);
  take_member(given, "Healthcheck", health);
  take_member(health, "Test", test);
  for (const std::string& variable : variables) {
    if (const size_t equals = variable.find('='); equals != 0 && equals != std::string::npos)
      out.env[variable.substr(0, equals)] = variable.substr(equals + 1);
  }
  if (!out.cwd.empty()) out.cwd = resolve_path("/", out.cwd);
  if (test.size() > 1 && test[0] == "CMD-SHELL") out.health_check = out.shell;
  if (test.size() > 1) out.health_check.insert(out.health_check.end(), test.begin() + 1, test.end());
  return out;
}

}  // namespace

void require_may_pull(const PullRights& rights, const ImageName& name) {
  if (rights.is_own_user || std::ranges::count(rights.registries, name.registry) > 0) return;
  throw Failure(
      Code::permission_denied,
      cat("this daemon does not pull ", quote(name.whole), " for you; have the operator add \"", name.registry,
          "\" to builds.registries, or name the image in a template's file, for the CLI to pull"));
}

Puller::Puller(const jail::Jail& jail, const std::string& root, const std::string& scope, PullRights rights,
               uint64_t limit)
    : jail_(jail), folder_(cat(root, "/", digest(scope))), rights_(std::move(rights)), limit_(limit) {}

void Puller::run_skopeo(const ImageName& name, bool details, const std::string& work,
                        const BuildControl& control) const {
  const auto skopeo = find_program("skopeo");
  if (!skopeo) throw Failure(Code::unsupported, "the daemon's host lacks skopeo; install the Debian package skopeo");
  std::string known;
  for (const auto& file : std::filesystem::directory_iterator(folder_)) known += file.path().filename().string() + "\n";
  const Fd list = io::memory_file("layers");
  write_at(list, 0, known, "the list of layers");
  const std::array<Fd, 3> settings = settings_for(rights_);
  const io::Invocation invocation{
      .argv = {"/bin/bash", "-c", kPullScript, std::filesystem::canonical(*skopeo), "docker://" + name.whole,
               name.is_on_loopback() ? "1" : "", details ? "1" : ""},
      .env = proxy_variables(),
      .folder = work,
      .fds = {-1, -1, -1, list.get(), settings[0].get(), settings[1].get(), settings[2].get()}};
  std::string last;
  const auto listen = [&](std::string_view line) {
    if (line.starts_with("Copying blob")) control.progress(line);
    const size_t start = line.find("msg=");
    last = start != std::string_view::npos ? line.substr(start + 4) : line;
  };
  jail::ResourceLimits bounds = stage_limits();
  bounds.largest_file = limit_;
  try {
    jail_.run_tool(invocation, pull_policy().allow_program(*skopeo), bounds, {kLongestStage, control.stop, listen});
  } catch (const Failure& failure) {
    if (failure.error().code != Code::io_error) throw;
    if (last.find("file too large") != std::string::npos)
      throw Failure(Code::too_large,
                    cat("a layer has more than ", format_size(limit_), "; have the operator raise builds.size"));
    throw Failure(Code::not_found, cat("skopeo says ", printable(last),
                                       "; check the name. If it is private, the daemon's user needs `skopeo login`"));
  }
}

// The registry, and so perhaps skopeo, may be hostile. A layer is taken only under the digest that it really has.
PulledImage::Layer Puller::keep(const Fd& downloaded, const std::string& digest) const {
  const std::string path = cat(folder_, "/", digest);
  if (size_of(downloaded) > 0) {
    const std::string partial = cat(folder_, "/", new_sandbox_id());
    const Fd copy = open_file(partial, O_RDWR | O_CREAT | O_EXCL);
    const ScopeExit remove([&] { unlink(partial.c_str()); });
    io::copy_sparse(downloaded, copy, folder_);
    if (!digest.starts_with(digest_of(copy))) throw Failure(Code::corrupt, "a layer does not match its digest");
    check(fsync(copy.get()), "cannot write", path);
    check(rename(partial.c_str(), path.c_str()), "cannot write", path);
  }
  Fd file = open_file(path, O_RDONLY);
  futimens(file.get(), nullptr);
  return {std::move(file), digest.substr(0, kDigestLength / 2)};
}

PulledImage Puller::pull(const ImageName& name, bool details, const std::string& work,
                         const BuildControl& control) const {
  require_may_pull(rights_, name);
  const std::string title = "the image " + quote(name.whole);
  control.progress("getting " + title);
  try {
    make_folders(folder_, 0700);
    const Fd lock = open_file(folder_, O_RDONLY);  // skopeo leaves out the layers that are there
    check(flock(lock.get(), LOCK_SH), "cannot lock", folder_);
    const StageFolder layout(work);
    run_skopeo(name, details, work, control);
    const auto blob = [&](const json& descriptor) { return layout.open("blobs/sha256/" + digest_in(descriptor)); };
    const json manifest = read_json(blob(read_json(layout.open("index.json")).at("manifests").at(0)));
    const json config = read_json(blob(manifest.at("config")));
    const json detailed = details ? read_json(layout.open("config.json")) : config;
    if (detailed.at("rootfs") != config.at("rootfs")) throw Failure(Code::conflict, "it has just changed; try again");
    PulledImage image{.settings = settings_in(detailed)};
    json layers = json::array();
    take_member(manifest, "layers", layers);
    if (layers.size() > protocol::kMostLayers)
      throw Failure(Code::too_large, cat("it has more than ", protocol::kMostLayers, " layers; merge some"));
    uint64_t bytes = 0;
    for (const json& layer : layers) {
      if ((bytes += size_of(image.layers.emplace_back(keep(blob(layer), digest_in(layer))).file)) > limit_)
        throw Failure(Code::too_large,
                      cat("it has more than ", format_size(limit_), "; have the operator raise builds.size"));
    }
    return image;
  } catch (const json::exception& exception) {
    throw Failure(Code::corrupt, cat(title, " is not a container image: ", printable(exception.what())));
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("cannot get ", title, ": ", failure.what()));
  }
}

void drop_old_layers(const std::string& root, uint64_t most) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  std::vector<Fd> locks;
  std::multimap<fs::file_time_type, fs::path, std::greater<>> latest_first;
  for (const auto& folder : fs::directory_iterator(root, ignored)) {
    Fd lock(open(folder.path().c_str(), O_RDONLY | O_CLOEXEC));
    if (fs::is_empty(folder, ignored) || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) continue;
    locks.push_back(std::move(lock));
    for (const auto& file : fs::directory_iterator(folder, ignored))
      latest_first.emplace(file.last_write_time(ignored), file);
  }
  uint64_t bytes = 0;
  for (const auto& [used, path] : latest_first) {
    if ((bytes += fs::file_size(path, ignored)) > most || used + kLayersKeptFor < fs::file_time_type::clock::now())
      fs::remove(path, ignored);
  }
}

}  // namespace sandpool::images
