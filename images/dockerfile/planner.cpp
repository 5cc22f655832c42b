#include "images/dockerfile/planner.h"

#include <strings.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "images/dockerfile/stage_planner.h"

namespace sandpool::images::dockerfile {
namespace {

constexpr const char* kUsualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// It has been given its line.
struct Located : Failure {
  using Failure::Failure;
};

template <class Work>
void on_line(const Instruction& instruction, const Work& work) {
  try {
    work();
  } catch (const Located&) {
    throw;
  } catch (const Failure& failure) {
    throw Located(failure.error().code, cat("line ", instruction.line, " of the Dockerfile: ", failure.what()));
  }
}

class Planner {
 public:
  Planner(const Syntax& syntax, const Request& request)
      : request_(request),
        arguments_(request.arguments),
        around_{syntax.escape, arguments_, globals_, std::bind_front(&Planner::find_stage, this),
                std::bind_front(&Planner::add_stage, this)} {
    for (const std::string machine : {"BUILD", "TARGET"}) {
      globals_.insert({{machine + "PLATFORM", "linux/amd64"},
                       {machine + "OS", "linux"},
                       {machine + "ARCH", "amd64"},
                       {machine + "VARIANT", ""}});
    }
    for (const Instruction& instruction : syntax.instructions) on_line(instruction, [&] { sort_in(instruction); });
    if (written_.empty()) throw Failure(Code::bad_request, "the Dockerfile has no FROM; start it with one");
  }

  Plan finish() {
    Written& target = request_.target.empty() ? written_.back() : named_target();
    plan_stage(target);
    plan_.has_health_check = target.state.has_health_check;
    plan_.unused_arguments = arguments_.unused();
    return std::move(plan_);
  }

 private:
  /// A stage of the file.
  struct Written {
    const Instruction* from = nullptr;
    std::string base;
    std::string name;
    std::vector<const Instruction*> body;
    bool is_begun = false;
    std::optional<size_t> place;  ///< In the plan.
    StagePlanner::State state;
  };

  void sort_in(const Instruction& instruction) {
    const Expander expand{globals_, around_.escape};
    if (instruction.keyword != "FROM") {
      if (!written_.empty()) return written_.back().body.push_back(&instruction);
      if (instruction.keyword == "ARG") return arguments_.declare(instruction, expand, globals_, globals_);
      throw Failure(Code::bad_request, "only ARG may come before the first FROM");
    }
    const protocol::Strings words = split_words(instruction.rest, around_.escape);
    const bool is_named = words.size() == 3 && strcasecmp(words[1].c_str(), "AS") == 0;
    if (words.size() != 1 && !is_named) throw Failure(Code::bad_request, "write FROM IMAGE, or FROM IMAGE AS NAME");
    if (is_named && named(words[2]) != nullptr)
      throw Failure(Code::bad_request, cat("two stages have the name ", quote(words[2]), "; rename one"));
    if (written_.size() == kMostStages)
      throw Failure(Code::too_large, cat("there are more than ", kMostStages, " stages"));
    written_.push_back({&instruction, expand.word(words[0]), is_named ? words[2] : ""});
  }

  Written* named(const std::string& name) {
    const auto found = std::ranges::find_if(
        written_, [&](const Written& one) { return !name.empty() && strcasecmp(one.name.c_str(), name.c_str()) == 0; });
    return found != written_.end() ? &*found : nullptr;
  }

  Written& named_target() {
    if (Written* found = named(request_.target)) return *found;
    std::vector<std::string_view> names;
    for (const Written& one : written_) {
      if (!one.name.empty()) names.push_back(one.name);
    }
    throw Failure(Code::bad_request, cat("the Dockerfile has no stage ", quote(request_.target), "; ",
                                         names.empty() ? "name one with AS" : suggest(request_.target, names)));
  }

  size_t find_stage(const std::string& name) {
    if (Written* found = named(name)) return plan_stage(*found);
    if (name.find_first_not_of("0123456789") == std::string::npos) {
      if (name.size() > 3 || std::stoul(name) >= written_.size())
        throw Failure(Code::bad_request, cat("there is no stage ", quote(name), "; they are counted from 0"));
      return plan_stage(written_[std::stoul(name)]);
    }
    request_.settings_of(name);
    return add_stage({.image = name});
  }

  size_t add_stage(Stage stage) {
    if (plan_.stages.size() == kMostPlannedSteps)
      throw Failure(Code::too_large, cat("there are more than ", kMostPlannedSteps, " stages, images and URLs"));
    plan_.stages.push_back(std::move(stage));
    return plan_.stages.size() - 1;
  }

  StagePlanner::State start_of(const Written& written, Stage& stage) {
    for (const auto& [name, value] : written.from->flags) {
      const std::string platform = Expander{globals_, around_.escape}.word(value);
      if (!cat(platform, "/").starts_with("linux/amd64/") && platform != "linux/x86_64" && platform != "amd64")
        throw Failure(Code::unsupported, cat("the platform ", quote(platform), " is not linux/amd64; use that"));
    }
    if (Written* parent = named(written.base); parent != nullptr && parent < &written) {
      stage.parent = plan_stage(*parent);
      return parent->state;
    }
    if (written.base.empty()) throw Failure(Code::bad_request, "the image's name is empty; give its ARG a value");
    StagePlanner::State start;
    if (written.base != "scratch") start.settings = request_.settings_of(stage.image = written.base);
    if (!start.settings.triggers.empty())
      throw Failure(Code::unsupported, "that image has ONBUILD instructions, which are not supported; use another");
    start.settings.env.try_emplace("PATH", kUsualPath);
    return start;
  }

  size_t plan_stage(Written& written) {
    if (written.place) return *written.place;
    if (std::exchange(written.is_begun, true))
      throw Failure(Code::bad_request, "a stage needs its own files here; copy from an earlier stage");
    Stage stage;
    on_line(*written.from, [&] { written.state = start_of(written, stage); });
    StagePlanner planner(around_, written.state);
    for (const Instruction* instruction : written.body) {
      on_line(*instruction, [&] {
        planner.take(*instruction);
        for (Step& step : planner.take_steps()) {
          if (++steps_ > kMostPlannedSteps)
            throw Failure(Code::too_large, cat("there are more than ", kMostPlannedSteps, " steps; merge some"));
          stage.steps.push_back(std::move(step));
        }
      });
    }
    written.state = planner.state();
    stage.settings = written.state.settings;
    return *(written.place = add_stage(std::move(stage)));
  }

  const Request& request_;
  Arguments arguments_;
  protocol::StringMap globals_;
  StagePlanner::Surroundings around_;
  std::vector<Written> written_;
  size_t steps_ = 0;
  Plan plan_;
};

}  // namespace

Plan plan(const Syntax& syntax, const Request& request) { return Planner(syntax, request).finish(); }

}  // namespace sandpool::images::dockerfile
