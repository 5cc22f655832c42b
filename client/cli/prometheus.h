// The result of `stats` in Prometheus's text format.
#pragma once

#include "protocol/value.h"

namespace sandpool::cli {

std::string prometheus_text(const protocol::Value& stats);

}  // namespace sandpool::cli
