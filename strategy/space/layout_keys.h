// The keys of a layout, for completion and for suggestions. layout_spec.cc has their table.
#pragma once

#include <string>
#include <vector>

namespace shardwright {

struct LayoutKey {
  std::string name;
  std::vector<std::string> values;  // Empty unless they are few enough to list.
  bool joins = false;               // Several values may be joined by '+'.
  bool setting = false;             // It holds for the whole job, so that --settings takes it.
};

std::vector<LayoutKey> LayoutKeys();

}  // namespace shardwright
