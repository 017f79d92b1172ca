// The verbs of the command line, and the flags of each.
#include "service/flags/verb.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {
namespace {

constexpr char kModelGroup[] = "Model";

void AddSeries(Grammar& grammar, Arguments& a) {
  Verb& frontier =
      grammar.emplace_back(a, "frontier", "Search for the front of time against memory",
                           "examples/llama-3-8b.json --cluster 8xH100 --batch 32 --seq 8192");
  frontier.AddSearch(/*mesh=*/true);
  frontier.Add("--points", a.points, "N", "The most plans to show, each a search. Default: 8");
  frontier.AddOutput();
  frontier.AddRequest();

  Verb& scaling = grammar.emplace_back(
      a, "scaling", "Search for time against nodes, and the fewest that suffice",
      "examples/llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192");
  scaling.AddSearch(/*mesh=*/false);
  scaling.AddOptions<v1::ScalingRequest>();
  scaling.AddOutput();
  scaling.AddRequest();

  Verb& compare = grammar.emplace_back(
      a, "compare", "Set clusters side by side for one job: time against cost",
      "examples/llama-3-8b.json --cluster 8x8xH100 --cluster 16x8xA100-80GB@1.4 --batch 512 --seq "
      "8192 --tokens 1T --price 2.5 --deadline 30d");
  compare.AddModel();
  compare.Group("Cluster");
  compare
      .AddMany(
          "--cluster", a.clusters, "C",
          "Once for each cluster, as for `plan`. C@3.2 gives its own dollars a device-hour, in "
          "place of --price. NAME=C gives it a name")
      .Required();
  compare.AddOptions<v1::JobOptions>();
  compare.AddOptions<v1::CompareRequest>();
  compare.Group("Search").AddOptions<v1::SearchOptions>();
  compare.AddOutput();
  compare.Add("--plot", a.plot, "FILE", "Also draw cost against time, as SVG");
  compare.AddRequest();
}

void AddPlan(Grammar& grammar, Arguments& a) {
  Verb& verb =
      grammar.emplace_back(a, "plan", "Search for the fastest plan that fits",
                           "examples/llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192");
  verb.AddSearch(/*mesh=*/true);
  verb.AddOutput();
  verb.AddFlag("--progress", a.progress,
               "Write progress to standard error, as one JSON object a line");
  verb.AddRequest();
  verb.Add(
      "--cost-graph", a.cost_graph, "FILE",
      "Also write the problem that was solved, in the IOPDDL format; gzipped if FILE ends in .gz");
}

void AddSolve(Grammar& grammar, Arguments& a) {
  Verb& verb = grammar.emplace_back(a, "solve", "Solve a bare cost graph in the IOPDDL format",
                                    "examples/problem.json --time-limit 30");
  verb.Add("PROBLEM", a.problem, "", "An IOPDDL file, plain or gzipped").Required();
  verb.Group("Search").AddOptions<v1::SolveOptions>();
  verb.AddOutput();
}

void AddEvaluate(Grammar& grammar, Arguments& a) {
  Verb& verb = grammar.emplace_back(
      a, "evaluate", "Evaluate a plan or a conventional layout, even one that does not fit",
      "examples/llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192 --layout "
      "tp=8,sp=1,zero=1");
  verb.AddJob();
  verb.Group("What to evaluate (give one)");
  verb.Add(
      "--plan", a.plan, "FILE",
      "A saved plan. Its options are the defaults, but for --memory, --reserve and --nic-gbps");
  verb.Add(
      "--layout", a.layout, "SPEC",
      "Such as tp=8,pp=4,micro=1,zero=1. Degrees: dp (by default the devices left over), tp, "
      "pp, vpp and cp; ep and etp for the experts; replicate for hybrid sharding. "
      "micro: samples a micro-batch on a dp rank; or micro_batches. zero: 0 to 3. "
      "schedule: 1f1b, zero-bubble, zbv or dualpipev. recompute: none, selective, full, per-op, "
      "or any of core_attn, layernorm, mlp, moe, moe_act, mla_up_proj. overlap: none, or any of "
      "tp, dp, ep, pp. offload: none, or any of activations, optimizer, parameters. Join several "
      "with +. bucket: a size such as 25MiB. prefetch: 0 to 4 blocks ahead. sp, compile, "
      "cuda_graphs, fused_loss: 0 or 1. "
      "attention: flash or plain. cp_mode: ring or ulysses. runtime: as --runtime");
  verb.Add(
      "--from", a.from, "FILE",
      "A Megatron launch script, a DeepSpeed JSON or an Accelerate config. It gives the layout, "
      "the batch and the precision, and is never run. Other flags, and --layout, override it");
  verb.AddOptions<v1::EvaluateRequest>();
  verb.Group("Search").AddThreads();
  verb.AddOutput();
  verb.AddRequest();
}

void AddCalibrate(Grammar& grammar, Arguments& a) {
  Verb& verb = grammar.emplace_back(
      a, "calibrate", "Make a cluster file from measurements, and say how well it fits",
      "all_reduce.log topo.txt probe.json steps.csv -o cluster.json");
  verb.AddMany("FILE", a.files, "",
               "Logs of nccl-tests, the output of `nvidia-smi topo -m`, the JSON of `torchrun -m "
               "shardwright.probe`, CSV tables of measured steps, and logs of Megatron, NeMo, "
               "torchtitan, DeepSpeed or Trainer, in any order")
      .Required();
  verb.Add("--cluster", a.cluster, "C",
           "The cluster to start from, at the size that you will plan for. Default: the device and "
           "the nodes that were measured");
  verb.AddOptions<v1::CalibrateRequest>();
  verb.AddThreads();
  verb.Group("The job that wrote a trainer's log");
  verb.Add("--model", a.model, "MODEL", "What it trained");
  verb.Add("--from", a.from, "FILE", "Its script or config, if the log does not list its settings");
  verb.Add("--layout", a.layout, "SPEC", "The keys of its layout that the log does not state");
  verb.AddNamedOptions<v1::JobOptions>(
      {"batch", "batch-tokens", "seq", "dtype", "grad-dtype", "optimizer", "optimizer-state",
       "runtime", "lora", "lora-targets", "mtp", "expert-imbalance", "trust-remote-code"});
  verb.AddOutput();
  verb.AddRequest();
}

void AddExport(Grammar& grammar, Arguments& a) {
  Verb& verb = grammar.emplace_back(a, "export", "Restate a plan for another program",
                                    "plan.json --format jax");
  verb.Add("PLAN", a.plan, "", "A saved plan").Required();
  verb.Add("--format", a.format, "F",
           "jax, torch: a mesh and each parameter's sharding. paddle, mindspore: those and each "
           "operator's. mindspore-strategy: its strategy file. onnx: the model with device "
           "configurations. megatron, torchtitan, deepspeed, accelerate: that trainer's settings, "
           "or with --launcher its whole launch. schedule: every step that a runtime takes. "
           "inputs: their names, shapes and types. trace: the step, for "
           "Perfetto or chrome://tracing. dot: the graph, for Graphviz. json: the plan in its "
           "canonical form. summary: for people")
      .Required();
  verb.Add("--model", a.model, "MODEL",
           "What the plan was made for. onnx needs it, and so does the launch of a plan that holds "
           "no config");
  verb.AddNamedOptions<v1::JobOptions>({"trust-remote-code"});
  verb.Group("Launch").AddOptions<v1::LaunchOptions>();
  verb.AddOutput("Also write the export to FILE, atomically");
}

void AddInsights(Grammar& grammar, Arguments& a) {
  Verb& report = grammar.emplace_back(
      a, "report", "Draw a plan as one HTML file that needs no network", "plan.json -o plan.html");
  report.Add("PLAN", a.plan, "", "A saved plan").Required();
  report.Add("--frontier", a.frontier, "FILE", "What `frontier -o` saved, to draw too");
  report.Add("--scaling", a.scaling, "FILE", "What `scaling -o` saved, to draw too");
  report.Add("--compare", a.comparison, "FILE", "What `compare -o` saved, to draw too");
  report.AddOutput("Write the page to FILE, atomically, and not to standard output");
  report.AddRequest();

  Verb& explain =
      grammar.emplace_back(a, "explain", "Say what limits a plan, or what other layouts would cost",
                           "plan.json --op '*.down_proj.weight'");
  explain.Add("PLAN", a.plan, "", "A saved plan").Required();
  explain.Add("--op", a.op, "NAME",
              "A parameter or an operator, or a glob as for --pin: list its runner-up layouts, "
              "each from a search with that pin");
  explain.AddOptions<v1::ExplainRequest>();
  explain.AddNamedOptions<v1::SearchOptions>({"time-limit", "threads"});
  explain.Describe("--time-limit", "For each search. Default: 60");
  explain.AddOutput();
  explain.AddRequest();

  Verb& diff = grammar.emplace_back(
      a, "diff", "Say what differs between two plans, and what each change costs",
      "plan.json tp=8,sp=1,zero=1");
  diff.Add("A", a.plan, "", "A saved plan, or a layout as for `evaluate --layout`").Required();
  diff.Add("B", a.second, "", "The same. A layout is evaluated for the other's job");
  diff.Add("--layout", a.layout, "SPEC", "A layout in place of B");
  diff.AddOutput();
  diff.AddRequest();
}

void AddListings(Grammar& grammar, Arguments& a) {
  Verb& inspect = grammar.emplace_back(a, "inspect", "Say what was read from a model",
                                       "model.onnx --batch 8 --seq 512");
  inspect.AddModel();
  inspect.AddOptions<v1::JobOptions>(
      [](const FlagField& option) { return option.flag.group() == kModelGroup; });
  inspect.AddOutput();
  inspect.AddRequest();

  grammar.emplace_back(a, "ops", "List the operators and their names in each framework", "--json")
      .AddOutput();

  grammar.emplace_back(a, "devices", "List the devices that a cluster may name", "--json")
      .AddOutput();

  Verb& strategies =
      grammar.emplace_back(a, "strategies", "List one operator's strategies, tensor maps and costs",
                           "examples/mlp.json --cluster 8xH100 --op fc");
  strategies.Add("--op", a.op, "NAME", "The operator's name").Required();
  strategies.AddOptions<v1::ListStrategiesRequest>();
  strategies.AddJob();
  strategies.AddOutput();
}

void AddOperator(Grammar& grammar, Arguments& a) {
  Verb& verb = grammar.emplace_back(
      a, "operator", "Say what follows from one strategy of one operator, and its cost",
      "MatMul --input 64x128 --input 128x256 --strategy '((2,2),(2,1))' --cluster 8xH100");
  verb.Add("TYPE", a.op, "", "Our name for the operator, or any framework's").Required();
  verb.Group("Operator");
  verb.AddMany("--input", a.inputs, "SHAPE[:TYPE]",
               "One for each input, such as 64x128, 64:i64 or scalar. The default type is f32");
  verb.AddMany("--attr", a.attrs, "NAME=VALUE",
               "An attribute: a number, a list such as 0,-1, true, false or text. May be repeated");
  verb.Add("--outputs", a.outputs, "N",
           "How many results it has. Default: 1, or for a gradient all");
  verb.Add("--strategy", a.strategy, "SLICES",
           "For each input, the number of equal slices of each dimension. Default: no split");
  verb.AddOptions<v1::DescribeOperatorRequest>();
  verb.AddCluster();
  verb.AddNamedOptions<v1::JobOptions>({"dtype", "inference", "nic-gbps", "runtime"});
  verb.Describe("--dtype", "Replaces the inputs' floating-point types: bf16, f16, f32 or f64");
  verb.AddOutput();
  verb.AddRequest();
}

void AddServe(Grammar& grammar, Arguments& a) {
  grammar.emplace_back(a, "protoset", "Print the service's protos, as a binary FileDescriptorSet",
                       "> shardwright.protoset");

  Verb& verb = grammar.emplace_back(a, "serve", "Run the gRPC server until SIGTERM or Ctrl-C",
                                    "--listen 127.0.0.1:50051");
  verb.Add("--listen", a.listen, "HOST:PORT", "Default: 127.0.0.1:50051. Port 0 takes a free one");
  verb.Add("--health-listen", a.health_listen, "HOST:PORT",
           "Also answer gRPC health checks here, without TLS");
  verb.Add("--metrics-listen", a.metrics_listen, "HOST:PORT", "Serve Prometheus' /metrics here");
  verb.Add("--drain-delay", a.drain_delay, "SECONDS",
           "After SIGTERM, keep taking calls this long while not ready. Default: 0");
  verb.AddLogging();
  verb.Group("Security (each file is read again when it changes)");
  verb.Add("--tls-cert", a.tls_cert, "FILE", "The server's certificate chain, as PEM");
  verb.Add("--tls-key", a.tls_key, "FILE", "Its private key");
  verb.Add("--tls-client-ca", a.tls_client_ca, "FILE",
           "Demand a client certificate from one of these authorities");
  verb.Add("--token-file", a.token_file, "FILE", "Demand one of these bearer tokens, one a line");
  verb.AddFlag("--allow-unauthenticated", a.allow_unauthenticated,
               "Listen beyond loopback with neither tokens nor client certificates");
  verb.Group("Capacity");
  verb.AddThreads();
  verb.Add("--max-memory", a.max_memory, "SIZE",
           "For the server and its calls together. Default: the cgroup's limit, or the machine's");
  verb.Add("--max-calls", a.max_calls, "N",
           "That run at once. Default: one a core, and fewer if each would have under 1GiB");
  verb.Add("--max-queue", a.max_queue, "N",
           "Distinct calls that may wait. Default: 8 for each that may run");
  verb.Add("--max-cache", a.max_cache, "SIZE",
           "For results; 0 keeps none. Default: a sixteenth of the memory, up to 256MiB");
  verb.Add("--max-message", a.max_message, "SIZE",
           "The largest request or response. Default: 256MiB");
}

void AddBatch(Grammar& grammar, Arguments& a) {
  Verb& verb = grammar.emplace_back(
      a, "batch", "Run many searches, and on a rerun only those missing or changed",
      "examples/jobs.jsonl --out plans");
  verb.Add("JOBS", a.jobs, "",
           "JSON lines or CSV: a name and the flags of `plan` for each job. A job may have a "
           "`layout` or `from` to evaluate, and an `export`")
      .Required();
  verb.Add("--out", a.out, "DIR", "Gets NAME.plan.json and any export for each job").Required();
  verb.Add("--shard", a.shard, "I/N", "Take only share I of N, counted from 0");
  verb.Add("--parallel", a.parallel, "N", "Jobs at once. Default: one for each thread");
  verb.AddThreads();
  verb.Add("--max-memory", a.max_memory, "SIZE",
           "For the batch and its jobs together. Default: the cgroup's limit, or the machine's");
  verb.Group(kOutputGroup);
  verb.Add("--summary", a.summary, "FILE", "Also write the summary table as CSV");
  verb.AddFlag("--json", a.json, "Print one JSON document in place of the summary");
  verb.AddServer();
}

void AddAssistance(Grammar& grammar, Arguments& a) {
  grammar.emplace_back(a, "help", "Print the verbs, or the flags of one", "plan")
      .Add("VERB", a.second, "", "Any verb");
  grammar
      .emplace_back(a, "completion", "Print a script that completes commands in a shell",
                    "bash > ~/.local/share/bash-completion/completions/shardwright")
      .Add("SHELL", a.format, "", "bash, zsh or fish")
      .Required();
  grammar.emplace_back(a, "version", "Print the version", "");

  grammar.emplace_back(a, "list-flags", "", "");
  grammar.emplace_back(a, "read-sizes", "", "")
      .AddNamedOptions<v1::JobOptions>({"batch", "seq", "batch-tokens"});
}

}  // namespace

Grammar DefineVerbs(Arguments& arguments) {
  Grammar grammar;
  AddPlan(grammar, arguments);
  AddEvaluate(grammar, arguments);
  AddSeries(grammar, arguments);
  AddCalibrate(grammar, arguments);
  AddExport(grammar, arguments);
  AddInsights(grammar, arguments);
  AddListings(grammar, arguments);
  AddOperator(grammar, arguments);
  AddSolve(grammar, arguments);
  AddBatch(grammar, arguments);
  AddServe(grammar, arguments);
  AddAssistance(grammar, arguments);
  return grammar;
}

}  // namespace shardwright
