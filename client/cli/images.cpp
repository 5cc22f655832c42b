#include "client/cli/images.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "config/image_name.h"
#include "core/error.h"
#include "core/paths.h"
#include "core/text.h"
#include "io/child.h"

namespace sandpool::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kKeptPulls = 8;
constexpr auto kLongestPull = std::chrono::hours(1);

/// An OCI layout in the user's cache that holds the latest image from one source.
class Pull {
 public:
  explicit Pull(const std::string& source)
      : folder_(cat(default_cache_dir(), "/pulls/", std::hash<std::string>()(source))) {
    make_folders(folder_, 0700);
    lock_ = open_file(folder_, O_RDONLY | O_DIRECTORY);
    check(flock(lock_.get(), LOCK_EX), "cannot lock", folder_);
    fs::last_write_time(folder_, fs::file_time_type::clock::now());
    forget_old_ones();
  }

  const std::string& folder() const { return folder_; }

  std::string blob(const json& descriptor) {
    const std::string digest = descriptor.at("digest");
    if (!digest.starts_with("sha256:") || digest.find_first_not_of("0123456789abcdef", 7) != std::string::npos)
      throw Failure(Code::unsupported, cat("it has the digest ", quote(digest), ", which is not one of SHA-256"));
    return *used_.insert(cat(folder_, "/layout/blobs/sha256/", digest.substr(7))).first;
  }

  void drop_unused_blobs() const {
    fs::remove(folder_ + "/source");
    for (const auto& file : fs::directory_iterator(folder_ + "/layout/blobs/sha256")) {
      if (!used_.contains(file.path())) fs::remove(file);
    }
  }

 private:
  void forget_old_ones() const {
    std::error_code ignored;
    std::map<fs::file_time_type, fs::path, std::greater<>> by_use;
    for (const auto& other : fs::directory_iterator(parent_path(folder_)))
      by_use[other.last_write_time(ignored)] = other;
    size_t seen = 0;
    for (const auto& [used, path] : by_use) {
      const Fd lock(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
      if (++seen > kKeptPulls && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(path, ignored);
    }
  }

  std::string folder_;
  Fd lock_;
  std::set<std::string> used_;
};

/// What skopeo might take the image for. A file is named through a link, as its own path may have a colon in it.
std::vector<std::string> sources_for(const std::string& name, const std::string& file, const Pull& pull) {
  if (file.empty()) return {"docker://" + ImageName(name).whole};
  fs::remove(pull.folder() + "/source");
  std::array<char, 2> start{};
  if (fs::is_regular_file(file) && read_at(open_file(file, O_RDONLY), 0, start, file) == "\x1f\x8b") {
    // skopeo 1.9 cannot read a `docker save` archive that has been through gzip.
    io::run_tool({{"/bin/sh", "-c", R"(gzip -dc <"$0" >source)", file}, io::inherited_environment(), pull.folder()},
                 {kLongestPull});
  } else {
    fs::create_symlink(file, pull.folder() + "/source");
  }
  const std::string reference = name.empty() ? ":source" : ":source:" + name;
  if (fs::is_directory(file)) return {"oci" + reference};
  return {"docker-archive" + reference, "oci-archive" + reference};
}

void copy_image(const std::vector<std::string>& sources, const Pull& pull,
                const std::function<void(std::string_view)>& progress) {
  const auto skopeo = find_program("skopeo");
  if (!skopeo) throw Failure(Code::unsupported, "that needs the program skopeo; install the Debian package skopeo");
  std::vector<std::string> reasons;
  for (const std::string& source : sources) {
    std::string last;
    const auto listen = [&](std::string_view line) {
      if (line.starts_with("Copying blob")) progress(line);
      const size_t start = line.find("msg=");
      last = start != std::string_view::npos ? line.substr(start + 4) : line;
    };
    try {
      fs::remove(pull.folder() + "/layout/index.json");
      io::run_tool({{*skopeo, "--override-os=linux", "--override-arch=amd64", "copy", "--remove-signatures",
                     "--dest-oci-accept-uncompressed-layers", "--", source, "oci:layout:latest"},
                    io::inherited_environment(),
                    pull.folder()},
                   {kLongestPull, {}, listen});
      return;
    } catch (const Failure& failure) {
      reasons.push_back(printable(failure.error().code == Code::io_error ? last : failure.what()));
    }
  }
  throw Failure(Code::not_found,
                cat("skopeo says ", join(reasons, ", and "),
                    sources[0].starts_with("docker:")
                        ? "; check the name, and `skopeo login` if it is private"
                        : "; give a `docker save` archive, or an OCI archive or layout. If it holds several images, "
                          "name one with image; if it is a file system, give it as root"));
}

Image read_image(Pull& pull) {
  const json index = json::parse(read_text(pull.folder() + "/layout/index.json"));
  const json manifest = json::parse(read_text(pull.blob(index.at("manifests").at(0))));
  const json config = json::parse(read_text(pull.blob(manifest.at("config"))));
  if (const std::string built_for = config.value("architecture", ""); !built_for.empty() && built_for != "amd64")
    throw Failure(Code::unsupported, cat("it is for ", quote(built_for), "; use one for amd64"));
  const auto member = [](const json& object, const char* key, const json& otherwise) {
    return object.contains(key) && !object[key].is_null() ? object[key] : otherwise;
  };
  const json settings = member(config, "config", json::object());
  Image image{.cwd = member(settings, "WorkingDir", "").get<std::string>(),
              .user = member(settings, "User", "").get<std::string>()};
  for (const json& item : member(settings, "Env", json::array())) {
    const std::string variable = item;
    if (const size_t equals = variable.find('='); equals != 0 && equals != std::string::npos)
      image.env[variable.substr(0, equals)] = variable.substr(equals + 1);
  }
  for (const json& layer : member(manifest, "layers", json::array()))
    image.layers.push_back(open_file(pull.blob(layer), O_RDONLY));
  pull.drop_unused_blobs();
  return image;
}

}  // namespace

Image get_image(const std::string& name, const std::string& file,
                const std::function<void(std::string_view)>& progress) {
  const std::string title = "the image " + quote(file.empty() ? name : file);
  progress("getting " + title);
  try {
    Pull pull(cat(file, "\n", name));
    copy_image(sources_for(name, file, pull), pull, progress);
    return read_image(pull);
  } catch (const json::exception& exception) {
    throw Failure(Code::corrupt, cat(title, " is not a container image: ", printable(exception.what())));
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("cannot get ", title, ": ", failure.what()));
  }
}

}  // namespace sandpool::cli
