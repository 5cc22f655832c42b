// Templates that clients make from their checkpoints. Each is an entry of its own, and outlives the checkpoint.
#pragma once

#include "pool/checkpoints/means.h"

namespace sandpool::pool {

class Promotions {
 public:
  /// Gives those in the store their pools.
  explicit Promotions(const Means& means);

  io::Future<store::Record> promote(Owner owner, protocol::Promote request);
  io::Future<> remove(Owner owner, std::string name);

 private:
  void add_pool(const store::Record& record);
  io::Future<Template> load(store::Record record, std::shared_ptr<TemplateConfig> settings);

  const Means& means_;
};

}  // namespace sandpool::pool
