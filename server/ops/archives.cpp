// `export_checkpoint` and `import_checkpoint`.
#include "core/text.h"
#include "server/connection.h"
#include "server/router.h"
#include "server/transfer.h"
#include "store/archive.h"

namespace sandpool::server {
namespace {

namespace store = store;

void require_place(const Request& request, const Services& services) {
  const size_t own = services.archives.count(request.owner());
  const bool full = services.archives.size() == Services::kMostArchives;
  if (full || own == Services::kMostArchives / 2)
    throw Failure(Code::overloaded, cat(full ? services.archives.size() : own,
                                        " exports and imports are under way; wait for one to end"));
}

/// The place among `kMostArchives` is held with the worker's end of the socket.
std::shared_ptr<Fd> with_place(const Request& request, Fd end) {
  Services& services = request.connection().services();
  const auto place = services.archives.insert(request.owner());
  return {new Fd(std::move(end)), [&services, place](const Fd* held) {
            services.archives.erase(place);
            delete held;
          }};
}

class Export final : public Transfer {
 public:
  using Transfer::Transfer;

  void begin(const store::Record& record) {
    Fd end = connect({.on_data =
                          [this](std::string_view bytes) {
                            request_.attempt([&] { unsent_ += bytes; });
                            request_.proceed();
                          },
                      .on_end =
                          [this] {
                            read_all_ = true;
                            request_.proceed();
                          },
                      .on_broken = [] {}});
    write(request_.connection().services(), record, with_place(request_, std::move(end)))
        .then(lifetime_.guard([this](const Status& status) {
          written_ = true;
          status.ok() ? request_.proceed() : request_.fail(status.error());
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
      store::refuse(record, failure.error());
    }
    co_return kOk;
  }

  std::string unsent_;
  uint64_t size_ = 0;
  bool read_all_ = false;
  bool written_ = false;
};

class Import final : public Inbound {
 public:
  using Inbound::Inbound;

  void begin(const Owner& owner, const protocol::TakeCheckpoint& naming) {
    read(request_.connection().services(), request_.shared_from_this(), owner, naming, with_place(request_, connect()))
        .then(lifetime_.guard([this](Result<store::Record> record) {
          request_.attempt([&] { request_.reply(protocol::to_map(describe(record.value()))); });
        }));
    proceed();
  }

  void cancel() override {
    if (!sent_all_) Transfer::cancel();
  }

 private:
  static io::Future<store::Record> read(Services& services, std::shared_ptr<Request> request, Owner owner,
                                        protocol::TakeCheckpoint naming, std::shared_ptr<Fd> from) {
    const auto busy = services.shelf.keep_open();
    store::Entry entry;
    co_await io::on_worker(services.archivers, [&] {
      entry = store::read_archive(services.shelf.store(), *from, jail::Jail::of(services.config));
    });
    if (request->ended()) throw Failure(Code::cancelled, "its caller has gone");
    store::Record& record = entry.record;
    if (!naming.name && !record.name.empty()) naming.name = record.name;
    naming.labels.merge(record.labels);
    validate(naming);
    record.id = new_checkpoint_id();
    record.kind = store::kCheckpoint;
    record.owner = owner;
    record.name = naming.name.value_or("");
    record.labels = naming.labels;
    record.bytes = entry.manifest->added_bytes;
    co_return co_await services.shelf.put(record, entry.manifest);
  }
};

}  // namespace

void export_checkpoint(Request& request, Services& services) {
  const std::string name = request.parse<protocol::OfCheckpoint>().checkpoint;
  const store::Record record = services.shelf.find(request.owner(), store::kCheckpoint, name);
  request.open_input({}, false);
  require_place(request, services);
  request.start<Export>().begin(record);
}

void import_checkpoint(Request& request, Services& services) {
  auto arguments = request.parse<protocol::Import>();
  validate(arguments);
  // A VMM trusts a saved state as it trusts its own options, and some name the host's files in it.
  if (!is_operator(request.owner()))
    throw Failure(Code::permission_denied,
                  "only root and the daemon's own user may import a checkpoint, and not as a tenant, as it is trusted "
                  "like a program");
  if (arguments.for_tenant) validate_tenant(*arguments.for_tenant);
  const Owner owner{request.owner().uid, arguments.for_tenant.value_or("")};
  services.shelf.require_room(owner, store::kCheckpoint, arguments.name.value_or(""));
  request.open_input(std::move(arguments.data.data), arguments.stream);
  require_place(request, services);
  request.start<Import>().begin(owner, arguments);
}

}  // namespace sandpool::server
