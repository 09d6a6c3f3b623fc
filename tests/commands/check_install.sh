#!/bin/sh
# Installs the last commit in two clean venvs outside the checkout, from a wheel and from a git URL,
# and runs the demo from each. From the wheel, a test of a user also finds the fixtures.
set -eu

repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM
unset PYTHONPATH
cd "$scratch"

# Only what is committed, so that a file which was never added is missed here too.
git clone --quiet "$repository" source
cp source/examples/test_my_engine.py .

check() {
    name=$1
    shift
    echo "== From $name"
    "$name/bin/pip" install --quiet --constraint source/constraints.txt "$@"
    "$name/bin/surefill" --version
    "$name/bin/surefill" demo
}

"${PYTHON:-python3}" -m venv wheel
wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
check wheel dist/surefill-*.whl
wheel/bin/pip install --quiet --constraint source/constraints.txt pytest
wheel/bin/pytest --quiet test_my_engine.py

"${PYTHON:-python3}" -m venv git
check git "git+file://$repository@$(git -C source rev-parse HEAD)"
