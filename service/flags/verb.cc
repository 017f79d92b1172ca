#include "service/flags/verb.h"

#include "absl/strings/str_join.h"
#include "service/flags/choices.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

Verb& Verb::Group(std::string group) {
  group_ = std::move(group);
  return *this;
}

VerbFlag& Verb::Append(VerbFlag flag) {
  flag.group = group_;
  return flags.emplace_back(std::move(flag));
}

VerbFlag& Verb::Add(std::string names, std::string& target, std::string metavar, std::string help) {
  return Append({.names = std::move(names),
                 .metavar = std::move(metavar),
                 .help = std::move(help),
                 .take = [&target](const std::string& text) { target = text; }});
}

VerbFlag& Verb::Add(std::string names, Arguments::Text& target, std::string metavar,
                    std::string help) {
  return Append({.names = std::move(names),
                 .metavar = std::move(metavar),
                 .help = std::move(help),
                 .take = [&target](const std::string& text) { target = text; }});
}

VerbFlag& Verb::AddMany(std::string names, std::vector<std::string>& target, std::string metavar,
                        std::string help) {
  return Append({.names = std::move(names),
                 .kind = VerbFlag::kRepeatable,
                 .metavar = std::move(metavar),
                 .help = std::move(help),
                 .take = [&target](const std::string& text) { target.push_back(text); }});
}

void Verb::AddFlag(std::string names, bool& target, std::string help) {
  Append({.names = std::move(names),
          .kind = VerbFlag::kSwitch,
          .help = std::move(help),
          .take = [&target](const std::string& /*text*/) { target = true; }});
}

void Verb::AddOption(const FlagField& option) {
  VerbFlag& flag = AddMany("--" + option.name, arguments_.options[option.name],
                           option.flag.metavar(), option.flag.help());
  // The values of a list are joined.
  if (!option.repeatable && option.flag.syntax() != v1::Flag::SYNTAX_LIST) {
    flag.kind = option.is_switch ? VerbFlag::kSwitch : VerbFlag::kValue;
  }
  if (!option.flag.group().empty()) flag.group = option.flag.group();
}

void Verb::Describe(const std::string& names, std::string help) {
  std::ranges::find(flags, names, &VerbFlag::names)->help = std::move(help);
}

void Verb::AddModel() {
  Add("MODEL", arguments_.model, "",
      "A name on the Hugging Face hub (owner/name or owner/name@revision), a config.json or its "
      "folder, a graph (JSON or binary), an ONNX file, a Paddle program, or MindIR")
      .Required();
}

void Verb::AddCluster() {
  Group("Cluster");
  Add("--cluster", arguments_.cluster, "C",
      "A cluster file (ours or Paddle's), NODESxPER_NODExDEVICE or PER_NODExDEVICE, such as "
      "32x8xH100; join kinds of node with +. 'local' is this machine, or its Slurm allocation. "
      "`shardwright devices` describes " +
          absl::StrJoin(DeviceNames(), ", "))
      .Required();
}

void Verb::AddJob() {
  AddModel();
  AddCluster();
  AddOptions<v1::JobOptions>();
}

void Verb::AddSearch(bool mesh) {
  AddJob();
  Group("Search").AddOptions<v1::SearchOptions>(
      [&](const FlagField& option) { return mesh || option.name != "mesh"; });
}

void Verb::AddThreads() { AddNamedOptions<v1::SearchOptions>({"threads"}); }

void Verb::AddLogging() {
  AddFlag("-v,--verbose", arguments_.verbose, "Log what the search does, to standard error");
}

void Verb::AddRequest() {
  Add("--request", arguments_.request, "FILE",
      "Only write the gRPC request to FILE, as binary protobuf, for a client of your own");
}

void Verb::AddOutput(std::string help) {
  Group(kOutputGroup);
  AddFlag("--json", arguments_.json, "Print one JSON document in place of the summary");
  Add("-o,--output", arguments_.output, "FILE", std::move(help));
  AddLogging();
  AddServer();
  Group(kOutputGroup);
}

void Verb::AddServer() {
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

}  // namespace shardwright
