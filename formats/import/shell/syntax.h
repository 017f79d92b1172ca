// The grammar of bash, as far as launch scripts use it. Words are kept as they were written.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright::shell {

struct Word {
  std::string text;
  int line = 0;
};

// A here-document or a here-string.
struct Input {
  enum Kind : uint8_t { kLiteral, kDocument, kWord };
  Kind kind = kLiteral;
  Word body;
};

struct Node {
  enum Kind : uint8_t {
    kSimple,
    kList,
    kSubshell,
    kPipe,
    kAnd,
    kOr,
    kNot,
    kIf,          // The children are the condition, what it leads to, and what else.
    kCase,        // Each child is a list whose words are its patterns.
    kFor,         // The words are the variable and its values. It has none in the style of C.
    kWhile,       // The children are the condition and the body.
    kFunction,    // The word is its name.
    kArithmetic,  // (( ))
    kTest,        // [[ ]]
  };

  Kind kind = kList;
  int line = 0;
  std::vector<Word> words;
  std::vector<Node> children;
  std::shared_ptr<Input> input;
  std::optional<Word> output;  // The file that standard output goes to.
  bool appends = false;
  // What follows an arm of `case`: `;;`, `;&` or `;;&`.
  enum Ending : uint8_t { kStops, kFallsThrough, kTestsOn };
  Ending ending = kStops;
};

// `line` is the number of the text's first line. Errors start with a line, and quote nothing.
absl::StatusOr<Node> Parse(std::string_view text, int line);

// The words between the parentheses of an array.
std::vector<Word> ParseItems(std::string_view text, int line);

// Where the quotation or the expansion that starts at `at` ends.
size_t EndOfPart(std::string_view text, size_t at);

}  // namespace shardwright::shell
