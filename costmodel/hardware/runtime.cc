#include "costmodel/hardware/runtime.h"

namespace shardwright {

Runtime Runtime::ForInference() const {
  Runtime runtime = *this;
  runtime.pass_seconds = 0;
  runtime.matmul_factor = 1;
  runtime.memory_factor = runtime.attention_factor = runtime.communication_factor = 1;
  runtime.sustained = false;
  return runtime;
}

}  // namespace shardwright
