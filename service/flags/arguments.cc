#include "service/flags/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "formats/proto/flags.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {
namespace {

constexpr char kModelGroup[] = "Model";
constexpr char kOutputGroup[] = "Output";

class Verb {
 public:
  Verb(CLI::App& app, Arguments& arguments, const std::string& name, const std::string& summary,
       const std::string& example)
      : verb_(app.add_subcommand(name, summary)), arguments_(arguments) {
    verb_->footer("Example:\n  shardwright " + name + " " + example);
    verb_->callback([&arguments, name] { arguments.verb = name; });
  }

  Verb& Group(std::string group) {
    group_ = std::move(group);
    return *this;
  }

  template <typename Target>
  CLI::Option* Add(const std::string& name, Target& target, const std::string& value,
                   const std::string& help) {
    CLI::Option* option = verb_->add_option_function<std::string>(
        name, [&target](const std::string& text) { target = Target{text}; }, help);
    return option->type_name(value)->group(group_);
  }

  CLI::Option* AddMany(const std::string& name, std::vector<std::string>& target,
                       const std::string& value, const std::string& help) {
    CLI::Option* option = verb_->add_option(name, target, help);
    return option->type_name(value)->allow_extra_args(false)->group(group_);
  }

  // The flags that a message's fields define: all, or those that `wanted` accepts.
  template <typename Message>
  void AddOptions(const std::function<bool(const FlagField&)>& wanted = nullptr) {
    for (const FlagField& option : FlagFields(*Message::descriptor())) {
      if (wanted && !wanted(option)) continue;
      std::vector<std::string>& values = arguments_.options[option.name];
      const std::string name = "--" + option.name;
      const std::string& help = option.flag.help();
      CLI::Option* added = nullptr;
      if (option.is_switch) {
        added = verb_->add_flag_callback(name, [&values] { values = {""}; }, help);
      } else if (option.repeatable) {
        added = AddMany(name, values, option.flag.metavar(), help);
      } else {
        added = Add(name, values, option.flag.metavar(), help);
      }
      added->group(option.flag.group().empty() ? group_ : option.flag.group());
    }
  }

  template <typename Message>
  void AddNamedOptions(const std::vector<std::string>& names) {
    AddOptions<Message>(
        [&](const FlagField& option) { return std::ranges::count(names, option.name) > 0; });
  }

  void Describe(const std::string& name, const std::string& help) {
    verb_->get_option(name)->description(help);
  }

  void AddFiles(const std::string& help) {
    verb_->add_option("FILE", arguments_.files, help)->type_name("")->required();
  }

  void AddModel() {
    Add("MODEL", arguments_.model, "",
        "A name on the Hugging Face hub (owner/name or owner/name@revision), a config.json or its "
        "folder, a graph (JSON or binary), an ONNX file, a Paddle program, or MindIR")
        ->required();
  }

  void AddCluster() {
    Group("Cluster");
    Add("--cluster", arguments_.cluster, "C",
        "A cluster file (ours or Paddle's), NODESxPER_NODExDEVICE or PER_NODExDEVICE, such as "
        "32x8xH100; join kinds of node with +. 'local' is this machine, or its Slurm allocation. "
        "Devices: V100-16GB, V100-32GB, A100-40GB, "
        "A100-80GB, H100, H100-96GB, H200, "
        "B200, "
        "B300, GB200, GB300, L4, L40S, RTX4090, RTX5090, MI300X, TPU-v4, TPU-v5p, Ascend-910B")
        ->required();
  }

  void AddJob() {
    AddModel();
    AddCluster();
    AddOptions<v1::JobOptions>();
  }

  void AddSearch(bool mesh) {
    AddJob();
    Group("Search").AddOptions<v1::SearchOptions>(
        [&](const FlagField& option) { return mesh || option.name != "mesh"; });
  }

  void AddFlag(const std::string& name, bool& target, const std::string& help) {
    verb_->add_flag(name, target, help)->group(group_);
  }

