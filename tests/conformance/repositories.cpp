// What a sandbox gets of a git repository, and the patch that the host's git then takes.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

struct Repositories : Terminal {
  Repositories() {
    if (!find_program("git")) skip("it needs git");
    REQUIRE(bash(R"("$SOURCE/tests/support/make-repositories" || echo failed)").empty());
  }

  /// `inside` runs a script in $box. `leaks` prints the files and objects below it that have the word SECRET.
  std::string script(const std::string& lines) {
    return bash(
        R"sh(export HOME=$PWD/home XDG_CONFIG_HOME= GIT_CONFIG_NOSYSTEM=1 TMPDIR=$PWD/tmp GIT_OPTIONAL_LOCKS=0; mkdir -p tmp
      take() { [[ -z $box ]] || sandpool release $box; box=$(sandpool acquire --workspace "$@"); }
      trap '[[ -z $box ]] || sandpool release $box' EXIT
      inside() { sandpool exec -n $box -- bash -c "$1"; }
      leaks() { inside 'grep -rl SECRET .; for head in $(find . -name HEAD ! -path "*/refs/*"); do
        git --git-dir ${head%HEAD} cat-file --batch-all-objects --batch 2>&1 | grep -a SECRET; done'; }
      changed() { sandpool diff $box "$@" | sed -n 's|^diff --git a/\([^ ]*\) .*|\1|p' | xargs; }
      )sh" +
        lines);
  }
};

TEST_CASE_METHOD(Repositories, "a repository's workspace has its files and history and no secret") {
  CHECK(script(R"sh(
    state='git status -s; git log --oneline; git tag; git branch --show-current; git -C vendor log --oneline
      git submodule status; git -C nested status -s | grep -v .env; git -C mirror.git log --oneline'
    (cd project; bash -c "$state") >expected
    facts() { find project -printf '%p %s %T@ %C@\n'; }
    facts >before
    take project --user user
    leaks
    inside "$state" | diff expected -
    inside 'git fsck --no-progress; git remote get-url origin; ls -A .git/hooks; ls -A . build | xargs'
    facts | diff before -
    ls -A tmp)sh") ==
        "https://git.test/a.git\n.: .git .gitattributes .gitignore .gitmodules app build env intended kept.log "
        "mirror.git "
        "nested other staged untracked vendor build: kept\n");

  CHECK(script(R"sh(
    take project
    inside 'mkdir -p .venv/lib; echo made | tee -a .venv/lib/a env/tool .env build/{kept,out} kept.log local a.mine vendor/{a.o,code,a.log} new >/dev/null'
    changed
    sandpool diff $box | git -C project apply; tail -qn1 project/{kept.log,vendor/code,.venv/lib/a}

    take project --ignored
    inside 'cat .env; grep -rl SECRET .git vendor/.git mirror.git; echo made >.venv/lib/a; rm .venv/lib/b .gitignore; echo made >.venv/c'
    inside 'echo .venv >.gitignore; echo untracked >>.gitignore; echo made >>untracked'
    changed; changed --ignored

    take project --include .venv/lib/a --include '[b]uild' --exclude /other --exclude '*.bat' --exclude out
    inside 'grep -rl SECRET .; ls -d other app/*.bat 2>&-; git status -s other app; rm -r .venv'
    changed

    take project --exclude .git
    inside 'find . -name .git -o -name .env -o -name HEAD; echo again >>kept.log'
    changed)sh") ==
        "build/kept kept.log new vendor/a.log vendor/code\nmade\nmade\nSECRET\n"
        "SECRET\n.gitignore untracked\n.gitignore .venv/c .venv/lib/a .venv/lib/b untracked\n"
        "./.venv/lib/a\n\n"
        "kept.log\n");
}

