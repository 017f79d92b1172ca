"""`evaluate --from` follows a shell script as bash would, and runs none of it."""

import subprocess

import pytest
from trainer_files import CLUSTER, FLAGS, MODEL, Reader, has

TP = "--tensor-model-parallel-size"
RUN = f"torchrun pretrain_gpt.py {FLAGS}"


@pytest.fixture
def read(cli, write):
    return Reader(cli, write)


# Each launches with tp=4.
SCRIPTS = [
    f"{RUN} {TP} 2 {TP}=4",
    f'export A=2 B="2"  # A=8\nT=$(( (A + $B) * 2 / 2 ))\n{RUN} \\\n  {TP} "${{T}}"',
    f': "${{A:=2}}"\nB=${{NOT_SET:-${{1:-2}}}}\nlet T=A*B\n{RUN} {TP} $T',
    f"T=1; T=$[T<<1]; ((T *= 2)); ((T > 3)) && {RUN} {TP} $((T > 9 ? 1 : T))",
    f'A=(\n  {TP} 2 # \' )\n  # {TP} 8\n)\nA+=({TP} "4")\nB=("${{A[@]}}")\n{RUN} "${{B[@]}}"',
    f'A=("{TP} 4" --lr 1)\n{RUN} ${{A[*]}} `# {TP} 8` --seed 1',
    f'A=" \\\n  {TP} 2 \\\n"\nA="$A {TP} 8"\nA+=\' {TP} 4\'\n{RUN} $A 2>&1 | cat',
    f'S=7B\nif [ $S = 1B ]; then T=1\nelif [[ "$S" == 7* && 2 -gt 1 ]]; then T=4\nelse T=8; fi\n'
    f"{RUN} {TP} $T",
    f"S=big\ncase ${{S^^}} in\n  SMALL) T=1 ;;\n  B*|HUGE) T=4 ;;\n  *) exit 1\nesac\n"
    f"{RUN} {TP} $T",
    f'if [ -z "$T" ]; then T=4; fi\n[ -z "$U" ] && U=1\n{RUN} {TP} $((T * U))',
    f'T=2\ngo() {{ local T=$1; shift; {RUN} {TP} $T "$@"; }}\ngo 4 --lr 1',
    f"T=4\nwhile [ $# -gt 0 ]; do T=$1; shift; done\n(T=8)\nT=2 true\n{RUN} {TP} $T",
    f"T=0\nfor i in 1 3; do T=$((T + i)); done\n{RUN} {TP} $T",
    f'C="{RUN} {TP} 4"\necho $C {TP} 8 >log\nsrun -l bash -c "$C --node-rank \\$SLURM_PROCID"',
    f'C="{RUN}"\neval "$C {TP} \'4\'"',
    f"srun bash -c 'torchrun \"$@\"' bash pretrain_gpt.py {FLAGS} {TP} 4",
    f"T=4\nbash <<EOF\n{RUN} \\\\\n  {TP} $T\nEOF",
    f"cat >inner.sh <<'EOF'\n{RUN} {TP} $1\nEOF\nbash inner.sh 4",
    f"A=$(cat <<EOF\n{TP} $(expr 2 \\* 2)\nEOF\n)\n{RUN} $A",
    f"read -r -d '' A <<EOF\n{TP} 4\nEOF\n{RUN} $A",
    f"declare -A T=([a]=2 [b]=4); K=b; N=tp4.x; N=${{N%.*}}\n"
    f"{RUN} {TP} $((${{T[$K]}} * 4 / ${{N#tp}}))",
    f": <<'OLD'\n{RUN} {TP} 8\nOLD\n{RUN} {TP} 4\nexit 0\n{RUN} {TP} 2",
    f'A="{TP} 4"\nif [ -n "$KEY" ]; then A="$A --wandb-project $KEY"; fi\n'
    f"if [ -d x ]; then {RUN} $A --load x; else {RUN} $A --save $(pwd); fi",
    f'A="{TP} 2 --lr 2"\n{RUN} ${{A/2/4}}',
    f"T=2; put() {{ local -n to=$1; to=$2; }}; put T 4; to=8\n{RUN} {TP} $T",
    f'A=({TP} 2); declare -n R=A; R+=({TP} 4); unset -n R; R=1\n{RUN} "${{A[@]}}"',
    f"A=1; B=1; declare -n R; for R in A B; do R=2; done\n{RUN} {TP} $((A * B))",
    f"T=2; U=1; f() {{ declare T=8; declare -g U=2; }}; f\n{RUN} {TP} $((T * U))",
    f"case a in a) T=1 ;& b) T=$((T * 2)) ;;& c) T=8 ;; *) T=$((T * 2)) ;; a) T=8; esac\n"
    f"{RUN} {TP} $T",
    f"T=4; T=2 & true && T=8 &\nT=1 | T=2\n{RUN} {TP} $T &\nwait",
    f'source "$(dirname "$0")/sizes.sh"\n{RUN} {TP} $SOURCED',
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_reads_what_bash_would_pass(read, write, tmp_path, script):
    write("SOURCED=4\n", "sizes.sh")
    has(read(script), "tp=4,dp=2,micro=1,batch=32,seq=1024")
    mocks = 'torchrun() { echo "$@"; }; srun() { [ "$1" = -l ] && shift; "$@"; }'
    shell = ["bash", "-c", f"{mocks}; export -f torchrun srun; bash ./job"]
    passed = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True).stdout
    assert passed.replace("=", " ").split(TP)[-1].split()[0] == "4"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_it_reads_a_script_as_editors_save_it(read, encoding):
    script = f'#!/bin/bash\n# Größe\nA="\n  --tensor_model_parallel_size 4\n  # {TP} 2\n"\n'
    script += f"{RUN} \\ \n $A\n"
    has(read(script.replace("\n", "\r\n").encode(encoding)), "tp=4")