  void AddThreads() { AddNamedOptions<v1::SearchOptions>({"threads"}); }

  void AddLogging() {
    AddFlag("-v,--verbose", arguments_.verbose, "Log what the search does, to standard error");
  }

  void AddRequest() {
    Add("--request", arguments_.request, "FILE",
        "Only write the gRPC request to FILE, as binary protobuf, for a client of your own");
  }

  void AddOutput(const std::string& help = "Also write the JSON to FILE, atomically") {
    Group(kOutputGroup);
    AddFlag("--json", arguments_.json, "Print one JSON document in place of the summary");
    Add("-o,--output", arguments_.output, "FILE", help);
    AddLogging();
    AddServer();
    Group(kOutputGroup);
  }

  void AddServer() {
    Group("Server");
    Add("--server", arguments_.server, "HOST:PORT",
        "Have a server do the work. Give replicas with commas between them");
    Add("--timeout", arguments_.timeout, "SECONDS",
        "For the call with its retries; a search returns its best just before. Default: 300 more "
        "than the time limit");
    Add("--retries", arguments_.retries, "N",
        "If no server can be reached. A busy one is asked again until the timeout, unless this is "
        "0. Default: 4");
    AddFlag("--tls", arguments_.tls, "Use TLS. Any other --tls flag implies it");
    Add("--tls-ca", arguments_.tls_ca, "FILE", "The authorities to trust. Default: the system's");
    Add("--tls-cert", arguments_.tls_cert, "FILE", "Your certificate, for mutual TLS");
    Add("--tls-key", arguments_.tls_key, "FILE", "Its private key");
    Add("--tls-server-name", arguments_.tls_server_name, "NAME",
        "The name in the server's certificate. Default: the host");
    Add("--token-file", arguments_.token_file, "FILE", "Send its first token as a bearer token");
    AddFlag("--allow-plaintext-token", arguments_.allow_plaintext_token,
            "Send it beyond loopback even without TLS");
  }

 private:
  CLI::App* verb_;
  Arguments& arguments_;
  std::string group_ = "OPTIONS";
};

void AddSeries(CLI::App& app, Arguments& a) {
  Verb frontier(app, a, "frontier", "Search for the front of time against memory",
                "examples/llama-3-8b.json --cluster 8xH100 --batch 32 --seq 8192");
  frontier.AddSearch(/*mesh=*/true);
  frontier.Add("--points", a.points, "N", "The most plans to show, each a search. Default: 8");
  frontier.AddOutput();
  frontier.AddRequest();

  Verb scaling(app, a, "scaling", "Search for time against nodes, and the fewest that suffice",
               "examples/llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192");
  scaling.AddSearch(/*mesh=*/false);
  scaling.AddOptions<v1::ScalingRequest>();
  scaling.AddOutput();
  scaling.AddRequest();
}

void AddPlan(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "plan", "Search for the fastest plan that fits",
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

void AddSolve(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "solve", "Solve a bare cost graph in the IOPDDL format",
            "examples/problem.json --time-limit 30");
  verb.Add("PROBLEM", a.problem, "", "An IOPDDL file, plain or gzipped")->required();
  verb.Group("Search").AddOptions<v1::SolveOptions>();
  verb.AddOutput();
}

void AddEvaluate(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "evaluate",
            "Evaluate a plan or a conventional layout, even one that does not fit",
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
  verb.AddOptions<v1::EvaluateRequest>();
  verb.Group("Search").AddThreads();
  verb.AddOutput();
  verb.AddRequest();
}

void AddCalibrate(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "calibrate", "Make a cluster file from measurements, and say how well it fits",
            "all_reduce.log topo.txt probe.json steps.csv -o cluster.json");
  verb.AddFiles(
      "Logs of nccl-tests, the output of `nvidia-smi topo -m`, the JSON of `torchrun -m "
      "shardwright.probe`, and CSV tables of measured steps, in any order");
  verb.Add("--cluster", a.cluster, "C",
           "The cluster to start from, at the size that you will plan for. Default: the device and "
           "the nodes that were measured");
  verb.AddOptions<v1::CalibrateRequest>();
  verb.AddNamedOptions<v1::JobOptions>({"trust-remote-code"});
  verb.AddThreads();
  verb.AddOutput();
  verb.AddRequest();
}

