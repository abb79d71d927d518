#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, each into a new environment outside the checkout.
# Each installation then trains, predicts and serves the explorer.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("$checkout/scripts/find_python.sh")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

cat > serve.sh <<'END'
"$1" serve "$2" --port 8741 & server=$!
trap 'kill $server; wait' EXIT
fetch_url() { curl --fail --silent --retry 90 --retry-delay 1 --retry-all-errors "127.0.0.1:8741$1"; }
[[ $(fetch_url /) == *explorer/main.js* && $(fetch_url /explorer/main.js) && $(fetch_url '/v1/entities?q=Lisbon') == *Lisbon* ]]
END

for source in wheel git; do
  "$python" -m venv $source
  pip="$source/bin/pip --quiet --disable-pip-version-check"
  requirement="git+file://$checkout"
  if [ $source = wheel ]; then
    $pip wheel --no-deps --wheel-dir dist "$requirement"
    requirement=$(echo dist/*.whl)
  fi
  $pip install --no-compile --constraint "$checkout/constraints.txt" "$requirement"
  $source/bin/kgc train places --out $source-model --time-budget 10s
  $source/bin/kgc predict $source-model --head Lisbon --relation "part of" --top 1 --include-known | grep Portugal
  ${ISOLATE:-} bash serve.sh $source/bin/kgc $source-model
  echo "$source: works"
done
