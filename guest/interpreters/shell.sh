# shellcheck shell=sh
# What a session's shell reads first. It is bash or any POSIX shell, and $__sandpool_folder is its own folder.
# shellcheck disable=SC2154,SC3040,SC3044

PS1='' PS2=''
unset HISTFILE
if [ -n "${BASH_VERSION-}" ]; then set +o history +o histexpand; fi

# Writes a script that brings the shell's state back, for a new shell after this one has ended.
__sandpool_save() {
  {
    if [ -n "${BASH_VERSION-}" ]; then
      \builtin shopt -p
      \builtin declare -p
      \builtin declare -f
      \builtin alias -p
      \builtin umask -p
    else
      export -p
      \command printf 'umask '
      umask
    fi
    # shellcheck disable=SC2016
    \command echo 'cd -- "$PWD"'
  } >|"$__sandpool_folder/state"
}

# Takes the command's number and exit code. `set -e` ends with its command, or any later failure would end the shell.
__sandpool_done() {
  set +e
  __sandpool_busy=''
  if [ -n "${__sandpool_return_to-}" ]; then \command cd -- "$__sandpool_return_to" || :; fi
  __sandpool_return_to='' __sandpool_apart=''
  \command printf '\nsandpool %s %s\n' "$1" "$2"
  __sandpool_save
}

# Sets $? for the next command.
__sandpool_return() { return "$1"; }

# An interactive shell that is interrupted drops the rest of its command. But it overlooks an interrupt that comes while
# it waits for a child, so the agent sends another signal, whose trap runs after that wait.
__sandpool_abort() {
  if [ -z "${__sandpool_busy-}" ]; then return 0; fi
  __sandpool_busy=''
  trap - INT
  \command kill -INT $$
}

trap __sandpool_abort 62
# A command's own variables and folder must not be saved.
trap '[ -n "${__sandpool_apart-}" ] || __sandpool_save 2>/dev/null' EXIT
