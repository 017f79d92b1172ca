// What Paddle calls the operands and attributes of its operators.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace shardwright {

// Each list is of words between spaces.
struct PaddleSlots {
  std::string_view types;
  // In the order of our operator's inputs. "Slot=name" gives the attribute `name` instead; with a
  // '?' after that, only if it is a constant; and "Slot=" is not needed.
  std::string_view inputs = "X Y";
  std::string_view outputs = "Out";
  // Those that matter here. "old=new" renames one.
  std::string_view attributes = "axis";
  // Our type for it, if that is not the one with this name in Paddle.
  std::string_view type;
};

const PaddleSlots& SlotsOf(std::string_view type);

std::vector<std::string_view> SplitWords(std::string_view list);
std::pair<std::string_view, std::string_view> Sides(std::string_view word);  // Of its '='.

// PIR has other names for many types, and its operands have positions in place of slots.
struct PirForm {
  std::string_view names, type;
  std::string_view operands = "X Y";
  std::string_view results = "Out";
};

// It may refer to `name`.
PirForm PirFormOf(std::string_view name);

}  // namespace shardwright
