#!/usr/bin/env bash
# Installs the programs that the slow tests need, on Debian or Ubuntu, and runs those tests.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
tools="$PWD/.ci/tools"
export PATH="$PATH:$HOME/.local/bin:/usr/sbin:/sbin:$tools/usr/bin"

as_root=$([ "$(id -u)" = 0 ] || echo sudo)
if ! hash ip nft nsenter setsid strace git chromium chromedriver curl ps gcc g++ \
    slurmctld slurmd sbatch munged 2>/dev/null; then
    $as_root apt-get update -q
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
        iproute2 nftables util-linux strace git chromium chromium-driver fonts-dejavu-core \
        curl procps gcc g++ slurmctld slurmd slurm-client munge
fi
# Unpacked, because installing the package would start a Prometheus service.
if ! hash prometheus 2>/dev/null; then
    $as_root apt-get update -q
    mkdir -p "$tools"
    (cd "$tools" && echo '*' >.gitignore && apt-get download -q prometheus && dpkg -x prometheus_*.deb .)
fi

uv run pytest -m slow "$@"
