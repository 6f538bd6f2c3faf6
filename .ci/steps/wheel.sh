# Builds the wheel from the command that is already built, and uses it as someone who has Python but no Rust.
work=$SCRATCH/wheel
mkdir -p "$work"
python=$(python3 -c 'import sys; print(sys.executable)')
"$python" -m pip install --quiet --target "$work/tools" maturin==1.17.0 pipx==1.21.8 uv==0.13.15
tools=$work/tools/bin

# The command was built together with the examples, which turn on features of the dev-dependencies. maturin's own
# `cargo rustc` would leave those off, and so compile everything again. This stand-in for cargo adds an example to the
# build, and hides that example from maturin.
cat > "$work/cargo" << 'END'
#!/usr/bin/env bash
set -o pipefail
[ "$1" = rustc ] || exec cargo "$@"
cargo build --example quickstart "${@:2}" | grep -v '"kind":\["example"\]'
END
chmod +x "$work/cargo"
profile=$(basename "$(dirname "$AXTREE")")
CARGO=$work/cargo "$tools/maturin" build --profile "${profile/debug/dev}" --compression-level 1 --out "$work/dist" 2>&1 |
    tee "$work/build.log"
if grep -q Compiling "$work/build.log"; then
    echo "maturin compiled again: its cargo command must select what the build in .ci/run selects" >&2
    exit 1
fi

# Compiling the sdist would take minutes, so cargo only resolves its manifests against its lock file.
"$tools/maturin" sdist --out "$work/dist"
mkdir "$work/sdist"
tar -xzf "$work"/dist/*.tar.gz -C "$work/sdist" --strip-components 1
cargo metadata --locked --format-version 1 --manifest-path "$work/sdist/Cargo.toml" > /dev/null

wheel=$(echo "$work"/dist/axtree-*.whl)

# From here on there is no Rust, no Python and no active environment to be found, and axtree's cache is empty.
clean() { env -u VIRTUAL_ENV -u PYTHONPATH PATH="$work/nothing" AXTREE_CACHE_DIR="$work/cache" "$@"; }

# Runs `doctor` by the command in the other arguments, and checks that it loaded a plugin from the folder $1.
loads_plugin_from() {
    clean AXTREE_PLATFORM=cpu "${@:2}" doctor --json > "$work/doctor.json"
    "$python" tests/wheel/plugin.py "$work/doctor.json" "$1"
}

"$tools/uv" venv --quiet --seed --python "$python" "$work/env"
clean "$work/env/bin/pip" install --quiet "$wheel"
cmp "$AXTREE" "$work/env/bin/axtree"
"$work/env/bin/python" tests/wheel/contents.py "$work/dist"
loads_plugin_from "$work/env" "$work/env/bin/axtree"
loads_plugin_from "$work/env" "$work/env/bin/python" -m axtree

# The main job, by the command and by the Python package, and then the rest of the package.
clean "$work/env/bin/axtree" resize distilbert/distilgpt2 --axis vocab=50304 -o "$work/by-command"
clean "$work/env/bin/python" -c 'import axtree, sys
axtree.resize("distilbert/distilgpt2", axis={"vocab": 50304}, output=sys.argv[1])' "$work/by-package"
diff -r "$work/by-command" "$work/by-package"
"$PYTHON" tests/wheel/judge.py "$work/by-command"
rm -r "$work"/by-*
clean "$work/env/bin/python" tests/wheel/package.py
AXTREE_CACHE_DIR=$work/cache PATH=$work/env/bin:$PATH "$work/env/bin/python" tests/wheel/recipes.py "$work/recipes"

# The other ways to install it.
export UV_CACHE_DIR=$work/uv PIPX_HOME=$work/pipx PIPX_BIN_DIR=$work/links PIPX_MAN_DIR=$work/manuals
loads_plugin_from "$UV_CACHE_DIR" "$tools/uvx" --quiet --python "$python" --from "$wheel" axtree
PYTHONPATH=$work/tools PATH=$tools:$PATH "$python" -m pipx install --quiet --python "$python" "$wheel"
loads_plugin_from "$PIPX_HOME" "$PIPX_BIN_DIR/axtree"
clean "$python" -m pip install --quiet --target "$work/target" "$wheel"
loads_plugin_from "$work/target" "$work/target/bin/axtree"
loads_plugin_from "$work/target" PYTHONPATH="$work/target" "$python" -m axtree

# XLA has run, since the cache has executables, and no run has downloaded a plugin into it.
test "$(ls "$work/cache")" = executables
rm -rf "$work"
