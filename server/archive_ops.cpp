// `export_checkpoint` and `import_checkpoint`. A worker reads or writes the archive, and a socket pair joins it to the
// request, so that neither runs ahead of the other.
#include <sys/socket.h>
#include <unistd.h>

#include "core/text.h"
#include "io/unix_socket.h"
#include "pool/store/archive.h"
#include "server/connection.h"
#include "server/ops.h"

namespace sandpool::server {
namespace {

namespace store = pool::store;

/// A client that neither reads nor sends for this long gives up its worker.
constexpr Millis kLongestStall = std::chrono::minutes(2);
constexpr size_t kMostUnwritten = 1 * kMiB;

class ArchiveTransfer : public Operation {
 public:
  ArchiveTransfer(Request& request, Services& services) : request_(request), stall_(services.loop) {
    const size_t own = services.archives.count(request.owner());
    const bool full = services.archives.size() == Services::kMostArchives;
    if (full || own == Services::kMostArchives / 2)
      throw Failure(Code::overloaded, cat(full ? services.archives.size() : own,
                                          " exports and imports are under way; wait for one to end"));
  }

  void cancel() override { request_.fail({Code::cancelled, "the request was cancelled"}); }

  void close() override {
    stall_.cancel();
    stream_.reset();
  }

 protected:
  /// Returns the worker's end. The place among `kMostArchives` is held with it.
  std::shared_ptr<Fd> connect(io::Stream::Events events) {
    Services& services = request_.connection().services();
    auto [ours, theirs] = io::socket_pair();
    socket_ = ours.get();
    stream_.emplace(services.loop, std::move(ours), std::move(events));
    const auto place = services.archives.insert(request_.owner());
    return {new Fd(std::move(theirs)), [&services, place](const Fd* end) {
              services.archives.erase(place);
              delete end;
            }};
  }

  void wait_for_client(bool waiting) {
    if (!waiting) return stall_.cancel();
    stall_.after(kLongestStall, [this] {
      request_.fail(
          {Code::timeout, cat("nothing was sent or read for ", format_duration(kLongestStall), "; start again")});
    });
  }

  Request& request_;
  std::optional<io::Stream> stream_;
  int socket_ = -1;
  Lifetime lifetime_;

 private:
  io::Timer stall_;
};

class Export final : public ArchiveTransfer {
 public:
  using ArchiveTransfer::ArchiveTransfer;

  void begin(const store::Record& record) {
    const auto end = connect({.on_data =
                                  [this](std::string_view bytes) {
                                    unsent_ += bytes;
                                    proceed();
                                  },
                              .on_end =
                                  [this] {
                                    read_all_ = true;
                                    proceed();
                                  },
                              .on_broken = [] {}});
    write(request_.connection().services(), record, end).then(lifetime_.guard([this](const Status& status) {
      written_ = true;
      status.ok() ? proceed() : request_.fail(status.error());
    }));
  }

  void proceed() override {
    if (!stream_) return;
    if (!unsent_.empty() && request_.connection().room_for_output(request_.id())) {
      size_ += unsent_.size();
      request_.emit("data", std::exchange(unsent_, {}));
    }
    stream_->pause_reading(!unsent_.empty());
    wait_for_client(!unsent_.empty());
    if (written_ && read_all_ && unsent_.empty()) request_.reply({{"size", size_}});
  }

 private:
  static io::Future<> write(Services& services, store::Record record, std::shared_ptr<Fd> to) {
    const auto busy = services.shelf.keep_open();
    const store::Entry entry = co_await services.shelf.open(record);
    try {
      co_await io::on_worker(services.archivers, [&] { store::write_archive(services.shelf.store(), entry, *to); });
    } catch (const Failure& failure) {
      pool::refuse(record, failure.error());
    }
    co_return kOk;
  }

  std::string unsent_;
  uint64_t size_ = 0;
  bool read_all_ = false;
  bool written_ = false;
};

class Import final : public ArchiveTransfer {
 public:
  using ArchiveTransfer::ArchiveTransfer;

  void begin(const protocol::TakeCheckpoint& naming) {
    const auto end = connect({.on_data = [](std::string_view /*none*/) {},
                              .on_end = [] {},
                              .on_broken = [] {},
                              .on_written = [this] { proceed(); }});
    read(request_.connection().services(), request_.shared_from_this(), naming, end)
        .then(lifetime_.guard([this](Result<store::Record> record) {
          record.ok() ? request_.reply(protocol::to_map(describe(record.value()))) : request_.fail(record.error());
        }));
    proceed();
  }

  void cancel() override {
    if (!sent_all_) ArchiveTransfer::cancel();
  }

  void proceed() override {
    while (stream_ && !request_.input().empty() && stream_->backlog() < kMostUnwritten) {
      stream_->output() += request_.input();
      request_.take_input(request_.input().size());
    }
    if (!stream_ || sent_all_) return;
    const bool no_more = request_.input_finished() || (request_.awaits_input() && request_.connection().silent());
    sent_all_ = no_more && stream_->backlog() == 0;
    if (sent_all_) shutdown(socket_, SHUT_WR);
    wait_for_client(!no_more && stream_->backlog() == 0);
  }

 private:
  static io::Future<store::Record> read(Services& services, std::shared_ptr<Request> request,
                                        protocol::TakeCheckpoint naming, std::shared_ptr<Fd> from) {
    const auto busy = services.shelf.keep_open();
    store::Entry entry;
    co_await io::on_worker(services.archivers, [&] {
      entry = store::read_archive(services.shelf.store(), *from, vmm::jail::Jail::of(services.config));
    });
    if (request->ended()) throw Failure(Code::cancelled, "its caller has gone");
    store::Record& record = entry.record;
    if (!naming.name && !record.name.empty()) naming.name = record.name;
    naming.labels.merge(record.labels);
    validate(naming);
    record.id = new_checkpoint_id();
    record.kind = store::kCheckpoint;
    record.owner = request->owner();
    record.name = naming.name.value_or("");
    record.labels = naming.labels;
    record.bytes = entry.manifest->added_bytes;
    co_return co_await services.shelf.put(record, entry.manifest);
  }

  bool sent_all_ = false;
};

}  // namespace

void export_checkpoint(Request& request, Services& services) {
  const std::string name = request.parse<protocol::OfCheckpoint>().checkpoint;
  const store::Record record = services.shelf.find(request.owner(), store::kCheckpoint, name);
  request.open_input({}, false);
  request.start<Export>(services).begin(record);
}

void import_checkpoint(Request& request, Services& services) {
  auto arguments = request.parse<protocol::Import>();
  validate(arguments);
  // A VMM trusts a saved state as it trusts its own options, and some name the host's files in it.
  if ((request.owner().uid != 0 && request.owner().uid != geteuid()) || !request.owner().tenant.empty())
    throw Failure(Code::permission_denied,
                  "only root and the daemon's own user may import a checkpoint, and for no tenant, as it is trusted "
                  "like a program");
  services.shelf.require_room(request.owner(), store::kCheckpoint, arguments.name.value_or(""));
  request.open_input(std::move(arguments.data.data), arguments.stream);
  request.start<Import>(services).begin(arguments);
}

}  // namespace sandpool::server
