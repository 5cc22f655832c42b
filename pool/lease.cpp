#include "pool/lease.h"

#include "core/logs/log.h"
#include "pool/pool.h"

namespace sandpool::pool {

Lease::~Lease() {
  try {
    if (pool_) end({Code::sandbox_lost, "nobody took the sandbox"});
  } catch (const std::exception& exception) {
    log::warning("cannot release a machine", {{"error", exception.what()}});
  }
}

void Lease::end(const Error& why) {
  if (Pool* pool = pool_.release()) pool->release(slot_, why);
}

void Lease::on_lost(std::function<void(const Error&)> callback) {
  pool_->slots_.at(slot_).on_lost = std::move(callback);
}

void Lease::hold_to(const Size& size) { pool_->hold_to(slot_, size); }

}  // namespace sandpool::pool
