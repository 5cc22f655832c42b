// Reading a Dockerfile and its .dockerignore, against the rules of Docker's reference.
#include "config/dockerignore.h"
#include "config/image_name.h"
#include "images/dockerfile/planner.h"
#include "images/dockerfile/words.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

images::Plan plan_of(const std::string& text, const std::string& target = "",
                     const protocol::StringMap& arguments = {}) {
  const auto settings_of = [](const std::string& image) {
    return images::ImageSettings{.env = {{"IMAGE", image}}, .command = {"inherited"}};
  };
  return images::dockerfile::plan(images::dockerfile::parse(text), {target, arguments, settings_of});
}

images::RunStep last_run(const std::string& text) {
  return std::get<images::RunStep>(plan_of(text).stages.back().steps.back().work);
}

TEST_CASE("a Dockerfile's variables are filled in as in Docker") {
  const protocol::StringMap variables{{"A", "a.b.c"}, {"EMPTY", ""}};
  const std::map<std::string, std::string> cases{{"$A-${A}x$Ax", "a.b.c-a.b.cx"},
                                                 {R"('$A' "$A \$A \n" \$A \n)", R"($A a.b.c $A \n $A n)"},
                                                 {"${EMPTY:-d}${EMPTY-e}${NONE-f}", "df"},
                                                 {"${EMPTY:+d}${EMPTY+e}${NONE+f}${A:+${NONE:-g}}", "eg"},
                                                 {"${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x}", "b.c c a.b a a.b.c"},
                                                 {"${A/./-} ${A//./-} ${A/b*/x}", "a-b.c a-b-c a.x"},
                                                 {"5$ $1x", "5$ x"}};
  for (const auto& [written, meant] : cases) CHECK(images::dockerfile::Expander{variables}.word(written) == meant);
}

TEST_CASE("a Dockerfile reads the same however it was saved") {
  const std::string clean = "FROM base\nENV A=1 \\\n  B=2\nRUN <<END\necho é\nEND\n";
  for (const std::string& text :
       {clean, "\xef\xbb\xbf" + join(split(clean, '\n'), "\r\n"),
        std::string("# escape=`\n\n  from base\nenv A=1 ` \n\n# note\n\tB=2\nRUN << END\necho é\nEND")}) {
    const images::RunStep step = last_run(text);
    CHECK(step.argv == protocol::Strings{"/bin/sh", "-c", "echo é\n"});
    CHECK(step.env.at("A") + step.env.at("B") == "12");
  }
}

TEST_CASE("a Dockerfile's arguments and stages have Docker's scopes") {
  const std::string text = R"(ARG TAG=1 HIDDEN=x
    FROM base:$TAG AS First
    ARG TAG TARGETARCH
    ENV SEEN=$TAG$HIDDEN-$TARGETARCH BOTH=env
    ARG BOTH=arg
    FROM other AS unused
    FROM first AS last
    ENTRYPOINT ["serve"]
    RUN true)";
  const images::Plan plan = plan_of(text, "LAST", {{"TAG", "2"}, {"TYPO", ""}, {"http_proxy", "p"}});
  REQUIRE(plan.stages.size() == 2);
  CHECK(plan.stages[0].image == "base:2");
  CHECK(plan.stages[1].settings.env.at("SEEN") == "2-amd64");
  CHECK_FALSE(plan.stages[1].settings.env.contains("TAG"));
  CHECK(plan.stages[1].settings.command.empty());
  const protocol::StringMap env = std::get<images::RunStep>(plan.stages[1].steps.at(0).work).env;
  CHECK(cat(env.at("TAG"), env.at("BOTH"), env.at("http_proxy")) == "2envp");
  CHECK(plan.unused_arguments == protocol::Strings{"TYPO"});
  CHECK(last_run("FROM a\n\f\n\vRUN \fx").argv.back() == "x");
  CHECK(last_run("FROM a\nRUN [not, json] $(( 1 <<< 2 ))").argv.back() == "[not, json] $(( 1 <<< 2 ))");
}

