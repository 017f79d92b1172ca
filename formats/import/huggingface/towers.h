// The vision towers of vision-language models, each with its projector to the text's width.
#pragma once

#include <array>

#include "formats/import/huggingface/decoder.h"

namespace shardwright::huggingface {

// Images that are cut into patches of equal size.
struct Patches {
  int64_t channels = 0;
  std::array<int64_t, 2> image = {}, patch = {};  // The height and the width.

  int64_t Along(int axis) const { return image[axis] / patch[axis]; }
  int64_t count() const { return Along(0) * Along(1); }
  Symbols ImageShape() const;
  // By a convolution, from [batch, channels, height, width] to [batch, patches, hidden].
  Value Embed(const Scope& scope, const Value& pixels, int64_t hidden) const;
};
Patches ReadPatches(Config& config, int64_t usual_image, int64_t usual_patch);

// Puts a learned token before the patches of `x`, or after them, and adds learned positions to all.
// The token is [1, 1, hidden].
Value WithClassToken(const Scope& scope, const Value& x, const Value& token, const Value& positions,
                     int64_t patches, bool first);

// Each reads a whole model's config, with its `vision_config`.
Tower ReadGemma3Tower(Config& config, int64_t text_hidden);
Tower ReadLlama4Tower(Config& config, int64_t text_hidden);
Tower ReadQwen25VlTower(Config& config, int64_t text_hidden);

}  // namespace shardwright::huggingface
