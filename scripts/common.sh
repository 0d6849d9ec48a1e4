# What the scripts share. Sourced, not run.

ROOT=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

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
