#!/usr/bin/env bash
# usage: demo.sh [OPTION...]. Called by `./run demo`, which puts ballast and mpirun on PATH.
set -euo pipefail

config=configs/demo/lora.yaml
show() {
  local word line=
  for word in "$@"; do
    [[ $word == *" "* ]] && word="'$word'"
    line+=" $word"
  done
  printf '\n$%s\n' "$line" >&2
  "$@"
}

show ballast prepare "$config" --show 1 "$@"
show ballast plan "$config" -n 2 "$@"
show mpirun -n 2 --oversubscribe --bind-to none ballast train "$config" --fresh "$@"

run=outputs/demo
for word in "$@"; do
  [[ $word =~ ^(--set=)?output_dir=(.*) ]] && run=${BASH_REMATCH[2]}
done
question="What is the capital of Peru?"
show ballast report "$run"
show ballast generate "$run" --prompt "$question" --max-tokens 48 --base
show ballast generate "$run" --prompt "$question" --max-tokens 48
