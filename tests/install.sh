#!/usr/bin/env bash
# Installs the last commit as users do, outside the checkout, and gets decisions from the results.
# Debug builds share one target directory, so that dependencies are compiled once.
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
programs=(r-server r-ctl r-gateway)

work=$(mktemp -d)
trap 'stop_jobs; clean_workspace_crates; rm -rf "$work"' EXIT

# Cargo confuses a git checkout's crates with the workspace's, and does not check them for changes.
clean_workspace_crates() {
    cargo clean -q --manifest-path "$repository/Cargo.toml" --workspace
}

stop_jobs() {
    for job in $(jobs -p); do kill "$job"; done
    wait
}

# Waits until the pattern $1 matches in the log $2, and prints the first match.
wait_for_log() {
    for _ in {1..300}; do
        grep -s -m 1 -oP "$1" "$2" && return
        sleep 0.1
    done
    cat "$2" >&2
    return 1
}

# Starts a node from the programs in $1/bin, and charges one token through each of the other two.
test_programs() {
    local bin=$1/bin gateway
    RATELIMITLY_AUTH_KEY=$("$bin/r-ctl" key new)
    export RATELIMITLY_AUTH_KEY
    echo "$RATELIMITLY_AUTH_KEY shop" >"$1/keys"
    "$bin/r-server" run --listen 127.0.0.1:0 --keys "$1/keys" --state-dir "$1/state" 2>"$1/node" &
    wait_for_log 'INFO serving' "$1/node"
    node=$(wait_for_log 'listening address=\K\S+' "$1/node")
    "$bin/r-ctl" check --server "$node" --unit 650ms job=3/1h | grep '2 of 3 left'
    "$bin/r-gateway" --listen 127.0.0.1:0 --server "$node" --unit 650ms 2>"$1/gateway" &
    gateway=$(wait_for_log 'listening address=\K\S+' "$1/gateway")
    curl -sS --noproxy '*' "http://$gateway/v1/check" \
        --json '{"buckets": [{"name": "job", "limit": 3, "window_ms": 3600000}]}' | grep '"remaining":1'
}

# Prints code block number $2, of those in the language $1, from the getting-started page.
print_code_block() {
    awk -v fence="^\`\`\`$1" -v number="$2" '
        /^```/ { is_selected = ($0 ~ fence && ++count == number); next }
        is_selected' "$work/r-server/docs/getting-started.md"
}

git clone -q "$repository" "$work/r-server"
cd "$work"

echo "== cargo install --git"
clean_workspace_crates
cargo install -q --debug --locked --root git --git "file://$work/r-server" "${programs[@]}"
test_programs git
stop_jobs

echo "== cargo package"
# The builds below replace cargo's own verification, which would compile much more.
(cd r-server && cargo package -q --locked --no-verify --target-dir "$work/packed")
mkdir crates
for crate in packed/package/r-*.crate; do tar -xzf "$crate" -C crates --touch; done
# The patch section substitutes these crates for a registry's, and the lock file pins the others.
{
    printf '[workspace]\nresolver = "3"\nmembers = ["%s-*", "%s-*", "%s-*", "app"]\n' "${programs[@]}"
    sed -n '/^\[profile/,$p' r-server/Cargo.toml
    echo '[patch.crates-io]'
    for directory in crates/*; do
        directory=${directory#crates/}
        echo "${directory%-[0-9]*} = { path = \"$directory\" }"
    done
} >manifest
mv manifest crates/Cargo.toml
cp r-server/Cargo.lock crates/
mkdir -p crates/app/src
cat >crates/app/Cargo.toml <<'END'
[package]
name = "app"
edition = "2024"

[dependencies]
r-client = "*"
END
cat >crates/app/src/main.rs <<'END'
use r_client::{Bucket, Builder, Policy, blocking::Client};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let unit = std::time::Duration::from_millis(650);
    let builder = Builder::from_env()?.policy(Policy { unit, ..Policy::default() });
    let client: Client = builder.servers(std::env::args().skip(1)).build_blocking()?;
    for _ in 0..2 {
        print!("{} ", client.check(Bucket::per_hour("job", 3))?.is_granted());
    }
    Ok(())
}
END
(cd crates && cargo metadata -q --format-version 1 >/dev/null)
for program in "${programs[@]}"; do
    cargo install -q --debug --locked --root packaged --path crates/"$program"-*
done
test_programs packaged

echo "== a project that depends only on r-client"
(cd crates && cargo run -q -p app -- "$node") | grep -x 'true false '
stop_jobs

echo "== docs/getting-started.md"
cargo new -q --vcs none hello
cd hello
cp ../r-server/Cargo.lock .
{
    print_code_block toml 1
    print_code_block toml 2
    sed -n '/^\[profile/,$p' ../r-server/Cargo.toml
} >>Cargo.toml
print_code_block toml 3 >rules.toml
mkdir src/bin
print_code_block rust 1 >src/bin/first-decision.rs
# The page's port may be in use, so the service gets a loopback address of its own.
service_address=127.$((RANDOM % 250 + 1)).$((RANDOM % 250)).1:3000
print_code_block rust 2 | sed "s/127.0.0.1:3000/$service_address/" >src/main.rs
cargo build -q

../packaged/bin/r-server dev >dev.log 2>&1 &
wait_for_log '^export RATELIMITLY_TENANT' dev.log
eval "$(grep '^export ' dev.log)"

# The page uses the default timeout of 60 ms, which a busy machine can miss.
for _ in {1..10}; do
    "$CARGO_TARGET_DIR/debug/first-decision" >decisions && break
done
tail -n 1 decisions | grep '^refused, retry in Some'

"$CARGO_TARGET_DIR/debug/hello" &
curl -sS --noproxy '*' --retry 10 --retry-connrefused "http://$service_address/login" | grep -x welcome
# If a call times out, the layer counts locally, which can admit two more requests.
for _ in {1..4}; do
    status=$(curl -sS --noproxy '*' -o /dev/null -w '%{http_code}' "http://$service_address/login")
done
grep -x 429 <<<"$status"
