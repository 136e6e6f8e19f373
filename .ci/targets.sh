# cargo_for TARGET CRATES COMMAND..: runs cargo for another target.
# Where rustup cannot add that target, its library CRATES are built from conda-forge's rust-src.
cargo_for() {
    local target=$1 crates=$2 command=$3
    shift 3
    if [ -d "$(rustc --print target-libdir --target "$target")" ] || timeout 60 rustup target add "$target" 2>/dev/null; then
        cargo "$command" --locked --target "$target" "$@"
        return
    fi
    local version sources
    version=$(rustc --version | cut -d' ' -f2)
    sources=$(git rev-parse --show-toplevel)/target/rust-src-$version
    [ -d "$sources/lib/rustlib" ] || micromamba create -q -y -p "$sources" -c conda-forge "rust-src=$version"
    RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$sources/lib/rustlib/src/rust/library \
        cargo "$command" --locked --target "$target" "-Zbuild-std=$crates" "$@"
}

# need PROGRAM PACKAGE: installs Debian's PACKAGE unless PROGRAM is there.
need() {
    command -v "$1" >/dev/null || { apt-get update -qq && apt-get install -y -qq --no-install-recommends "$2"; }
}
