#pragma once

#include <google/protobuf/struct.pb.h>

#include <string>

namespace shardwright::huggingface {

// A config as ModelSource holds it: JSON with sorted keys. A plan is passed around, so of the
// config's text only the words that choose a part of the model are kept, such as an activation's
// name. _capture/source.py has the same rule.
std::string PublicJson(const google::protobuf::Struct& config);

}  // namespace shardwright::huggingface
