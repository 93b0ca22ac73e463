#!/usr/bin/env bash
# Takes a fresh Debian or Ubuntu machine to a trained model. Safe to run again: it does only what is missing.
set -euo pipefail

usage() {
    echo "usage: launch/bootstrap.sh [--no-demo] [--gpu | --cpu]"
    echo "Installs system packages, a pinned environment in .venv and Horovod, then runs the demo."
    echo "PYTHON chooses the interpreter."
}

fail() {
    echo "hvdtrain: error: $*" >&2
    exit 2
}

have() { command -v "$1" >/dev/null; }

apt_get() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

can_install() {
    have apt-get || return
    ((EUID == 0)) && return
    have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }
}

missing_packages() {
    "$python" -c 'import ensurepip' 2>/dev/null || echo "${python##*/}-venv"
    have g++ || echo g++
    have make || echo make
    [[ -e /etc/ssl/certs/ca-certificates.crt ]] || ! have apt-get || echo ca-certificates
    # An MPI that is already there is used as it is: on a cluster, it is the one that knows the network.
    if ! have mpirun; then
        echo openmpi-bin libopenmpi-dev
    elif ! have mpicxx; then
        if [[ $(mpirun --version 2>&1) == *HYDRA* ]]; then echo libmpich-dev; else echo libopenmpi-dev; fi
    fi
}

install_system_packages() {
    local missing updated=false
    read -ra missing <<<"$(missing_packages | xargs)"
    if ((${#missing[@]})); then
        can_install || fail "these packages are missing, and installing them takes root on Debian or Ubuntu:" \
            "${missing[*]}. Ask for \`apt-get install ${missing[*]}\`, or load modules that provide them."
        echo "== Installing ${missing[*]}"
        apt_get update && updated=true
        apt_get install --no-install-recommends "${missing[@]}"
    fi
    # Not worth a password or a failure: without it, the demo downloads the same images.
    if [[ ! -d /usr/share/datasets/fashion-mnist ]] && can_install </dev/null; then
        echo "== Installing dataset-fashion-mnist"
        $updated || apt_get update || true
        apt_get install dataset-fashion-mnist || true
    fi
}

make_environment() {
    if .venv/bin/python -m pip --version &>/dev/null; then
        echo "== Keeping .venv"
    elif "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'; then
        "$python" -m venv .venv
    else
        # Keras needs 3.11, and TensorFlow needs an h5py that has no wheels after 3.13.
        echo "== $("$python" --version) is outside 3.11 to 3.13, so uv provides Python 3.12"
        local tools
        tools=$(mktemp -d)
        "$python" -m venv "$tools"
        "$tools/bin/pip" install --quiet --disable-pip-version-check uv
        "$tools/bin/uv" venv --quiet --allow-existing --seed --python 3.12 .venv
        rm -r "$tools"
    fi
    echo "== Installing the pinned packages into .venv"
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
}

demo=true
setup_flags=()
for flag in "$@"; do
    case $flag in
    --no-demo | --no_demo) demo=false ;;
    --gpu | --cpu) setup_flags+=("$flag") ;;
    -h | --help) usage && exit ;;
    *) fail "unknown flag $flag. $(usage | sed -n 1p)" ;;
    esac
done

cd "$(dirname "$(readlink -f "$0")")/.."
[[ -f constraints.txt ]] || fail "$PWD is not a checkout. For an installed copy, run \`hvdtrain setup\`."
python=${PYTHON:-python3}
# Relative, because pip splits this variable at spaces. `hvdtrain setup` runs pip too.
export PIP_CONSTRAINT="constraints.txt ${PIP_CONSTRAINT:-}"

install_system_packages
make_environment
echo "== Setting up Horovod"
.venv/bin/hvdtrain setup "${setup_flags[@]}"
if $demo; then
    echo "== Running the demo"
    .venv/bin/hvdtrain demo
fi
echo "== Ready. \`source .venv/bin/activate\` puts hvdtrain, horovodrun and their python on PATH."
