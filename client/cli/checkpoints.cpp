// The commands that save sandboxes and bring them back.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "core/ids.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

using protocol::CheckpointInfo;
using protocol::Map;
using protocol::Value;

int show_checkpoint(const CheckpointInfo& info, const Options& options) {
  options.json ? print_json(protocol::to_map(info)) : print_line(info.checkpoint);
  return 0;
}

int call_quietly(const Options& options, std::string_view op, Map arguments) {
  Client client = connect(options);
  const StatusLine status(cat("waiting for ", op));
  const Value result = client.call(op, std::move(arguments));
  if (options.json) print_json(result);
  return 0;
}

protocol::Resume how_to_start(const Options& options) { return {options.from_disk, duration(options.wait, "--wait")}; }

/// Children follow their parent. A line of only children keeps one indent, so that a long history stays readable.
std::vector<std::pair<std::string, const CheckpointInfo*>> as_tree(const std::vector<CheckpointInfo>& all) {
  std::map<std::string, std::vector<const CheckpointInfo*>> children;
  for (const CheckpointInfo& one : all) children[one.checkpoint];
  for (const CheckpointInfo& one : all)
    children[children.contains(one.parent.value_or("")) ? one.parent.value_or("") : ""].push_back(&one);
  struct Line {
    std::string lead;
    std::string indent;  ///< For what is below it.
    const CheckpointInfo* info;
    bool only_child;
  };
  std::vector<Line> stack;
  for (auto root = children[""].rbegin(); root != children[""].rend(); ++root) stack.push_back({"", "", *root, false});
  std::vector<std::pair<std::string, const CheckpointInfo*>> lines;
  while (!stack.empty()) {
    const Line line = std::move(stack.back());
    stack.pop_back();
    lines.emplace_back(line.lead, line.info);
    const auto& below = children[line.info->checkpoint];
    if (below.size() == 1) {
      stack.push_back({line.indent + "↳ ", line.indent, below[0], true});
      continue;
    }
    const std::string indent = line.indent + (line.only_child ? "  " : "");
    for (auto child = below.rbegin(); child != below.rend(); ++child) {
      const bool last = child == below.rbegin();
      stack.push_back({indent + (last ? "└─ " : "├─ "), indent + (last ? "   " : "│  "), *child, false});
    }
  }
  return lines;
}

/// A file that is there already is replaced only by a whole export.
uint64_t export_to_file(Client& client, const std::string& checkpoint, const std::string& path) {
  if (struct stat status{}; stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode))
    return client.export_checkpoint(checkpoint, open_file(path, O_WRONLY).get());
  const std::string partial = cat(parent_path(path), "/.sandpool-", hex(random_bytes(8)));
  const Fd nameless(open(parent_path(path).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
  const Fd named(
      nameless ? -1
               : check(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "cannot write", path));
  const int file = nameless ? nameless.get() : named.get();
  try {
    const uint64_t size = client.export_checkpoint(checkpoint, file);
    check(fsync(file), "cannot write", path);
    if (nameless)
      check(linkat(AT_FDCWD, cat("/proc/self/fd/", file).c_str(), AT_FDCWD, partial.c_str(), AT_SYMLINK_FOLLOW),
            "cannot write", path);
    check(rename(partial.c_str(), path.c_str()), "cannot write", path);
    return size;
  } catch (const Failure&) {
    unlink(partial.c_str());
    throw;
  }
}

}  // namespace

int checkpoint(const Options& options) {
  Client client = connect(options);
  const StatusLine status("taking the checkpoint");
  return show_checkpoint(client.checkpoint(options.sandbox, {options.name, labels(options)}), options);
}

int list_checkpoints(const Options& options) {
  protocol::ListCheckpoints filter{labels(options)};
  if (!options.sandbox.empty()) filter.sandbox = options.sandbox;
  const std::vector<CheckpointInfo> all = connect(options).checkpoints(filter);
  if (options.json) {
    print_json(Map{{"checkpoints", protocol::to_value(all)}});
    return 0;
  }
  std::vector<std::vector<std::string>> rows{{"CHECKPOINT", "NAME", "AGE", "SIZE", "TEMPLATE", "SANDBOX", "LABELS"}};
  for (const auto& [lead, one] : as_tree(all)) {
    rows.push_back({lead + one->checkpoint, one->name.value_or("-"),
                    format_duration(std::max(wall_clock() - Millis(one->created_ms), Millis(0))),
                    format_size(one->size), one->template_name, one->sandbox, show_labels(one->labels)});
  }
  print_table(rows);
  return 0;
}

int remove_checkpoints(const Options& options) {
  return for_each_target(options, "delete_checkpoint", "checkpoint", "deleted");
}
int remove_templates(const Options& options) {
  return for_each_target(options, "delete_template", "template", "deleted");
}

int restore(const Options& options) {
  return call_quietly(
      options, "restore",
      in_sandbox(options.sandbox, protocol::Restore{{options.checkpoint.value()}, how_to_start(options)}));
}

int fork_sandbox(const Options& options) {
  const protocol::Fork request{options.count.value_or(1), duration(options.wait, "--wait")};
  Client client = connect(options);
  const StatusLine status("forking");
  const Value result = client.call("fork", in_sandbox(options.sandbox, request));
  if (options.json) print_json(result);
  for (const Value& copy : result["sandboxes"].items()) {
    if (!options.json) print_line(copy.text());
  }
  return 0;
}

int pause_sandbox(const Options& options) {
  const Value result = connect(options).call("pause", {{"sandbox", options.sandbox}});
  if (options.json) {
    print_json(result);
  } else if (!result["saved"].flag()) {
    warn("it is paused in memory only, as " + result["why_not"].text());
  }
  return 0;
}

int resume_sandbox(const Options& options) {
  return call_quietly(options, "resume", in_sandbox(options.sandbox, how_to_start(options)));
}

int export_checkpoint(const Options& options) {
  const bool to_stdout = options.destination == "-";
  if (to_stdout && (options.json || isatty(STDOUT_FILENO) != 0))
    throw Failure(Code::bad_request, "an export is binary; name a file, or redirect stdout and leave out --json");
  Client client = connect(options);
  const std::string& checkpoint = options.checkpoint.value();
  const StatusLine status("exporting");
  const uint64_t size = to_stdout ? client.export_checkpoint(checkpoint, STDOUT_FILENO)
                                  : export_to_file(client, checkpoint, options.destination);
  if (options.json) print_json(Map{{"size", size}});
  return 0;
}

int import_checkpoint(const Options& options) {
  const Fd file = options.source == "-" ? Fd() : open_file(options.source, O_RDONLY);
  Client client = connect(options);
  const StatusLine status("importing");
  protocol::CheckpointInfo info;
  try {
    info = client.import_checkpoint(file ? file.get() : STDIN_FILENO, {options.name, labels(options)});
  } catch (const Failure& failure) {
    throw Failure(failure.error().code, cat("cannot import ", quote(options.source), ": ", failure.what()));
  }
  return show_checkpoint(info, options);
}

int promote(const Options& options) {
  return call_quietly(options, "promote",
                      protocol::to_map(protocol::Promote{
                          {options.checkpoint.value()}, {options.template_name.value()}, options.warm, options.max}));
}

}  // namespace sandpool::cli
