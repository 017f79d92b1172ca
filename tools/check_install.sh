#!/usr/bin/env bash
# Installs the wheel, and then the last commit by its git URL, each in a clean virtual environment
# outside the checkout. Both must plan the README's example, as a command and from Python.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server"; rm -rf "$work"' EXIT
python=$("$root/dev" python -c 'import sys; print(sys.executable)')
version=$("$root/dev" python -c 'import shardwright; print(shardwright.__version__)')
"$root/dev" package
wheel=$(ls "$root/dist/shardwright-$version"-*.whl)
cp "$root/examples/llama-3-8b.json" "$work"
cd "$work"

check() {
  "$python" -m venv --clear venv
  venv/bin/pip install --quiet --disable-pip-version-check "$@"
  venv/bin/shardwright plan llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192 -o plan.json >/dev/null
  coproc exec venv/bin/shardwright serve --listen 127.0.0.1:0 2>/dev/null
  server=$COPROC_PID
  read -r _ _ address <&"${COPROC[0]}"
  venv/bin/python - "$address" <<'PYTHON'
import sys
import shardwright as sw

job = {"cluster": "8x8xH100", "batch": 64, "seq": 8192}
plans = [sw.plan("llama-3-8b.json", **job, server=server) for server in (None, sys.argv[1])]
if {plan.step_seconds for plan in plans} != {sw.Plan.load("plan.json").step_seconds}:
    sys.exit("the command, the package and the server disagree")
PYTHON
  kill "$server"
  wait "$server"
  server=
  echo "installed and planned: $*"
}

check "$wheel"
check "git+file://$root"
