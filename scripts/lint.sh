#!/usr/bin/env bash
# usage: lint.sh BUILD_DIR [FILE...]. Called by `./run lint`, which puts the linters on PATH.
set -euo pipefail

build_dir=$1
shift
if (($#)); then
  files=("$@")
else
  mapfile -t files < <(git ls-files --cached --others --exclude-standard)
fi
status=0

# Runs a command on the files whose paths match a pattern, if there are any.
check() {
  local pattern=$1 file matching=()
  shift
  for file in "${files[@]}"; do
    [[ $file =~ $pattern && -f $file ]] && matching+=("$file")
  done
  ((${#matching[@]})) || return 0
  echo "$1: ${#matching[@]} files"
  if [[ $1 == clang-tidy ]]; then
    printf '%s\0' "${matching[@]}" | xargs -0 -n 1 -P "${BALLAST_JOBS:-$(nproc)}" "$@" || status=1
  else
    "$@" "${matching[@]}" || status=1
  fi
}

check '\.(cpp|h)$' clang-format --dry-run --Werror
check '(\.sh|(^|/)run)$' shellcheck
check '\.py$' ruff check --quiet
check '\.py$' ruff format --check --quiet
check '^(bench|scripts)/.*\.py$' mypy
check '\.cpp$' clang-tidy --quiet -p "$build_dir" --extra-arg=-Wno-unknown-warning-option
exit "$status"
