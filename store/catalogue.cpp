#include "store/catalogue.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <unistd.h>

#include "core/error.h"
#include "core/fd.h"
#include "core/text.h"

namespace sandpool::store {
namespace {

constexpr off_t kReserve = 8 * kMiB;

constexpr std::array kSchema{
    "CREATE TABLE entries (id BLOB PRIMARY KEY, kind BLOB, uid BLOB, tenant BLOB, parent BLOB, manifest_id BLOB, "
    "record BLOB, manifest BLOB)",
    "CREATE INDEX entries_by_parent ON entries (parent)", "CREATE INDEX entries_by_manifest ON entries (manifest_id)",
    "CREATE TABLE uses (entry BLOB, blob BLOB, frames BLOB, PRIMARY KEY (entry, blob))",
    "CREATE INDEX uses_by_blob ON uses (blob)"};

Record with_columns(Record record, const std::vector<std::string>& row) {
  record.id = row.at(0);
  record.kind = row.at(1);
  record.owner = {static_cast<uint32_t>(std::strtoul(row.at(2).c_str(), nullptr, 10)), row.at(3)};
  record.parent = row.at(4);
  return record;
}

}  // namespace

Catalogue::Catalogue(const std::string& folder) : path_(folder + "/catalogue.db"), reserve_(folder + "/reserve") {
  open_file(path_, O_RDWR | O_CREAT);  // SQLite would let others read it
  sqlite3* opened = nullptr;
  const int code = sqlite3_open(path_.c_str(), &opened);
  database_.reset(opened, sqlite3_close);
  if (code != SQLITE_OK) fail(code);
  run("PRAGMA locking_mode = EXCLUSIVE");
  const std::string format = column("PRAGMA user_version").at(0);
  if (std::stoull(format) > kFormat) {
    throw Failure(Code::unsupported, cat(path_, " has the format ", format, " and this version reads ", kFormat,
                                         "; upgrade sandpool, or choose another --state-dir"));
  }
  run("PRAGMA journal_mode = WAL");
  run("PRAGMA synchronous = FULL");
  if (format != "0") return;
  in_transaction([this] {
    for (const char* statement : kSchema) run(statement);
    run(cat("PRAGMA user_version = ", kFormat).c_str());
  });
}

void Catalogue::fail(int code) const {
  const std::string what = cat("cannot use ", path_, ": ", sqlite3_errmsg(database_.get()));
  const int number = sqlite3_system_errno(database_.get());
  if (code == SQLITE_FULL || (code == SQLITE_IOERR && (number == ENOSPC || number == EDQUOT)))
    throw Failure(Code::no_space, what);
  if (code != SQLITE_CORRUPT && code != SQLITE_NOTADB) throw Failure(Code::io_error, what);
  throw Failure(Code::corrupt,
                what + "; put back a copy of its folder, or move the folder away to start without checkpoints");
}

void Catalogue::run(const char* sql, std::initializer_list<std::string_view> arguments,
                    const std::function<void(const Row&)>& on_row) {
  run_while(sql, arguments, [&](const Row& row) {
    if (on_row) on_row(row);
    return true;
  });
}

void Catalogue::run_while(const char* sql, std::initializer_list<std::string_view> arguments,
                          const std::function<bool(const Row&)>& on_row) {
  sqlite3_stmt* statement = nullptr;
  int code = sqlite3_prepare_v2(database_.get(), sql, -1, &statement, nullptr);
  const std::shared_ptr<sqlite3_stmt> finalizer(statement, sqlite3_finalize);
  int position = 0;
  for (const std::string_view argument : arguments) {
    if (code == SQLITE_OK)
      code =
          sqlite3_bind_blob64(statement, ++position, argument.empty() ? "" : argument.data(), argument.size(), nullptr);
  }
  if (code != SQLITE_OK) fail(code);
  while ((code = sqlite3_step(statement)) == SQLITE_ROW) {
    Row row;
    for (int i = 0; i < sqlite3_column_count(statement); ++i) {
      const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement, i));
      row.emplace_back(bytes, bytes + sqlite3_column_bytes(statement, i));
    }
    if (!on_row(row)) return;
  }
  if (code != SQLITE_DONE) fail(code);
}

std::vector<std::string> Catalogue::column(const char* sql, std::initializer_list<std::string_view> arguments) {
  std::vector<std::string> values;
  run(sql, arguments, [&](const Row& row) { values.push_back(row.at(0)); });
  return values;
}

