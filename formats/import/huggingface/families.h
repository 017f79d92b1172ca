// The model types that are built in. A family reads its config, with the defaults of transformers'
// own config class, and composes blocks.
#pragma once

#include <string_view>
#include <vector>

#include "formats/import/huggingface/attention.h"
#include "formats/import/huggingface/decoder.h"
#include "formats/import/huggingface/feed_forward.h"

namespace shardwright::huggingface {

struct Family {
  std::string_view type;
  std::string_view classes;  // How its classes' names start, with spaces between the ways.
  std::vector<Task> tasks;   // The first is that of a config that names no class.
  std::function<Builder(Config& config, Task task)> read;
};

Family DecoderFamily(std::string_view type, std::string_view classes, Decoder (*read)(Config&));

std::vector<Family> DenseFamilies();
std::vector<Family> SparseFamilies();
std::vector<Family> RecurrentFamilies();
std::vector<Family> VisionLanguageFamilies();
std::vector<Family> EncoderFamilies();

// The parts that families of different files share.
Windows ReadQwenWindows(Config& config, int64_t usual_first);
Module ReadQwenExperts(Config& config, const Decoder& decoder, const Mlp& dense,
                       const Experts& usual, int64_t usual_shared);
Decoder ReadGemma3Text(Config& config);
Decoder ReadLlama4Text(Config& config);

}  // namespace shardwright::huggingface
