// What sandpool-load prints when a run is over.
#pragma once

#include "bench/load/chaos/chaos.h"

namespace sandpool::load {

void print_text_report(const Outcome& outcome, const Summary& summary);
void print_json_report(const Outcome& outcome, const Summary& summary);
void print_text_report(const chaos::Findings& findings);
void print_json_report(const chaos::Findings& findings);

}  // namespace sandpool::load
