# shellcheck shell=bash disable=SC2034
# Sourced by the shell scripts: where the project is, and where its tools are put.
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
linters=${XDG_CACHE_HOME:-$HOME/.cache}/afdo-live/lint
PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH

# Prints the folder that holds gcc and g++ of a major release. A missing one comes from conda-forge (0.7 GB).
gcc_folder() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/afdo-live/gcc-$1
    if [[ ! -x $prefix/bin/g++ ]]; then
        command -v micromamba >/dev/null || { echo "install micromamba first, to get GCC $1" >&2 && return 1; }
        micromamba create -q -y -p "$prefix" -c conda-forge "gcc=$1" "gxx=$1" >&2 || return 1
    fi
    echo "$prefix/bin"
}
