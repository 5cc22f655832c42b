// Any text as a Dockerfile, and as its .dockerignore.
#include "config/dockerignore.h"
#include "config/image_name.h"
#include "images/dockerfile/planner.h"
#include "tests/fuzz/fuzz.h"

namespace sandpool::fuzz {

void run(Input in) {
  const std::string_view text = in.rest();
  const auto settings_of = [](const std::string& image) {
    return images::ImageSettings{.user = ImageName(image).whole};
  };
  const auto refused = failure_of([&] {
    const images::Plan plan =
        images::dockerfile::plan(images::dockerfile::parse(text), {"", {{"A", "a b"}}, settings_of});
    for (size_t i = 0; i < plan.stages.size(); ++i) {
      INSIST(plan.stages[i].parent.value_or(0) < std::max<size_t>(i, 1));
      for (const images::Step& step : plan.stages[i].steps) {
        INSIST(is_tame(step.title));
        const auto* copy = std::get_if<images::CopyStep>(&step.work);
        if (copy == nullptr) continue;
        INSIST(copy->to.starts_with('/') && copy->to.find("/../") == std::string::npos);
        for (const images::Selection& source : copy->sources) INSIST(!source.stage || *source.stage < i);
      }
    }
  });
  INSIST(!refused || is_tame(refused->message));
  failure_of([&] { IgnoreRules(text).ignores("a/b/c.txt"); });
}

std::vector<std::string> seeds() {
  return {
      "# escape=\\\nARG A=1\nFROM base:${A:-x} AS one\nENV B=\"${A#*}\" \\\n C='${B/a/b}'\nWORKDIR a/../b\nUSER u\n"
      "RUN --mount=type=cache,target=/c,mode=700 --network=none <<-END cat\n\ttext\n\tEND\n"
      "FROM one\nCOPY --from=0 --chown=1:2 --chmod=755 [\"a*\", \"b\", \"/c/\"]\nCOPY <<X /x\n$A\nX\n"
      "ADD --checksum=sha256:0 https://a.test/b /\nSHELL [\"sh\"]\nVOLUME /v\nHEALTHCHECK CMD x\nENTRYPOINT y\n",
      "**/*.txt\n!a/**\n"};
}

}  // namespace sandpool::fuzz
