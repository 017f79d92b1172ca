#!/usr/bin/env bash
# Installs the wheel, and then the last commit by its git URL, each in a clean virtual environment
# outside the checkout. Both must plan Llama 3 8B, as a command and from Python, and train a model.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server"; rm -rf "$work"' EXIT
python=$("$root/dev" python -c 'import sys; print(sys.executable)')
version=$("$root/dev" python -c 'import shardwright; print(shardwright.__version__)')
"$root/dev" package
wheel=$(ls "$root/dist/shardwright-$version"-*.whl)
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
bytecode=$("$root/dev" python -c 'import sys; print(sys.pycache_prefix)')
cp "$root"/examples/{llama-3-8b.json,train_llama.py} "$work"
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
  # Planning needed no PyTorch. Training borrows that of ./dev python, which lacks our package.
  PYTHONPATH=$libraries PYTHONPYCACHEPREFIX=$bytecode venv/bin/python -m torch.distributed.run \
    --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train_llama.py --compare >losses.txt
  awk '/unsharded/ { ++steps; wrong += ($4 - $6) ^ 2 > 1e-6 } END { exit wrong || steps != 20 }' losses.txt
  echo "installed, planned and trained: $*"
}

check "$wheel"
check "git+file://$root"