void AddExport(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "export", "Restate a plan for another program", "plan.json --format jax");
  verb.Add("PLAN", a.plan, "", "A saved plan")->required();
  verb.Add("--format", a.format, "F",
           "jax, torch: a mesh and each parameter's sharding. paddle, mindspore: those and each "
           "operator's. mindspore-strategy: its strategy file. onnx: the model with device "
           "configurations. megatron, torchtitan: that framework's settings for the best "
           "conventional layout. schedule: every step that a runtime takes. inputs: their names, "
           "shapes and types. trace: the step, for "
           "Perfetto or chrome://tracing. dot: the graph, for Graphviz. json: the plan in its "
           "canonical form. summary: for people")
      ->required();
  verb.Add("--model", a.model, "MODEL", "What the plan was made for; onnx needs it");
  verb.AddNamedOptions<v1::JobOptions>({"trust-remote-code"});
  verb.AddOutput("Also write the export to FILE, atomically");
}

void AddInsights(CLI::App& app, Arguments& a) {
  Verb report(app, a, "report", "Draw a plan as one HTML file that needs no network",
              "plan.json -o plan.html");
  report.Add("PLAN", a.plan, "", "A saved plan")->required();
  report.Add("--frontier", a.frontier, "FILE", "What `frontier -o` saved, to draw too");
  report.Add("--scaling", a.scaling, "FILE", "What `scaling -o` saved, to draw too");
  report.AddOutput("Write the page to FILE, atomically, and not to standard output");
  report.AddRequest();

  Verb explain(app, a, "explain", "Say what limits a plan, or what other layouts would cost",
               "plan.json --op '*.down_proj.weight'");
  explain.Add("PLAN", a.plan, "", "A saved plan")->required();
  explain.Add("--op", a.op, "NAME",
              "A parameter or an operator, or a glob as for --pin: list its runner-up layouts, "
              "each from a search with that pin");
  explain.AddOptions<v1::ExplainRequest>();
  explain.AddNamedOptions<v1::SearchOptions>({"time-limit", "threads"});
  explain.Describe("--time-limit", "For each search. Default: 60");
  explain.AddOutput();
  explain.AddRequest();

  Verb diff(app, a, "diff", "Say what differs between two plans, and what each change costs",
            "plan.json tp=8,sp=1,zero=1");
  diff.Add("A", a.plan, "", "A saved plan, or a layout as for `evaluate --layout`")->required();
  diff.Add("B", a.second, "", "The same. A layout is evaluated for the other's job");
  diff.Add("--layout", a.layout, "SPEC", "A layout in place of B");
  diff.AddOutput();
  diff.AddRequest();
}

void AddListings(CLI::App& app, Arguments& a) {
  Verb inspect(app, a, "inspect", "Say what was read from a model",
               "model.onnx --batch 8 --seq 512");
  inspect.AddModel();
  inspect.AddOptions<v1::JobOptions>(
      [](const FlagField& option) { return option.flag.group() == kModelGroup; });
  inspect.AddOutput();
  inspect.AddRequest();

  Verb(app, a, "ops", "List the operators and their names in each framework", "--json").AddOutput();

  Verb strategies(app, a, "strategies", "List one operator's strategies, tensor maps and costs",
                  "examples/mlp.json --cluster 8xH100 --op fc");
  strategies.Add("--op", a.op, "NAME", "The operator's name")->required();
  strategies.AddOptions<v1::ListStrategiesRequest>();
  strategies.AddJob();
  strategies.AddOutput();
}

