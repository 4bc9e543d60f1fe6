# shellcheck shell=bash
# Sourced by the build scripts: where the checkout and the build cache are.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Root's cache is outside its home, because Postgres runs from it as another user.
if [ "$(id -u)" = 0 ]; then
    CACHE=${FLINT_CACHE:-/var/cache/flint}
else
    CACHE=${FLINT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/flint}
fi
JOBS=${JOBS:-$(nproc)}
# shellcheck source=../vendor/postgres/release.env
. "$ROOT/vendor/postgres/release.env"
mkdir -p "$CACHE"

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# Holds a lock on one part of the cache until the calling shell ends, so that
# two checkouts can build at the same time.
lock() {
    local fd
    exec {fd}>"$CACHE/$1.lock"
    flock -n "$fd" || { say "waiting for another build of $1"; flock -w 3600 "$fd"; }
}

# logged LOG COMMAND...: keeps the output in LOG and prints a dot for every 25
# lines of it. On failure it shows the end of the log.
logged() {
    local log=$1 status=0
    shift
    "$@" 2>&1 | tee "$log" | awk 'NR % 25 == 0 { printf "."; fflush() } END { if (NR >= 25) print "" }' >&2 || status=$?
    [ "$status" = 0 ] || { tail -n 40 "$log" >&2; die "'$*' failed; the full log is $log"; }
}

# conda_programs PACKAGE...: installs those from conda-forge once, and prints the folder with their bin/.
conda_programs() (
    local install
    install=$CACHE/conda-$(sha256sum <<<"$*" | cut -c1-16)
    [ -f "$install/complete" ] || lock conda
    if [ ! -f "$install/complete" ]; then
        command -v micromamba >/dev/null || die "micromamba is needed, to install $*"
        say "installing $* from conda-forge"
        rm -rf "$install"
        logged "$install.log" micromamba create -y -p "$install" -c conda-forge "$@"
        touch "$install/complete"
    fi
    echo "$install"
)

# unpack_from_debian PACKAGE...: unpacks those once, into the cache's folder that has the first one's name.
unpack_from_debian() (
    local install=$CACHE/$1 package
    lock "$1"
    [ ! -f "$install/complete" ] || exit 0
    say "unpacking $1"
    rm -rf "$install" && mkdir "$install" && cd "$install"
    logged "$install.log" apt-get -o APT::Sandbox::User="$(id -un)" download "$@"
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    touch complete
)

has_sha256() { [ -f "$1" ] && [ "$(sha256sum <"$1" | cut -d' ' -f1)" = "$2" ]; }

# download_from_debian PATH FILE SHA256: PATH is below pool/main on one of apt's mirrors.
download_from_debian() {
    local mirror
    command -v apt-get >/dev/null || return 1
    # shellcheck disable=SC2016
    for mirror in $(apt-get indextargets --format '$(REPO_URI)' | sort -u); do
        /usr/lib/apt/apt-helper -o APT::Sandbox::User="$(id -un)" download-file \
            "${mirror}pool/main/$1" "$2" >/dev/null 2>&1 && has_sha256 "$2" "$3" && return 0
        rm -f "$2"
    done
    return 1
}
