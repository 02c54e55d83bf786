# Sourced by the other scripts, from the root of the checkout.

# make_environment FOLDER TORCH_VERSION REQUIREMENT...
make_environment() {
    local folder=$1 torch=$2
    shift 2
    local wanted pip="$folder/bin/pip"
    wanted="$PWD $torch $* $(cksum < pyproject.toml)"
    [ "$(cat "$folder/.installed" 2>/dev/null)" = "$wanted" ] && return
    echo "Setting up $folder" >&2
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Set PYTHON to Python 3.11 or later.")'
    "${PYTHON:-python3}" -m venv "$folder"
    # On Linux the default torch brings gigabytes of CUDA, so without a GPU look for a CPU build first.
    if [ "$(uname)" = Linux ] && ! nvidia-smi > /dev/null 2>&1; then
        "$pip" install --quiet "torch==$torch+cpu" 2> /dev/null \
            || "$pip" install --quiet --retries 0 --index-url https://download.pytorch.org/whl/cpu "torch==$torch" 2> /dev/null \
            || echo "Found no CPU build of torch $torch, so the default one is installed." >&2
    fi
    "$pip" install --quiet --disable-pip-version-check "torch==$torch" "$@"
    echo "$wanted" > "$folder/.installed"
}

# make_programs FOLDER PACKAGE...: installs programs from conda-forge into FOLDER/bin.
make_programs() {
    local folder=$1
    shift
    if [ "$(cat "$folder/.installed" 2>/dev/null)" != "$*" ]; then
        rm -rf "$folder"
        micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "$@"
        echo "$*" > "$folder/.installed"
    fi
}

# in_background 'NAME...' COMMAND...: installs in the background. A test that needs one of the names waits for it.
# tests/support/installs.py reads the files.
in_background() {
    local name names=$1
    shift
    for name in $names; do : > "$PENDING_INSTALLS/$name"; done
    (
        set +e
        (set -e; "$@")  # not under `if` or `||`, where bash would carry on after a command that fails
        status=$?
        for name in $names; do echo "$status" >> "$PENDING_INSTALLS/$name"; done
    ) &
}

# use_environment REQUIREMENT...
use_environment() {
    make_environment .venv 2.13.0 "$@"
    PATH="$PWD/.venv/bin:$PATH"
}
