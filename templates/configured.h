// Gets the snapshot of a template in the daemon's configuration.
#pragma once

#include "machine/origin.h"
#include "templates/builds/recipe.h"

namespace sandpool::templates {

/// It reads what may be reloaded, so only the loop's thread may call it.
Recipe configured_recipe(const Config& config, const TemplateConfig& settings);

/// The recipe's settings get what its image says. It blocks, and runs a loop of its own.
machine::LoadedSnapshot prepare_template(const Config& config, Recipe& recipe,
                                         const std::shared_ptr<const vmm::Backend>& backend,
                                         const images::BuildControl& control);

}  // namespace sandpool::templates
