#!/bin/sh
# Brings a sandbox's commits into a repository as one branch. The CLI and the SDK both run this, in three steps:
#
#   known                           on the host: prints those of the commits on stdin that the repository has
#   pack REVISION                   in the guest: prints that commit's id, and then a pack of all that leads to it,
#                                   without the commits on stdin
#   take BRANCH FORCE PREFIX GIVEN  on the host: reads what `pack` printed, and sets the branch. Prints the commit's id,
#                                   and how many commits are new. If the workspace was a subfolder, PREFIX leads to it,
#                                   and GIVEN lists the commits that the sandbox started with.
#
# All that comes from the guest is hostile. Its objects stay in a folder of their own until git has checked them, and
# only those that the commit needs are kept. No hook runs, and git uses no network.
set -eu
export LC_ALL=C GIT_NO_LAZY_FETCH=1 GIT_NO_REPLACE_OBJECTS=1 GIT_LITERAL_PATHSPECS=1

# A relative folder in the PATH could be the repository, where a sandbox's patch may have left a program.
IFS=: absolute=
for folder in $PATH; do case $folder in /*) absolute=$absolute:$folder ;; esac; done
PATH=${absolute#:}
unset IFS

git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c protocol.allow=never "$@"; }
fail() { printf '%s\n' "$*" >&2 && exit 1; }
known() { grep -xE '[0-9a-f]{40,64}' | git cat-file --batch-check='%(objectname)' | grep -v ' ' || :; }

pack() {
  tip=$(git rev-parse --quiet --verify --end-of-options "$1^{commit}") ||
    fail "the sandbox has no commit $1 in $PWD; commit the work there first, or take it home as a patch"
  echo "$tip"
  { echo "$tip" && known | sed 's/^/^/'; } | git pack-objects --revs --stdout --quiet --delta-base-offset
}

# Prints the tree $1, with the tree $3 in place of its folder $2.
replace_folder() (
  inner=$3
  outer=$(git rev-parse --verify "$1")
  case $2 in */?*) inner=$(replace_folder "$outer:${2%%/*}" "${2#*/}" "$3") ;; esac
  entry=$(git ls-tree "$outer" -- "${2%%/*}")
  {
    git ls-tree "$outer" | grep -vxF -e "$entry" || :
    printf '040000 tree %s\t%s\n' "$inner" "$(printf '%s\n' "$entry" | cut -f 2-)"
  } | git mktree
)

# Prints the newest commit of this repository whose subfolder is all of the sandbox's commit $1. The one that an
# earlier fetch chose comes first, so that the commits get the same ids again.
find_twin() {
  { git rev-list "$(git merge-base "$old" HEAD)" || :; git rev-list HEAD; } 2>/dev/null >"$incoming/commits"
  while read -r commit; do printf '%s:%s\n' "$commit" "$prefix"; done <"$incoming/commits" >"$incoming/folders"
  git cat-file --batch-check='%(objectname)' <"$incoming/folders" | paste "$incoming/commits" - |
    grep -m 1 "$(git rev-parse "$1^{tree}")\$" | cut -f 1 | grep . ||
    fail "the history of HEAD has no commit whose $prefix is what the sandbox was given; check one out"
}

# A subfolder's sandbox has a history of its own. Each new commit is made again, with its files at their place here.
move_into_subfolder() {
  given=$(printf '%s\n' "$1" | tr ' ' '\n' | known | sed 's/^/^/')
  printf '%s\n%s\n' "$tip" "$given" | git rev-list --reverse --topo-order --parents --stdin >"$incoming/new"
  twin_of() { cat "$incoming/twin-$1" 2>/dev/null || find_twin "$1"; }
  while read -r commit parents; do
    twins=
    for parent in $parents; do twins="$twins $(twin_of "$parent")"; done
    # shellcheck disable=SC2086
    set -- $twins
    tree=$(replace_folder "${1:-HEAD}" "$prefix" "$(git rev-parse "$commit^{tree}")")
    {
      echo "tree $tree"
      for twin in "$@"; do echo "parent $twin"; done
      git cat-file commit "$commit" | sed -E '1,/^$/{/^(author |committer |encoding |$)/!d;}'
    } | git hash-object -t commit -w --stdin >"$incoming/twin-$commit"
  done <"$incoming/new"
  tip=$(twin_of "$tip")
}

take() {
  ref=refs/heads/$1 force=$2 prefix=$3
  { git check-ref-format "$ref" && [ "${1#-}" = "$1" ] && [ "$1" != HEAD ]; } ||
    fail "git allows no branch named $1; choose another"
  case /$prefix in */./* | */../* | *//* | *[!/]) fail "the sandbox names a subfolder that cannot exist" ;; esac
  cd "./$(git rev-parse --show-cdup)"
  ! git worktree list --porcelain | grep -qxF "branch $ref" || fail "the branch $1 is checked out; choose another"
  ! git symbolic-ref -q "$ref" >/dev/null || fail "the branch $1 stands for another; choose one that does not"
  old=$(git rev-parse --quiet --verify "$ref" || :)
  objects=$(git rev-parse --path-format=absolute --git-path objects)
  incoming=$(mktemp -d "$objects/tmp_objdir-sandpool-XXXXXX")
  trap 'rm -rf "$incoming"' EXIT
  trap 'exit 1' HUP INT TERM
  mkdir "$incoming/info" "$incoming/pack"
  echo .. >"$incoming/info/alternates"
  export GIT_OBJECT_DIRECTORY="$incoming"

  tip=$(dd bs=1 count="$(git hash-object --stdin </dev/null | wc -c)" 2>/dev/null)
  git index-pack --stdin --strict >/dev/null || fail "git refuses what the sandbox sent; is this the repository that it has?"
  { [ "$(printf '%s\n' "$tip" | known)" = "$tip" ] && [ "$(git cat-file -t "$tip")" = commit ]; } ||
    fail "the sandbox did not send a commit"
  [ -z "$prefix" ] || move_into_subfolder "$4"
  [ -z "$old" ] || [ "$force" = true ] || git merge-base --is-ancestor "$old" "$tip" ||
    fail "the branch $1 has commits that the sandbox lacks; choose another, or replace it with force"
  git rev-list --objects "$tip" --not --all >"$incoming/objects"
  count=$(git rev-list --count "$tip" --not --all)
  [ ! -s "$incoming/objects" ] || git pack-objects --quiet "$objects/pack/pack" <"$incoming/objects" >/dev/null
  unset GIT_OBJECT_DIRECTORY
  git update-ref --no-deref -m "sandpool fetch" "$ref" "$tip" "$old"
  echo "$tip $count"
}

case $1 in
  known) git rev-parse --git-dir >/dev/null && known ;;
  pack | take) "$@" ;;
esac
