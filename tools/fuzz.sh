# ./dev fuzz: docs/fuzzing.md describes it. Sourced by ./dev, in the root of the checkout.

fuzz_usage() {
  echo "Usage: ./dev fuzz [--quick | --seconds N] [TARGET...] [-LIBFUZZER_FLAG...]"
  echo "       ./dev fuzz TARGET FILE...    Runs the target once on each file"
  echo "Targets: ${all_targets[*]}"
}

# The inputs of each target under --quick.
declare -A quick_runs=([models]=6000 [plans]=500 [problems]=3000 [measurements]=500 [texts]=5000 [requests]=3000)
all_targets=(models plans problems measurements texts requests)
quick=false seconds=600 targets=() flags=() files=()
while (($#)); do
  case $1 in
    --quick) quick=true ;;
    --seconds)
      [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "--seconds needs a whole number, from 1"
      seconds=$2
      shift
      ;;
    -h | --help) fuzz_usage && exit ;;
    -[a-z]*=*) flags+=("$1") ;;
    *)
      if [[ -n $1 && -v quick_runs[$1] ]]; then
        targets+=("$1")
      else
        file=$(cd "$OLDPWD" && readlink -e -- "$1") && [[ -f $file ]] ||
          die "'$1' is no target, flag or file"$'\n'"$(fuzz_usage)"
        files+=("$file")
      fi
      ;;
  esac
  shift
done
((${#files[@]} == 0 || ${#targets[@]} == 1)) || die "name the one target that is to read the files"
((${#targets[@]})) || targets=("${all_targets[@]}")

SHARDWRIGHT_FUZZ_ENV=$(env_prefix fuzz)
export SHARDWRIGHT_FUZZ_ENV
# bazel-bin goes on pointing at the ordinary build.
config=(--experimental_convenience_symlinks=ignore)
if $quick; then config+=(--config=fuzz_quick); else config+=(--config=fuzz); fi
bazel build "${config[@]}" //tests/fuzz:fuzzer
built=$(bazel info "${config[@]}" bazel-bin 2>/dev/null)/tests/fuzz/fuzzer

# The prebuilt libraries are not instrumented, so containers are checked by their own assertions.
export ASAN_OPTIONS=detect_container_overflow=0:handle_abort=1:handle_sigill=1:quarantine_size_mb=32
export UBSAN_OPTIONS=print_stacktrace=1
export ASAN_SYMBOLIZER_PATH=$SHARDWRIGHT_FUZZ_ENV/bin/llvm-symbolizer-22

kept=$root/.fuzz
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$kept" "$work/run/findings"
cp "$built" "$work/fuzzer"
export LC_ALL=C
grep -rl --include='*.cc' '' costmodel formats graph ops_info passes strategy | sort |
  xargs grep -ohP '(?<=[" ])(\w+:)?\w+(?=")|\b(onnx|aten|paddle|mindspore):\w+' >"$work/words"
cd "$work/run"

failed=()
# Runs the fuzzer. It fails if the fuzzer does, or leaves a finding.
fuzz() {
  local name=$1 log=$kept/$1.log status=0 TIMEFORMAT='stat::seconds: %0R, of which on a core: %0U + %0S'
  shift
  { time "$work/fuzzer" "$@" || status=$?; } >"$log" 2>&1
  if ((status == 0)) && [[ -z $(ls findings) ]]; then
    echo "$name: nothing found"
  else
    failed+=("$name")
    grep -v '^#[0-9]' "$log" | tail -n 100
    mkdir -p "$kept/findings/$name"
    find findings -type f -exec mv -t "$kept/findings/$name" {} +
    echo "$name: FAILED; see $log and $kept/findings/$name"
  fi
  sed -nE 's/^stat::(accepted|seconds|peak_rss_mb)/  \1/p' "$log"
}

fuzz seeds --seeds="$root/tests/fuzz/seeds"
for target in "${targets[@]}"; do
  own=(--target="$target" --words="$work/words" -artifact_prefix=findings/ -max_len=65536
    -rss_limit_mb=2048 -print_final_stats=1 -print_funcs=0 -reload=0)
  if ((${#files[@]})); then
    own+=(-timeout=60 "${files[@]}")
  elif $quick; then
    # A list keeps its order, and a folder need not. Only a hang runs into the timeout.
    own+=(-seed=1 -runs="${quick_runs[$target]}" -timeout=300 -report_slow_units=300 -entropic=0
      -seed_inputs="$(printf '%s\n' seeds/"$target"/* | paste -sd,)")
  else
    mkdir -p "$kept/corpus/$target"
    own+=(-max_total_time="$seconds" -timeout=60 -entropic_scale_per_exec_time=1
      "$kept/corpus/$target" "seeds/$target")
  fi
  fuzz "$target" "${own[@]}" "${flags[@]}"
done
((${#failed[@]} == 0)) || die "fuzzing failed: ${failed[*]}"
