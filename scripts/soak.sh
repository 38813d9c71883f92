#!/usr/bin/env bash
# usage: scripts/soak.sh [KILLS [SEED]]
# Kills runs at random moments and resumes each on another number of ranks. A quarter as many kills again hit
# deterministic runs, which must end bit for bit as unbroken ones.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
BALLAST_KILLS=${1:-200} BALLAST_KILL_SEED=${2:-0} exec ./run test tests/trainer/test_kills.py --capture=no
