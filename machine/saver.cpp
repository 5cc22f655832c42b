#include "machine/saver.h"

namespace sandpool::machine {

// The lease may end at any wait, so only what is copied from it here is used.
io::Future<Saver::Captured> Saver::capture(const sandboxes::Lease& lease, store::ManifestWriter::Purpose purpose) {
  const auto busy = store_.keep_open();
  const pool::SlotId slot = lease.slot;
  const bool paused = lease.paused;
  const std::string parent_id = store_.if_kept(lease.parent);
  const std::shared_ptr<const templates::Origin> origin = pool_.leased(slot).origin;
  const store::Pin workspace = pool_.leased(slot).workspace;
  const io::Gate::Permit permit = co_await gate_.enter(lease.owner);
  if (purpose != store::ManifestWriter::Purpose::rescue) pool_.disk().require_room("the sandbox was not saved");

  store::Store& store = store_.store();
  std::unique_ptr<store::ManifestWriter> writer;
  store::Hardware hardware;
  co_await io::on_worker(workers_, [&] {
    const store::Pin base = origin->manifest ? origin->manifest : store.base(origin->seed);
    hardware = base->hardware;
    store::Pin parent;
    try {
      if (!parent_id.empty()) parent = store.open(parent_id).manifest;
    } catch (const Failure&) {
      // It would only have saved space.
    }
    writer = std::make_unique<store::ManifestWriter>(store, purpose, base, parent);
    if (workspace) writer->share_file(store::kWorkspaceRole, workspace);
  });

  Captured captured;
  Status read = kOk;
  bool needs_trial = false;
  try {
    captured.pause = co_await read_into(*writer, slot, paused);
    needs_trial = sandbox(slot).save_needs_trial();
  } catch (const Failure& failure) {
    read = failure.error();
  }
  co_await io::on_worker(workers_, [&] {
    const std::unique_ptr<store::ManifestWriter> ends_here = std::move(writer);
    read.value();
    captured.manifest = ends_here->finish(hardware);
    try {
      if (needs_trial) loader_.try_out(captured.manifest);
    } catch (const Failure& failure) {
      // A trial can fail for want of room too, so a sandbox that is about to end is saved regardless.
      if (purpose != store::ManifestWriter::Purpose::rescue) throw;
      if (failure.error().code == Code::conflict) captured.failed_trial = true;
    }
  });
  co_return captured;
}

io::Future<std::chrono::microseconds> Saver::read_into(store::ManifestWriter& writer, pool::SlotId slot, bool paused) {
  if (!paused) co_await sandbox(slot).sync();
  const store::PartReader ahead = sandbox(slot).machine().read_ahead();
  co_await io::on_worker(workers_, [&] { ahead(writer); });

  const TimePoint start = Clock::now();
  Status read = kOk;
  try {
    if (!paused) co_await sandbox(slot).hold();
    const store::PartReader rest = co_await sandbox(slot).freeze();
    // A copy's guest may read on from the lane before it learns that it is a copy.
    const Fd lane = sandbox(slot).agent()->lane_in_use();
    co_await io::on_worker(workers_, [&] {
      rest(writer);
      lane ? store::read_file(writer, store::kLaneFile, lane) : writer.drop(store::kLaneFile);
    });
  } catch (const Failure& failure) {
    const bool full = failure.error().message.find("o space left on device") != std::string::npos;  // in a VMM's words
    read = full ? Error{Code::no_space, failure.what()} : failure.error();
  }
  if (!paused) co_await sandbox(slot).resume();
  read.value();
  co_return std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);
}

store::Context context_of(const TemplateConfig& settings, protocol::Acquire terms) {
  protocol::Strings network = terms.network.value_or(settings.network);
  return {settings.env,       settings.cwd,       settings.user,
          settings.prime,     std::move(terms),   settings.python ? settings.python_prime : protocol::Strings(),
          std::move(network), settings.after_copy};
}

store::Record record_of(const sandboxes::Lease& lease, std::string_view kind, std::string id) {
  store::Record record{.id = std::move(id),
                       .kind = std::string(kind),
                       .owner = lease.owner,
                       .parent = lease.parent,
                       .sandbox = lease.id,
                       .template_name = lease.settings->name,
                       .context = context_of(*lease.settings, lease.terms)};
  if (kind != store::kSandbox) static_cast<protocol::LeaseTerms&>(record.context.terms) = {};
  return record;
}

std::shared_ptr<TemplateConfig> settings_of(const store::Record& record, bool and_terms) {
  const store::Context& context = record.context;
  auto settings = std::make_shared<TemplateConfig>(TemplateConfig{.name = record.template_name,
                                                                  .backend = record.backend,
                                                                  .env = context.env,
                                                                  .cwd = context.cwd,
                                                                  .user = context.user,
                                                                  .prime = context.prime,
                                                                  .python_prime = context.python_prime,
                                                                  .network = context.network,
                                                                  .after_copy = context.after_copy});
  if (!context.python_prime.empty()) settings->python.emplace();
  if (!and_terms) return settings;
  for (const auto& [name, value] : context.terms.env) settings->env[name] = value;
  settings->cwd = resolve_path(context.cwd, context.terms.cwd.value_or(""));
  settings->user = context.terms.user.value_or(context.user);
  return settings;
}

}  // namespace sandpool::machine
