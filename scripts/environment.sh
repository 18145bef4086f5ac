# shellcheck shell=bash disable=SC2034
# Sourced by the shell scripts: where the project is, and where scripts/setup puts tools.
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
linters=${XDG_CACHE_HOME:-$HOME/.cache}/afdo-live/lint
PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
