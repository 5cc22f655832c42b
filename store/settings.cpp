#include "store/settings.h"

namespace sandpool::store {

Context context_of(const TemplateConfig& settings, protocol::Acquire terms) {
  protocol::Strings network = terms.network.value_or(settings.network);
  protocol::Strings secrets = terms.secrets.value_or(settings.secrets);
  return {settings.env,
          settings.cwd,
          settings.user,
          settings.prime,
          std::move(terms),
          settings.python ? settings.python_prime : protocol::Strings(),
          std::move(network),
          settings.after_copy,
          settings.has_workspace ? std::optional(true) : std::nullopt,
          {},
          settings.shrunk,
          settings.volumes,
          {},
          std::move(secrets)};
}

BootSteps boot_steps_of(const TemplateConfig& settings) {
  const Service& service = settings.service;
  return {settings.warmup, settings.python, service.start, service.ready, service.ready_port, service.ready_timeout};
}

std::shared_ptr<TemplateConfig> settings_of(const Record& record, bool and_terms) {
  const Context& context = record.context;
  auto settings = std::make_shared<TemplateConfig>(TemplateConfig{.name = record.template_name,
                                                                  .backend = record.backend,
                                                                  .env = context.env,
                                                                  .cwd = context.cwd,
                                                                  .user = context.user,
                                                                  .prime = context.prime,
                                                                  .python_prime = context.python_prime,
                                                                  .network = context.network,
                                                                  .after_copy = context.after_copy,
                                                                  .has_workspace = context.workspace.value_or(false),
                                                                  .shrunk = context.shrunk,
                                                                  .volumes = context.volumes,
                                                                  .secrets = context.secrets});
  if (!context.python_prime.empty()) settings->python.emplace();
  if (const auto& boot = context.boot) {
    settings->warmup = boot->warmup;
    settings->python = boot->python;
    settings->service = {boot->start, boot->ready, static_cast<uint32_t>(boot->ready_port), boot->ready_timeout};
  }
  if (!and_terms) return settings;
  for (const auto& [name, value] : context.terms.env) settings->env[name] = value;
  settings->cwd = resolve_path(context.cwd, context.terms.cwd.value_or(""));
  settings->user = context.terms.user.value_or(context.user);
  return settings;
}

}  // namespace sandpool::store
