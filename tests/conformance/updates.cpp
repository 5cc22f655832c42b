// Later versions of a workspace: for a new sandbox, for a running one, and for one from a checkpoint.
#include "tests/conformance/project.h"

namespace sandpool::testing {
namespace {

constexpr const char* kHelpers = R"sh(
  export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@test GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@test
  inside() { sandpool exec -n "$box" -- bash -c "$1"; }
  describe='find . -name .git -prune -o -name build -prune -o -printf "%p %y %l\n" | LC_ALL=C sort
    find . -name .git -prune -o -name build -prune -o -type f -perm -100 -print | LC_ALL=C sort
    find . -name .git -prune -o -name build -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 md5sum
    git status -s; git log --all --not --glob=refs/before-sync --format=%H; git show-ref --head --heads --tags
    git fsck --no-dangling --no-progress'
  compare() { diff -a <(cd repo; bash -c "$describe") <(inside "$describe"); }
)sh";

/// Few names, so that a path is often a file, a link and a folder in turn.
std::string seeded_edits(Dice& dice) {
  const std::array names{"a", "b", "'c d'", "é"};
  std::string script = "(cd repo; exec 2>/dev/null >&2\n";
  for (int edit = 0; edit < 8; ++edit) {
    std::string folder = ".";
    for (size_t depth = dice.below(3); depth > 0; --depth) folder += cat("/", names.at(dice.below(4)));
    const std::string path = cat(folder, "/", names.at(dice.below(4)));
    const std::array actions{cat("rm -rf ", path, "; seq ", dice.below(3000), " >", path),
                             cat("echo ", dice.below(10), " >>", path),
                             cat("rm -rf ", path),
                             cat("rm -rf ", path, "; ln -s /nowhere/", dice.below(10), " ", path),
                             cat("rm -rf ", path, "; mkdir ", path),
                             cat("chmod +x ", path),
                             cat("mv -T ", path, " ", names.at(dice.below(4))),
                             cat("git add ", path),
                             cat("git add -A; git commit -m ", dice.below(100)),
                             cat(dice.below(2) == 0 ? "git commit --amend -m again" : "git tag -f last")};
    script += cat("mkdir -p ", folder, "; ", actions.at(dice.below(actions.size())), "\n");
  }
  return script + ")\n";
}

TEST_CASE_METHOD(Project, "after seeded changes a new sandbox and a synced one are both like the folder") {
  Dice dice(11);
  const std::string synced = acquire_with(sent());
  for (int round = 0; round < 5; ++round) {
    const std::string edits = seeded_edits(dice);
    INFO(edits);
    CHECK(bash(cat(kHelpers, edits, "box=", synced, R"(
      sandpool sync $box repo >/dev/null; compare; sandpool diff $box
      box=$(sandpool acquire --workspace repo); compare; sandpool release $box)"))
              .empty());
  }
}

TEST_CASE_METHOD(Project, "a later version of a workspace costs its changes and has nothing that was removed") {
  bash("cd repo; head -c 3000000 /dev/urandom >large; seq -f 'PRIVATE %g' 2000 | tee NAMEPRIVATE >edited");
  const std::string first = acquire_with(sent());
  bash("cd repo; rm NAMEPRIVATE; echo public >edited");
  const auto read_so_far = [&] {
    const std::string counts = read_text("/proc/self/io");
    return std::stoull(counts.substr(counts.find(' ')));
  };
  const uint64_t before = read_so_far();
  const std::string second = acquire_with(sent());
  CHECK(read_so_far() - before < 3'000'000);
  CHECK(output_in(second, "cat edited; md5sum <large; ! ls NAME* 2>/dev/null") ==
        "public\n" + bash("md5sum <repo/large"));
  CHECK(output_in(first, "tail -qn1 NAMEPRIVATE edited") == "PRIVATE 2000\nPRIVATE 2000\n");
  if (!has_own_kernel()) return;
  const std::string on_disk =
      "head -c 8M $(awk '/workspace.base / { print $1 }' /proc/mounts) | grep -ac PRIVATE; true";
  CHECK(output_in(first, on_disk) != "0\n");
  CHECK(output_in(second, on_disk) == "0\n");
}

TEST_CASE_METHOD(Project, "sync keeps what was installed and refuses to overwrite the sandbox's own work") {
  CHECK(bash(cat(kHelpers, R"sh(
    box=$(sandpool acquire --workspace repo --user user)
    inside 'mkdir build; echo installed >build/tool; echo mine >gone/mine; echo mine >plain
      git commit -qm Mine plain; echo mine >cut; touch made'
    echo theirs | tee repo/cut >repo/src/list; rm -r repo/gone; git -C repo commit -qam Theirs
    sandpool sync $box repo 2>&1 | grep -o "changed '.*t'"; inside 'head -1 src/list'
    sandpool sync $box repo --force
    inside 'cat cut src/list plain build/tool gone/*; stat -c %U cut; test made -nt cut || echo newer
      git log -1 --format=%s; git log -1 --format=%s --glob=refs/before-sync'
    sandpool diff $box | grep '^diff'
    sandpool sync $box repo; sandpool release $box

    box=$(sandpool acquire --workspace repo --read-only); echo later >repo/cut
    sandpool sync $box repo; inside 'cat cut; touch cut 2>&1 | grep -c Read-only'; sandpool release $box)sh")) ==
        R"(changed 'cut'
1
2 written, 1 removed
theirs
theirs
mine
installed
mine
user
newer
Theirs
Mine
diff --git a/gone/mine b/gone/mine
diff --git a/made b/made
diff --git a/plain b/plain
0 written, 0 removed
1 written, 0 removed
later
1
)");
  CHECK_THAT(bash(cat("sandpool sync ", box(), " repo")), Contains("no workspace"));
}

TEST_CASE_METHOD(Project, "sync follows no link and loses no file or commit of the sandbox's") {
  CHECK(bash(cat(kHelpers, R"sh(
    box=$(sandpool acquire --workspace repo)
    conflicts() { sandpool sync $box repo "$@" 2>&1 | grep -o "changed .*;"; }
    inside 'mv src/deep /elsewhere; ln -s /elsewhere src/deep; echo mine >old/inner/mine; rm plain'
    (cd repo; echo new >src/deep/new; rm -r old; echo file >old; echo theirs >plain)
    conflicts | grep -o "'[^']*'" | sort | xargs
    sandpool sync $box repo --force >/dev/null; inside 'ls /elsewhere; cat src/deep/new; git checkout -q src/deep/a'

    git -C repo add -A; git -C repo commit -qm Second; sandpool sync $box repo >/dev/null
    inside 'git checkout -qb fix; echo fixed >cut; git commit -qam Fix'
    branch=$(sandpool fetch $box -C repo); sandpool sync $box repo
    inside 'git branch --show-current; git status -s'
    git -C repo commit -q --allow-empty -m Third; conflicts
    git -C repo merge -q --no-edit $branch >/dev/null; sandpool sync $box repo
    inside 'git log -1 --format=%s HEAD^1; git log -1 --format=%s fix; git status -s'; sandpool release $box)sh")) ==
        R"(old plain src/deep/new
a
new
0 written, 0 removed
fix
changed the commits in '.git/';
1 written, 0 removed
Third
Fix
)");
}

TEST_CASE_METHOD(Project, "sync refuses another folder and a forgotten exclude") {
  CHECK(bash(cat(kHelpers, R"sh(
    box=$(sandpool acquire --workspace repo --exclude plain); saved=$(sandpool checkpoint $box)
    sandpool sync $box --exclude plain 2>&1 | grep -o 'another folder'
    sandpool sync $box repo --force 2>&1 | grep -o 'sent with .*again'
    sandpool acquire --checkpoint $saved --workspace repo 2>&1 | grep -c 'sent with'
    sandpool sync $box repo --exclude plain --exclude cut; sandpool release $box; sandpool ls -q)sh")) ==
        "another folder\nsent with '--exclude plain'; give that again\n1\n0 written, 1 removed\n");
}

TEST_CASE_METHOD(Project, "a sandbox from a checkpoint gets each new commit and keeps what was installed") {
  CHECK(bash(cat(kHelpers, R"sh(
    box=$(sandpool acquire --workspace repo); inside 'mkdir build; echo installed | tee build/a >/opt/b'
    saved=$(sandpool checkpoint $box); sandpool release $box
    for word in one two; do
      echo $word >repo/plain; git -C repo commit -qam $word
      sandpool run -n --checkpoint $saved --workspace repo -- sh -c 'cat plain build/a /opt/b; git log -1 --format=%s'
    done
    box=$(sandpool acquire --checkpoint $saved --workspace repo); compare; sandpool release $box)sh")) ==
        "one\ninstalled\ninstalled\none\ntwo\ninstalled\ninstalled\ntwo\n");
}

TEST_CASE_METHOD(Project, "fetch brings the commits as one branch and touches nothing else") {
  CHECK(bash(cat(kHelpers, R"sh(
    box=$(sandpool acquire --workspace repo --name fixer)
    inside 'echo 1 >one; git add one; git commit -qm "One é" --author "Ann <ann@test>"; git tag extra; git branch other
      echo 2 >>plain; git commit -qam Two; git config core.pager evil'
    printf '#!/bin/sh\necho a hook ran\n' >repo/.git/hooks/reference-transaction; chmod +x repo/.git/hooks/ref*
    rest() { find repo/ -type f ! -path '*/objects/pack/*' ! -path '*/heads/sandpool/*' -exec md5sum {} + | sort; }
    rest >before
    (cd repo; sandpool fetch fixer); rest | diff before -
    git -C repo log --format='%an: %s' sandpool/fixer; git -C repo fsck --no-progress
    test $(git -C repo rev-parse sandpool/fixer) = $(inside 'git rev-parse HEAD') && echo same
    inside 'git commit -q --amend -m Again'
    cd repo; sandpool fetch fixer 2>&1 | grep -c 'has commits that the sandbox lacks'
    sandpool fetch fixer --branch "$(git branch --show-current)" --force 2>&1 | grep -c 'is checked out'
    sandpool fetch fixer --force; git log -1 --format=%s sandpool/fixer; sandpool release $box

    box=$(sandpool acquire --workspace src); inside 'echo new >deep/new; git add .; git commit -qm Deep'
    sandpool fetch $box --branch deep; git log --format=%s --name-status HEAD..deep; sandpool release $box

    box=$(sandpool acquire --workspace src/deep); inside 'git commit -q --allow-empty -m One'
    sandpool fetch $box --branch deeper; rm .git/hooks/ref*; git commit -q --allow-empty -m Meanwhile
    inside 'echo new >new; git add .; git commit -qm Two'
    sandpool fetch $box --branch deeper; git log --format=%s --name-status HEAD..deeper; sandpool release $box)sh")) ==
        "sandpool/fixer\nsandpool: Two\nAnn: One é\na: The first\nsame\n1\n1\nsandpool/fixer\nAgain\n"
        "deep\nDeep\n\nA\tsrc/deep/new\ndeeper\ndeeper\nTwo\n\nA\tsrc/deep/new\nOne\n");
}

TEST_CASE_METHOD(Project, "fetch keeps nothing of what a guest has forged") {
  CHECK(bash(cat(kHelpers, R"sh(
    box=$(sandpool acquire --workspace repo)
    find repo/.git -type f | sort >before
    refused() { ! sandpool fetch $box -C repo 2>error && find repo/.git -type f | sort | diff before - && echo refused; }
    for name in .git .GIT ..; do
      inside "tree=\$(printf '040000 tree %s\t$name\n' \$(git rev-parse HEAD:src) | git mktree)
        git update-ref HEAD \$(git commit-tree \$tree -m Forged)"
      refused; inside 'git reset -q --soft HEAD@{1}'
    done
    blob=$(git -C repo rev-parse HEAD:plain)
    for output in 'echo --help' 'printf "\033[2J" >&2; exit 1' 'head -c 99 /dev/urandom' \
        "echo $blob; /usr/bin/git pack-objects --stdout </dev/null"; do
      printf '#!/bin/sh\n%s\n' "$output" | sandpool exec $box -- sh -c 'cat >/usr/local/bin/git; chmod +x /usr/local/bin/git'
      refused; grep -c $'\033' error
    done | sort | uniq -c | xargs
    sandpool release $box)sh")) == "refused\nrefused\nrefused\n4 0 4 refused\n");
}

}  // namespace
}  // namespace sandpool::testing
