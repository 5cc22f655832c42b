#include "vmm/backends.h"

#include <algorithm>
#include <array>

#include "core/text.h"
#include "io/host.h"
#include "vmm/cloud_hypervisor/backend.h"
#include "vmm/firecracker/backend.h"
#include "vmm/gvisor/backend.h"
#include "vmm/qemu/backend.h"

namespace sandpool::vmm {
namespace {

struct Kind {
  std::string_view name;
  std::unique_ptr<Backend> (*make)(const Config&);
};

/// `auto` takes the first that can run, as far as QEMU. Only one that has passed the conformance suite may come before.
constexpr std::array kKinds{Kind{"firecracker", firecracker::make_backend},
                            Kind{"cloud-hypervisor", cloud_hypervisor::make_backend}, Kind{"qemu", qemu::make_backend},
                            Kind{"gvisor", gvisor::make_backend}};
constexpr std::array<std::string_view, 3> kWeakestFirst{"emulated", "gvisor", "kvm"};

const Kind& kind_named(std::string_view name) {
  const auto* const found = std::ranges::find(kKinds, name, &Kind::name);
  if (found == kKinds.end())
    throw Failure(Code::bad_request, cat("there is no back end ", quote(name), "; ", suggest(name, backend_names())));
  return *found;
}

std::string reason_to_emulate(const Config& config) {
  return config.qemu_accel == "emulated" ? "qemu.accel is emulated, so KVM is not tried" : io::kvm_problem();
}

Choice choose_automatically(const Config& config) {
  const Kind& last = kind_named("qemu");
  if (std::string reason = reason_to_emulate(config); !reason.empty()) return {last.make(config), "no KVM: " + reason};
  std::vector<std::string> passed_over;
  for (const Kind* kind = kKinds.begin(); kind <= &last; ++kind) {
    try {
      return {kind->make(config), passed_over.empty() ? "it is the first choice on KVM" : join(passed_over, ". ")};
    } catch (const Failure& failure) {
      passed_over.push_back(cat("not ", kind->name, ": ", failure.what()));
    }
  }
  throw Failure(Code::unsupported, "no back end can run: " + join(passed_over, ". "));
}

const std::string& name_for(const Config& config, const TemplateConfig& settings) {
  return settings.backend.empty() ? config.backend : settings.backend;
}

void require_isolation(const Config& config, const TemplateConfig& settings, const Backend& backend) {
  const std::vector<std::string>& allowed = config.require_isolation;
  if (is_allowed(config, backend)) return;
  std::vector<std::string> remedies;
  if (std::ranges::count(allowed, "gvisor") > 0) remedies.emplace_back("set backend = \"gvisor\"");
  if (std::ranges::count(allowed, "kvm") > 0) {
    const std::string reason = reason_to_emulate(config);
    remedies.push_back(reason.empty() ? "set backend = \"auto\"" : cat("get KVM (", reason, ")"));
  }
  remedies.emplace_back("allow this isolation");
  throw Failure(
      Code::unsupported,
      cat("template ", settings.name, " would run on ", backend.name(), " with the isolation ", backend.isolation(),
          ", and require_isolation allows only ", join(allowed, ", "), "; ", join(remedies, ", or ")));
}

void require_layers(const Config& config, const Backend& backend) {
  std::vector<std::string> unmet;
  for (const auto& [layer, why] : backend.missing_layers()) {
    if (std::ranges::count(config.require_layers, layer) > 0)
      unmet.push_back(cat(layer, ", which ", backend.name(), " would lack here: ", why));
  }
  if (!unmet.empty()) throw Failure(Code::unsupported, "require_layers lists " + join(unmet, ". It lists "));
}

/// The host's own lacks stand in if a template cannot run at all.
std::vector<jail::MissingLayers> lacks_of_templates(Config config) {
  config.require_layers = config.require_isolation = {};
  std::vector<jail::MissingLayers> lacks;
  try {
    for (const Choice& choice : choose_backends(config)) lacks.push_back(choice.backend->missing_layers());
  } catch (const Failure&) {
    lacks.assign(config.templates.size(), jail::Jail::of(config).missing_layers());
  }
  return lacks;
}

Finding examine_jail(const Config& config, const std::vector<jail::MissingLayers>& of_templates,
                     std::string_view layer) {
  std::vector<std::string> without;
  std::string why;
  for (size_t i = 0; i < of_templates.size(); ++i) {
    const auto lack = of_templates[i].find(layer);
    if (lack == of_templates[i].end()) continue;
    without.push_back(config.templates[i].name);
    why = lack->second;
  }
  if (without.empty()) return {cat("jail.", layer), "ok", "in use"};
  const char* const unless_required = jail::Jail::of(config).missing_layers().contains(layer) ? "warning" : "unused";
  return {cat("jail.", layer), std::ranges::count(config.require_layers, layer) > 0 ? "problem" : unless_required,
          without.size() == of_templates.size() ? why : cat("not for ", join(without, ", "), ": ", why)};
}

Finding examine(const Config& config, const Kind& kind, bool needed) {
  try {
    const auto backend = kind.make(config);
    const std::string caveat = backend->isolation() == "emulated" ? "" : backend->caveat();
    return {std::string(kind.name), "ok", cat(backend->version(), caveat.empty() ? "" : "; ", caveat)};
  } catch (const Failure& failure) {
    return {std::string(kind.name), needed ? "problem" : "unused", failure.what()};
  }
}

}  // namespace

Backend::Backend(Program program, const jail::Jail& jail, const std::optional<jail::Policy>& policy)
    : program_(std::move(program)),
      jail_(jail),
      confines_itself_(!policy),
      rules_(policy ? jail.rules_for(program_.path, *policy) : nullptr) {}

jail::MissingLayers Backend::missing_layers() const {
  jail::MissingLayers lacks = jail_.missing_layers();
  if (!confines_itself_) return lacks;
  for (const char* own : {"namespaces", "seccomp"}) lacks.erase(own);
  for (const char* none : {"uid", "landlock"})
    lacks[none] = cat(name(), " keeps its own confinement, which has no such layer; choose another back end");
  return lacks;
}

store::Traits Backend::traits() const {
  static const uint64_t tsc_khz = io::measure_tsc_khz();
  static const std::string cpu = io::cpu_identity();
  return {.backend = std::string(name()),
          .isolation = std::string(isolation()),
          .release = program_.release,
          .cpu = cpu,
          .tsc_khz = tsc_khz,
          .kernel = needs_same_kernel() ? std::optional(io::kernel_series()) : std::nullopt};
}

Choice choose_backend(const Config& config, const std::string& name) {
  Choice choice = name == "auto" ? choose_automatically(config) : Choice{kind_named(name).make(config), ""};
  require_layers(config, *choice.backend);
  return choice;
}

bool is_allowed(const Config& config, const Backend& backend) {
  return config.require_isolation.empty() || std::ranges::count(config.require_isolation, backend.isolation()) > 0;
}

size_t strength_of(std::string_view isolation) {
  return std::ranges::find(kWeakestFirst, isolation) - kWeakestFirst.begin();
}

Choices choose_backends(const Config& config) {
  std::map<std::string, Choice> by_name;
  Choices choices;
  for (const TemplateConfig& settings : config.templates) {
    const std::string& name = name_for(config, settings);
    if (!by_name.contains(name)) by_name.emplace(name, choose_backend(config, name));
    require_isolation(config, settings, *choices.emplace_back(by_name.at(name)).backend);
  }
  return choices;
}

const Backend& weakest(const Choices& choices) {
  const auto rank = [](const Choice& choice) { return strength_of(choice.backend->isolation()); };
  return *std::ranges::min_element(choices, {}, rank)->backend;
}

std::vector<Finding> survey(const Config& config) {
  Finding choice{"backend", "ok", ""};
  bool uses_kvm = false;
  try {
    const Choices choices = choose_backends(config);
    std::vector<std::string> uses;
    for (const Choice& one : choices) {
      uses_kvm = uses_kvm || one.backend->isolation() == "kvm";
      uses.push_back(cat(config.templates[uses.size()].name, " runs on ", one.backend->name(), " (",
                         one.backend->isolation(), ")"));
    }
    const Backend& least = weakest(choices);
    choice.detail = join(uses, ", ");
    if (least.isolation() == "emulated") choice = {"backend", "warning", cat(choice.detail, "; ", least.caveat())};
  } catch (const Failure& failure) {
    choice = {"backend", "problem", failure.what()};
  }
  const std::string reason = uses_kvm ? "" : reason_to_emulate(config);
  std::vector<Finding> findings{reason.empty() ? Finding{"kvm", "ok", "guests can run behind a hardware boundary"}
                                               : Finding{"kvm", choice.status == "ok" ? "unused" : "warning", reason}};
  for (const Kind& kind : kKinds) {
    const auto needs_it = [&](const TemplateConfig& settings) { return name_for(config, settings) == kind.name; };
    findings.push_back(examine(config, kind, std::ranges::any_of(config.templates, needs_it)));
  }
  const std::vector<jail::MissingLayers> lacks = lacks_of_templates(config);
  for (const std::string_view layer : layer_names()) findings.push_back(examine_jail(config, lacks, layer));
  findings.push_back(std::move(choice));
  return findings;
}

}  // namespace sandpool::vmm
