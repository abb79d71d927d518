#!/usr/bin/env bash
# Prints the path of a Python of the version in .python-version, or stops with the command that installs one.
# PYTHON names the interpreter to use. Without it, uv downloads one if it is installed and none is found.
set -uo pipefail
version=$(cat "$(dirname "$0")/../.python-version")

print_if_required_version() {
  "$1" -c "import sys; assert sys.version.startswith('$version.'); print(sys.executable)" 2>/dev/null && exit
}

if [ -n "${PYTHON:-}" ]; then
  print_if_required_version "$PYTHON"
  echo "PYTHON=$PYTHON is not Python $version, which kgc-ray requires. Unset PYTHON, or name another interpreter." >&2
  exit 1
fi

for interpreter in "python$version" python3 "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python; do
  print_if_required_version "$interpreter"
done
if command -v uv >/dev/null; then
  print_if_required_version "$(uv python find --system "$version" 2>/dev/null)"
  uv python install --no-bin "$version" >&2 && print_if_required_version "$(uv python find --system "$version")"
fi

cat >&2 <<END
kgc-ray requires Python $version, the newest that Ray has a build for. Install it with one of these, and run this again:
  uv python install $version
  pyenv install $version
  brew install python@$version
  conda create -p ~/python$version -c conda-forge python=$version && export PYTHON=~/python$version/bin/python
END
exit 1