TEST_CASE_METHOD(Repositories, "git works in every kind of clone and runs nothing that one names") {
  CHECK(script(R"sh(
    state='for one in linked borrowed shallow partial detached merging unborn sha256 filtered; do
      git -C $one status -sb; git -C $one log --oneline --branches --tags --remotes HEAD 2>&1; done
      git -C merging rev-parse MERGE_HEAD; git -C borrowed show HEAD~:code'
    bash -c "$state" >expected
    [[ $UID != 0 ]] || chown -R 12345 detached
    take . --exclude /project --exclude /stranger --exclude /refused --exclude /key --exclude /included
    inside "$state" | diff expected -
    leaks
    inside 'git -C hostile log --format=%s -1; git -C hostile status -s; cat plain/.env; echo made | tee -a plain/{.env,file} linked/.env >/dev/null'
    changed
    take hostile/inner
    ls ran 2>&-; git -C hostile status >&- 2>&-; ls ran)sh") == "Hostile\n M code\nplain\nplain/file\nran\n");
  CHECK(script(R"sh(
    for one in apart lost linking; do sandpool run --workspace refused/$one true 2>&1 | grep -c 'exclude .git'; done
    take refused --exclude .git --exclude /linking
    inside 'find . -type f | sort')sh") == "1\n1\n1\n./apart/file\n./lost/file\n");
  CHECK_THAT(bash("sandpool run --workspace stranger true; sandpool run --workspace plain --exclude ../x true; "
                  "sandpool run --include x true; ln -sf ../../project/.git/index library/.git; "
                  "sandpool run --workspace library true"),
             Contains("does not name it as its work tree") && Contains("names nothing") &&
                 Contains("requires --workspace") && Contains("is a link"));
  CHECK(script(R"sh(
    for one in project/app "$PWD/project/app" 'project/app/*.c' app,other 'app\,other' app/absent; do
      sandpool run --workspace project --exclude "$one" true 2>&1 | grep -o "write '.*'\|has a comma" || echo taken
    done
    sandpool run --workspace project --exlude app true 2>&1 | grep -o 'did you mean.*?')sh") ==
        "write '/app'\nwrite '/app'\nwrite '/app/*.c'\nhas a comma\ntaken\ntaken\ndid you mean '--exclude'?\n");
}

TEST_CASE_METHOD(Repositories, "the patch arrives in a subfolder and a worktree and through filters and long ids") {
  CHECK(
      script(R"sh(
    take project/app
    leaks
    inside 'git log --format=%s; git status -s; git cat-file --batch-all-objects --batch | grep -ac "sibling\|other"
      echo made | tee -a main deep/{new,b.tmp} .env >/dev/null; printf "three\r\n" >>run.bat; git status -s'
    sandpool diff $box >patch
    git -C project/app apply --whitespace=nowarn ../../patch; git -C project status -s app
    git -C project apply -R --whitespace=nowarn ../patch; git -C project diff app
    take project/.venv
    inside 'ls -A; echo made >lib/a'
    sandpool diff $box | git -C project/.venv apply; cat project/.venv/lib/a)sh") ==
      "In app\nFirst\n0\n M main\n M run.bat\n?? deep/new\n M app/main\n M app/run.bat\n?? app/deep/new\nlib\nmade\n");

  CHECK(script(R"sh(
    sums='find . -name .git -prune -o -name .env -o -name local -o -name "*.c" -o -type f -exec md5sum {} + | LC_ALL=C sort'
    round_trip() {
      take $1; inside "$2"
      sandpool diff $box | git -C $1 apply --whitespace=nowarn
      diff <(cd $1; bash -c "$sums") <(inside "$sums")
    }
    round_trip linked 'git log --format=%s -1; echo made >>app/main'
    round_trip sha256 'printf "\0\2" | tee binary new >/dev/null; rm gone; echo made >>text'
    seq -f $'%0999g\r' 4300 >filtered/long; git -C filtered add long
    round_trip filtered 'git status -s; echo made | tee -a text.big binary.big new.big edited.lfs >/dev/null; rm gone.big
      printf "made\r\n" | tee -a windows long named.c >/dev/null'
    tail -n1 filtered/named.c)sh") == "In app\n M edited.lfs\nA  long\nmade\r\n");
}

TEST_CASE_METHOD(Repositories, "a repository is sent again only when what a sandbox gets has changed") {
  const auto packed_after = [&](const std::string& change) {
    CHECK(script(change + "; take project").empty());
    client().call("ping");
    const std::string log = daemon().log();
    return std::ranges::count_if(split(log, '\n'),
                                 [](auto line) { return line.find("workspace packed") != line.npos; });
  };
  CHECK(packed_after("true") == 1);
  CHECK(packed_after("echo more >>project/.env; touch project/.venv/new") == 1);
  CHECK(packed_after("git -C project tag v2") == 2);
  CHECK(packed_after("git -C project add untracked") == 3);
}

}  // namespace
}  // namespace sandpool::testing