void AddOperator(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "operator", "Say what follows from one strategy of one operator, and its cost",
            "MatMul --input 64x128 --input 128x256 --strategy '((2,2),(2,1))' --cluster 8xH100");
  verb.Add("TYPE", a.op, "", "Our name for the operator, or any framework's")->required();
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

void AddServe(CLI::App& app, Arguments& a) {
  const Verb protoset(app, a, "protoset",
                      "Print the service's protos, as a binary FileDescriptorSet",
                      "> shardwright.protoset");

  Verb verb(app, a, "serve", "Run the gRPC server until SIGTERM or Ctrl-C",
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

void AddBatch(CLI::App& app, Arguments& a) {
  Verb verb(app, a, "batch", "Run many searches, and on a rerun only those missing or changed",
            "examples/jobs.jsonl --out plans");
  verb.Add("JOBS", a.jobs, "", "JSON lines or CSV: a name and the flags of `plan` for each job")
      ->required();
  verb.Add("--out", a.out, "DIR", "Gets NAME.plan.json for each job")->required();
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

// What the Python package takes as keywords: a line for each verb and flag, but for those of
// output.
void ListFlags(const CLI::App& app) {
  for (const CLI::App* verb : app.get_subcommands(nullptr)) {
    for (const CLI::Option* option : verb->get_options()) {
      if (option->get_positional() || option == verb->get_help_ptr() ||
          option->get_group() == kOutputGroup) {
        continue;
      }
      const int most = option->get_expected_max();
      const char* kind = most == 1 ? "value" : "repeatable";
      std::cout << verb->get_name() << " " << option->get_single_name() << " "
                << (most == 0 ? "switch" : kind) << "\n";
    }
  }
}

std::string UsageHint(const CLI::App& app) {
  if (const std::vector<CLI::App*> given = app.get_subcommands(); !given.empty()) {
    return "See `shardwright " + given[0]->get_name() + " --help`.";
  }
  std::vector<std::string> verbs;
  for (const CLI::App* verb : app.get_subcommands(nullptr)) {
    if (!verb->get_group().empty()) verbs.push_back(verb->get_name());
  }
  return "The verbs are " + absl::StrJoin(verbs, ", ") + "; see `shardwright --help`.";
}

}  // namespace

Arguments::Text Arguments::Option(const std::string& name) const {
  const auto found = options.find(name);
  return found == options.end() || found->second.empty() ? Text() : found->second[0];
}

std::variant<Arguments, ExitCode> ParseArguments(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Shardwright finds the fastest way to shard a model over a cluster.", "shardwright");
  app.get_formatter()->enable_footer_formatting(false);
  app.footer(
      "`shardwright VERB --help` lists a verb's flags.\n\nExit codes: 0 done, 1 internal error, 2 "
      "bad input or usage, 3 no plan fits,\n4 the server could not be reached or refused the "
      "call.");
  app.require_subcommand(0, 1);
  AddPlan(app, arguments);
  AddEvaluate(app, arguments);
  AddSeries(app, arguments);
  AddCalibrate(app, arguments);
  AddExport(app, arguments);
  AddInsights(app, arguments);
  AddListings(app, arguments);
  AddOperator(app, arguments);
  AddSolve(app, arguments);
  AddBatch(app, arguments);
  AddServe(app, arguments);
  const CLI::App* list_flags = app.add_subcommand("list-flags")->group("");  // Hidden.
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return kExitDone;
  } catch (const CLI::ParseError& error) {
    std::cerr << "error: " << Printable(error.what()) << "\n" << UsageHint(app) << "\n";
    return kExitBadInput;
  }
  if (list_flags->parsed()) {
    ListFlags(app);
    return kExitDone;
  }
  if (!arguments.verb.empty()) return arguments;
  std::cerr << app.help();
  return kExitBadInput;
}

}  // namespace shardwright
