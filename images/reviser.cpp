#include "images/reviser.h"

#include <fcntl.h>

#include <filesystem>

#include "core/text.h"
#include "images/revision.h"
#include "io/files.h"

namespace sandpool::images {
namespace {

constexpr uint64_t kBlocksInPiece = 64;

struct RevisedImage {
  Fd old;
  Fd changed;
  std::string states;
  uint64_t next = 0;
  std::string piece;

  std::string_view read() {
    if (next == states.size()) return {};
    const std::string_view ahead = std::string_view(states).substr(next, kBlocksInPiece);
    const uint64_t count = std::min(ahead.find_first_not_of(ahead[0]), ahead.size());
    piece.resize(count * kBlock);
    const size_t got =
        ahead[0] == kZeros ? 0 : read_at(ahead[0] == kKept ? old : changed, next * kBlock, piece, "the image").size();
    std::fill(piece.begin() + static_cast<ptrdiff_t>(got), piece.end(), '\0');
    next += count;
    return piece;
  }
};

}  // namespace

void Reviser::run(const char* kind, const Fd& old) const {
  const std::string program = std::filesystem::canonical(libexec_path("sandpool-revise"));
  const Fd changes = io::reopen(changes_);
  try {
    jail_.run_tool(
        {.argv = {program, kind, cat(limit_)}, .folder = work_.path(), .fds = {-1, -1, -1, old.get(), changes.get()}},
        pack_policy().allow_program(program), stage_limits(), {kLongestStage, control_.stop});
  } catch (const Failure& failure) {
    if (failure.error().code == Code::cancelled) throw;
    throw Failure(Code::unsupported,
                  cat("its base cannot be revised (", printable(failure.what()), "); send it whole"));
  }
}

std::function<std::string_view()> Reviser::revise_image(const std::string& old_path) {
  const auto image = std::make_shared<RevisedImage>(RevisedImage{open_file(old_path, O_RDONLY)});
  run("image", image->old);
  image->changed = work_.open(kChangedBlocksFile);
  const Fd states = work_.open(kBlockStatesFile);
  image->states.resize(std::min(size_of(states), limit_ / kBlock));
  read_at(states, 0, image->states, kBlockStatesFile);
  return [image, stop = control_.stop] {
    if (stop.stop_requested()) throw Failure(Code::cancelled, "it was interrupted");
    return image->read();
  };
}

Fd Reviser::revise_archive(const std::string& old_path) {
  run("archive", open_file(old_path, O_RDONLY));
  return work_.open(kRevisedArchiveFile);
}

}  // namespace sandpool::images
