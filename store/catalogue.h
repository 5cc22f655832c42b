// The store's SQLite database. A change is on the disk when its call returns. Blocks; for one thread at a time.
#pragma once

#include <functional>

#include "store/manifest.h"

struct sqlite3;

namespace sandpool::store {

/// For each blob, a bit for each frame that is needed. A whole file has none.
using Uses = std::map<std::string, std::string>;

/// For each blob, how many entries use it.
using UseCounts = std::map<std::string, uint64_t>;

struct OwnedUses {
  Owner owner;
  Uses uses;
};

class Catalogue {
 public:
  explicit Catalogue(const std::string& folder);

  /// With no `context`. One that cannot be read has only what is in the columns.
  std::vector<Record> records();
  /// Throws `not_found` or `corrupt`.
  std::pair<Record, Manifest> get(const std::string& id);
  /// Replaces any entry with its id.
  void put(const Record& record, const Manifest& manifest, const Uses& uses);
  void update(const Record& record);
  /// Its children get its parent. It works on a full disk too.
  void erase(const std::string& id);

  bool has_manifest(const std::string& manifest_id);
  std::optional<OwnedUses> holding_of(const std::string& id);
  UseCounts use_counts(const Owner& owner);
  /// Gives what each entry needs of it, for as long as `visit` returns true.
  void visit_uses(const std::string& blob, const std::function<bool(const std::string& frames)>& visit);
  /// Those whose pack no other entry needs.
  std::vector<std::string> idle_bases();
  uint64_t size();
  /// Sets aside the space that `erase` may need, if there is any.
  void reserve_space() const;

 private:
  using Row = std::vector<std::string>;

  /// Every argument is bound as a blob.
  void run(const char* sql, std::initializer_list<std::string_view> arguments = {},
           const std::function<void(const Row&)>& on_row = nullptr);
  void run_while(const char* sql, std::initializer_list<std::string_view> arguments,
                 const std::function<bool(const Row&)>& on_row);
  std::vector<std::string> column(const char* sql, std::initializer_list<std::string_view> arguments = {});
  void in_transaction(const std::function<void()>& changes);
  [[noreturn]] void fail(int code) const;

  std::string path_;
  std::string reserve_;
  std::shared_ptr<sqlite3> database_;
};

}  // namespace sandpool::store
