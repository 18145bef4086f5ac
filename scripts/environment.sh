# shellcheck shell=bash disable=SC2034
# Sourced by the shell scripts: where the project is, and where scripts/setup puts tools.
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
linters=${XDG_CACHE_HOME:-$HOME/.cache}/afdo-live/lint
PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
# Cargo's options for the quickest build, where the program's own speed does not matter.
unoptimised=(--config 'profile.dev.opt-level=0' --config 'profile.dev.debug=false' --config 'profile.dev.package."*".opt-level=0')
