// The command line's grammar and help. Values stay text here: options.h and cli/requests.h give
// them meaning.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace shardwright {

enum ExitCode : uint8_t {
  kExitDone = 0,
  kExitInternal = 1,
  kExitBadInput = 2,
  kExitNoFit = 3,
  kExitServer = 4,
};

struct Arguments {
  using Text = std::optional<std::string>;

  // The value of one of `options` that is not repeatable.
  Text Option(const std::string& name) const;

  // The flags that the protos define, by name, as in "time-limit". One that is absent has no
  // values.
  std::map<std::string, std::vector<std::string>> options;
  std::string verb, model, cluster, op, problem, format;
  std::vector<std::string> files, inputs, attrs, clusters;
  Text cost_graph, points, strategy, outputs;
  Text plan, layout, from, second, frontier, scaling, comparison;
  Text output, request, plot;
  Text server, timeout, retries;
  Text tls_ca, tls_cert, tls_key, tls_server_name, token_file;
  bool tls = false, allow_plaintext_token = false;
  std::string jobs, out;
  Text shard, parallel, summary;
  bool json = false;
  bool progress = false;
  bool verbose = false;
  std::string listen = "127.0.0.1:50051";
  Text health_listen, metrics_listen, tls_client_ca;
  bool allow_unauthenticated = false;
  Text max_message, max_memory, max_calls, max_queue, max_cache, drain_delay;
};

// An exit code if there is nothing left to do: help or a usage error has been printed.
std::variant<Arguments, ExitCode> ParseArguments(int argc, char** argv);

}  // namespace shardwright