TEST_CASE("what a Dockerfile cannot do is refused with its line") {
  const std::map<std::string, std::string> cases{{"CPOY a b", "did you mean 'COPY'"},
                                                 {"ONBUILD RUN x", "not supported"},
                                                 {"RUN --security=insecure x", "'--security' is not supported"},
                                                 {"RUN --mount=type=secret,id=a x", "'secret' is not supported"},
                                                 {"RUN --network=host x", "remove --network"},
                                                 {"COPY --parents a b", "Its flags are --from"},
                                                 {"COPY --chmod=+x a b", "in octal"},
                                                 {"COPY a /etc/hosts", "makes its own /etc/hosts"},
                                                 {"COPY --from=0 a b", "needs its own files"},
                                                 {"COPY a", "a source and then a destination"},
                                                 {"ADD git@host:a/b.git /", "use RUN git clone"},
                                                 {"RUN <<END\nx", "never ends"},
                                                 {"ENV A=1 B", "has no '='"},
                                                 {"ENV \f", "nothing after it"},
                                                 {"HEALTHCHECK \v", "nothing after it"},
                                                 {"COPY --link \f\v", "nothing after it"},
                                                 {"ENV A=\"1", "lacks a closing \""},
                                                 {"ENV A=\"${B:?give it}\"", "needs B (give it)"},
                                                 {"SHELL bash", "needs a list"},
                                                 {"HEALTHCHECK curl", "write HEALTHCHECK CMD"},
                                                 {"FROM --platform=linux/arm64 a", "not linux/amd64"},
                                                 {"FROM $UNSET", "give its ARG a value"}};
  for (const auto& [line, problem] : cases)
    CHECK_THAT(refusal([&, &text = line] { plan_of("FROM a\n\n" + text); }),
               Contains("line 3 of") && Contains(problem));
  CHECK_THAT(refusal([] { plan_of("FROM a AS build", "biuld"); }), Contains("did you mean 'build'"));
  CHECK_THAT(refusal([] { plan_of("# nothing"); }), Contains("has no FROM"));
  CHECK_THAT(refusal([] {
               plan_of(
                   {"\xff\xfe"
                    "F\0R\0",
                    6});
             }),
             Contains("UTF-8"));
  std::string doubling = "FROM a\nENV A=x\n";
  for (int i = 0; i < 40; ++i) doubling += "ENV A=$A$A\n";
  CHECK_THAT(refusal([&] { plan_of(doubling); }), Contains("comes to more than"));
}

TEST_CASE("a .dockerignore has Docker's rules and not git's") {
  const IgnoreRules rules(
      "\xef\xbb\xbf# note\r\n*.md\r\n !README*.md \n/a/../logs/\n*/temp?\n**/*.pyc\nout/**\n!out/**/keep\n**.o\n");
  for (const char* path : {"x.md", "logs", "logs/a/b", "a/temp1/c", "x.pyc", "a/b/x.pyc", "out/a", "a/b.o"})
    CHECK(rules.ignores(path));
  for (const char* path : {"a/x.md", "README.md", "a/logs", "temp1", "a/b/temp1", "out", "out/a/keep", "# note"})
    CHECK_FALSE(rules.ignores(path));
  CHECK(rules.may_keep_within("out/a"));
  CHECK_FALSE(rules.may_keep_within("logs"));
  CHECK(IgnoreRules("a\r.env\r").ignores(".env"));
  CHECK_THAT(refusal([] { IgnoreRules("caf\xe9"); }), Contains("save it as UTF-8"));
}

TEST_CASE("an image's name tells its registry") {
  const auto read = [](const char* text) {
    const ImageName name(text);
    return cat(name.whole, " ", name.registry, name.is_on_loopback() ? " loopback" : "");
  };
  CHECK(read("team/app") == "team/app:latest default");
  CHECK(read("docker://localhost/app:V1") == "localhost/app:V1 localhost loopback");
  CHECK(read("127.0.0.1:5000/app:1@sha256:ab") == "127.0.0.1:5000/app@sha256:ab 127.0.0.1:5000 loopback");
  CHECK(read("127.example.test/a") == "127.example.test/a:latest 127.example.test");
  for (const char* wrong : {"", "App", "-v", "a b", "a.test/", "good.test@bad.test/a", "a:"})
    CHECK_THAT(refusal([&] { read(wrong); }), Contains("is not an image's name"));
}

}  // namespace
}  // namespace sandpool::testing