def test_a_file_may_hold_only_flags(read):
    has(read(f"ARGS=(\n{FLAGS}\n{TP} 4\n)\n"), "tp=4")
    has(read(f"{FLAGS}\n{TP} 4\n"), "tp=4")


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("T=$(python size.py)", "a command's output"),
        ("T=$(($(nproc) / 2))", "a command's output"),
        ("T=$1", "$1, an argument of the script"),
        ("T=$SIZE", "$SIZE, which the script does not set"),
        ("if [ -f big ]; then T=4; else T=2; fi", "a condition"),
        ("T=2; case $1 in big) T=4;; esac", "a condition"),
        ("T=$((4 / 0))", "arithmetic"),
        ("T=2; declare -n R=$1; R=4", "a reference to an unknown variable"),
    ],
)
def test_an_unknown_value_that_matters_is_an_error(read, start, cause):
    script = f"#!/bin/bash\n{start}\n{RUN} {TP} $T"
    error = read.error(script)
    assert f"job: line 2: {TP} depends on {cause}" in error
    assert "--layout with the key tp" in error
    has(read(script, "--layout tp=4"), "tp=4")
    has(read(script.replace(TP, "--seed")), "tp=1")


def test_a_switch_or_a_launch_that_is_in_doubt_is_an_error(read):
    switch = f"[ $FAST = 1 ] && A=--sequence-parallel\n{RUN} {TP} 2 $A"
    assert "line 1: --sequence-parallel depends on a condition" in read.error(switch)
    assert "which launch is meant" in read.error(f"for T in 2 4; do {RUN} {TP} $T; done")
    assert "line 3 starts with a flag" in read.error(f"{RUN} \\\n # --lr 1 \\\n {TP} 2")
    has(read(f"{RUN} {TP} 2\n  --wandb-project old"), "tp=2")
    assert "no flags are taken from $MORE_ARGS" in read.warnings(f"{RUN} --lr 1 $MORE_ARGS")


def test_a_sourced_file_that_is_missing_is_a_warning(read):
    warnings = read.warnings(f"source venv/bin/activate\n. no/sizes.sh\n{RUN} {TP} ${{T:-2}}")
    assert "line 2: the file that it sources was not found" in warnings
    assert "line 1" not in warnings


def test_nothing_runs_and_nothing_else_of_the_script_is_kept(cli, read, write, tmp_path):
    made, secret = tmp_path / "made", "hf_0123456789abcdef"
    script = (
        f"export HF_TOKEN={secret}\ntouch {made}\nX=$(touch {made}; echo {secret})\n"
        f"echo a >{made}\n{RUN} --token {secret} --data-path `touch {made}` $(login {secret})"
    )
    request = tmp_path / "request"
    cli.run(
        "evaluate", write(MODEL), CLUSTER, "--from", write(script, "a.sh"), "--request", request
    )
    texts = [request.read_bytes(), read(script), read.error(f"{script} {TP} $X")]
    texts.append(read.error(f'A="{secret}\n{RUN}'))
    assert secret not in str(texts)
    assert "line 1: a quotation mark here is never closed" in texts[-1]
    assert not made.exists()


@pytest.mark.parametrize(
    "script",
    [
        "f() { f; f; }; f",
        "A=x; while true; do A=$A$A; done",
        "A=A; B=$((A))",
        "source job",
        "echo " + "$(" * 1000,
        "A=" + "${B:-" * 1000,
    ],
    ids=lambda script: script[:20],
)
def test_a_script_without_an_end_is_refused(read, script):
    assert "nest" in read.error(f"{script}\n{RUN}")
