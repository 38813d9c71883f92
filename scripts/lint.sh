#!/usr/bin/env bash
# usage: lint.sh BUILD_DIR ENVIRONMENT [FILE...]. Called by `./run lint`, which puts the linters on PATH.
set -euo pipefail

build_dir=$1
environment=$2
shift 2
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

# shellcheck disable=SC2329  # called through `check`
lint_cuda() {
  mkdir -p "$build_dir/lint" && touch "$build_dir/lint/curand_mtgp32_kernel.h" # which clang includes, and nothing uses
  clang-tidy --quiet "$@" -- -x cuda --cuda-host-only -std=c++20 -I. --cuda-path="$environment" -nocudalib \
    -Wno-unknown-cuda-version --gcc-toolchain="$environment" --target="$(uname -m)-conda-linux-gnu" \
    --sysroot="$environment/$(uname -m)-conda-linux-gnu/sysroot" -isystem "$build_dir/lint" -isystem "$toolkit/include" -isystem "$environment/include"
}

check '\.(cpp|cu|h)$' clang-format --dry-run --Werror
check '(\.sh|\.bash|\.sbatch|(^|/)run)$' shellcheck
check '\.py$' ruff check --quiet
check '\.py$' ruff format --check --quiet
check '^(bench|scripts)/.*\.py$' mypy
if [[ -x $environment/bin/nvcc ]]; then
  # clang can't read nvcc's options, so it gets its own.
  toolkit=$environment/targets/$(uname -m)-linux
  check '\.cu$' lint_cuda
else
  # Only the CUDA build has these files' headers.
  mapfile -t files < <(printf '%s\n' "${files[@]}" | grep -v '^trainer/cuda/')
fi
check '\.cpp$' clang-tidy --quiet -p "$build_dir" --extra-arg=-Wno-unknown-warning-option
exit "$status"