void Catalogue::in_transaction(const std::function<void()>& changes) {
  run("BEGIN IMMEDIATE");
  try {
    changes();
    run("COMMIT");
  } catch (const std::exception&) {
    sqlite3_exec(database_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

std::vector<Record> Catalogue::records() {
  std::vector<Record> all;
  run("SELECT id, kind, uid, tenant, parent, record FROM entries", {}, [&](const Row& row) {
    Record record;
    try {
      record = decode_record(row.at(5));
    } catch (const Failure&) {
      record.damaged = true;  // it can still be listed and deleted, and says what is wrong when it is used
    }
    if (row.at(1) != kSandbox) record.context = {};
    all.push_back(with_columns(std::move(record), row));
  });
  return all;
}

std::pair<Record, Manifest> Catalogue::get(const std::string& id) {
  std::optional<std::pair<Record, Manifest>> found;
  run("SELECT id, kind, uid, tenant, parent, record, manifest FROM entries WHERE id = ?", {id},
      [&](const Row& row) { found.emplace(with_columns(decode_record(row.at(5)), row), decode_manifest(row.at(6))); });
  if (!found) throw Failure(Code::not_found, "it has been deleted");
  return std::move(*found);
}

void Catalogue::put(const Record& record, const Manifest& manifest, const Uses& uses) {
  in_transaction([&] {
    run("DELETE FROM uses WHERE entry = ?", {record.id});
    run("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        {record.id, record.kind, cat(record.owner.uid), record.owner.tenant, record.parent, manifest.id, encode(record),
         encode(manifest)});
    for (const auto& [blob, frames] : uses) run("INSERT INTO uses VALUES (?, ?, ?)", {record.id, blob, frames});
  });
}

void Catalogue::update(const Record& record) {
  run("UPDATE entries SET record = ? WHERE id = ?", {encode(record), record.id});
}

void Catalogue::erase(const std::string& id) {
  const auto changes = [&] {
    run("UPDATE entries SET parent = (SELECT parent FROM entries WHERE id = ?1) WHERE parent = ?1", {id});
    run("DELETE FROM uses WHERE entry = ?", {id});
    run("DELETE FROM entries WHERE id = ?", {id});
  };
  try {
    in_transaction(changes);
  } catch (const Failure& failure) {
    if (failure.error().code != Code::no_space || unlink(reserve_.c_str()) != 0) throw;
    in_transaction(changes);
  }
}

void Catalogue::reserve_space() const {
  if (const Fd file(open(reserve_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)); file && size_of(file) < kReserve)
    fallocate(file.get(), 0, 0, kReserve);
}

bool Catalogue::has_manifest(const std::string& manifest_id) {
  return !column("SELECT 1 FROM entries WHERE manifest_id = ? LIMIT 1", {manifest_id}).empty();
}

std::optional<OwnedUses> Catalogue::holding_of(const std::string& id) {
  std::optional<OwnedUses> holding;
  run("SELECT id, kind, uid, tenant, parent FROM entries WHERE id = ?", {id},
      [&](const Row& row) { holding = {with_columns({}, row).owner}; });
  run("SELECT blob, frames FROM uses WHERE entry = ?", {id}, [&](const Row& row) {
    if (holding) holding->uses[row.at(0)] = row.at(1);
  });
  return holding;
}

UseCounts Catalogue::use_counts(const Owner& owner) {
  UseCounts counts;
  run("SELECT blob FROM uses JOIN entries ON entry = id WHERE uid = ? AND tenant = ?", {cat(owner.uid), owner.tenant},
      [&](const Row& row) { ++counts[row.at(0)]; });
  return counts;
}

void Catalogue::visit_uses(const std::string& blob, const std::function<bool(const std::string&)>& visit) {
  run_while("SELECT frames FROM uses WHERE blob = ?", {blob}, [&](const Row& row) { return visit(row.at(0)); });
}

std::vector<std::string> Catalogue::idle_bases() {
  return column(
      "SELECT id FROM entries WHERE kind = ? AND NOT EXISTS (SELECT 1 FROM uses own JOIN uses other USING (blob) "
      "WHERE own.entry = id AND other.entry != id AND length(own.frames) > 0)",
      {kBase});
}

uint64_t Catalogue::size() {
  return std::stoull(column("SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, "
                            "pragma_freelist_count, pragma_page_size")
                         .at(0));
}

}  // namespace sandpool::store
