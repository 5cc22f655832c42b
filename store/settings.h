// What an entry keeps of its template's settings and its sandbox's terms, and getting those back.
#pragma once

#include "store/manifest.h"

namespace sandpool::store {

Context context_of(const TemplateConfig& settings, protocol::Acquire terms = {});
/// The settings of the template that an entry came from, and with `and_terms` those of its sandbox on top.
std::shared_ptr<TemplateConfig> settings_of(const Record& record, bool and_terms);
BootSteps boot_steps_of(const TemplateConfig& settings);

}  // namespace sandpool::store
