#!/bin/sh
# Installs uv if it is missing, then the project's environment.
#
#   scripts/install.sh                        in a checkout
#   cat install.sh | sh -s -- URL [FOLDER]    anywhere else: clones URL first
set -eu

fail() {
    echo "error: $*" >&2
    exit 1
}

is_checkout() {
    grep -qs '^name = "p2p-vllm"' "$1/pyproject.toml"
}

install_uv() {
    bin="$HOME/.local/bin"
    mkdir -p "$bin"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # pip goes first because it knows a site's mirror. --target leaves the system's Python alone.
    if python3 -m pip install --quiet --target "$scratch" uv >"$scratch/log" 2>&1; then
        cp "$scratch/bin/uv" "$bin/uv"
    elif curl -LsSf https://astral.sh/uv/install.sh -o "$scratch/uv.sh"; then
        UV_INSTALL_DIR="$bin" sh "$scratch/uv.sh"
    else
        fail "cannot install uv with pip or curl. Install it yourself: https://docs.astral.sh/uv/"
    fi
}

# All in a function, so that a download cut short runs nothing.
main() {
    if [ -f "$0" ] && is_checkout "$(dirname "$0")/.."; then
        cd "$(dirname "$0")/.."
    elif ! is_checkout .; then
        [ $# -gt 0 ] || fail "this is not a checkout. Give the repository's URL: sh -s -- URL"
        command -v git >/dev/null || fail "git is missing. Install it, then run this again."
        folder=${2:-p2p-vllm}
        is_checkout "$folder" || git clone -- "$1" "$folder"
        cd -- "$folder"
    fi

    if ! command -v uv >/dev/null; then
        [ -x "$HOME/.local/bin/uv" ] || install_uv
        PATH="$HOME/.local/bin:$PATH"
        echo "uv is in $HOME/.local/bin. Add that folder to your PATH."
    fi
    uv sync
    echo "Installed in $PWD. Try there: uv run generate.py --stages 2"
}

main "$@" </dev/null
