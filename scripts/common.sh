# What the scripts share. Sourced, not run.

ROOT=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
VENV=$ROOT/.venv

say() { echo "$*" >&2; }

die() {
    say "$*"
    exit 1
}

# Installs those of the Debian packages that are missing, saying so first. Fails if it cannot.
need() {
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo -n)
    if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true 2>/dev/null; then
        say "Please install with your package manager: ${missing[*]}"
        return 1
    fi
    say "Installing with apt-get: ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    "${apt[@]}" update </dev/null >&2 || say "Going on with the package lists as they are"
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" </dev/null >/dev/null
}

# Installs the sandbox, where it can. The server starts without it, and says what is missing.
set_up_programs() {
    [[ $(uname) != Linux ]] || command -v bwrap >/dev/null || need bubblewrap || say "Going on without bubblewrap"
}

find_python() {
    local python
    for python in python3 python3.{14,13,12,11}; do
        "$python" -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' 2>/dev/null && return
    done
    return 1
}

# Makes .venv and installs the project in it, with the extras in $1, such as "[dev]".
# Does nothing if neither the requirements nor the checkout's place have changed.
set_up_python() {
    local extras=${1-} wanted python install
    wanted="$ROOT $(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum)"
    [[ -x $VENV/bin/python && $(cat "$VENV/installed$extras" 2>/dev/null) == "$wanted" ]] && return

    say "Installing the project in $VENV"
    if uv --version >/dev/null 2>&1; then
        [[ -x $VENV/bin/python ]] || uv venv -q --allow-existing --python "$(find_python || echo '>=3.11')" "$VENV"
        install=(uv pip install --python "$VENV/bin/python" --compile-bytecode)
    else
        if ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then
            python=$(find_python) || die "Delphi Agent needs Python 3.11 or later: install it, or uv."
            "$python" -c 'import ensurepip' 2>/dev/null || need python3-venv
            "$python" -m venv "$VENV"
        fi
        install=("$VENV/bin/python" -m pip install --disable-pip-version-check)
    fi
    (cd "$ROOT" && "${install[@]}" -q -c constraints.txt -e ".$extras" >&2)
    echo "$wanted" | tee "$VENV/installed" >"$VENV/installed$extras"
}
