#pragma once

#include <string>
#include <string_view>

namespace shardwright {

// The import statements for the names that a recipe's `code` uses. `family` is its model's folder.
std::string TorchtitanImports(std::string_view code, std::string_view family);

}  // namespace shardwright
