// Fills a request's fields from their flags. See flag.proto.
#pragma once

#include "absl/status/status.h"
#include "service/flags/arguments.h"

namespace google::protobuf {
class Message;
}

namespace shardwright {

// Of the message's own fields, and not those of the messages in it. An error names the flag.
absl::Status ReadOptions(const Arguments& arguments, google::protobuf::Message& message);

}  // namespace shardwright
