// The state of Follow(). Its methods are in control.cc, commands.cc, expansion.cc and
// conditions.cc.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "formats/import/shell/script.h"
#include "formats/import/shell/syntax.h"

namespace shardwright::shell {

// Two characters of Unicode's private use area, around an index into Script::unknowns.
inline constexpr std::string_view kMarkStart = "\uE000";
inline constexpr std::string_view kMarkEnd = "\uE001";

inline bool HasMark(std::string_view text) { return FindMark(text).second > 0; }

// The name under which a file that the script writes is kept. All marks in a path count as the
// same.
inline constexpr char kFilePrefix = '>';
std::string FileVariable(std::string_view path);

class Interpreter {
 public:
  using Fields = std::vector<std::string>;

  explicit Interpreter(Folder& folder) { script_.folder = &folder; }
  absl::StatusOr<Script> Run(std::string_view text,
                             const std::map<std::string, std::string>& environment) &&;

 private:
  friend class Arithmetic;

  // Whether a command succeeds.
  struct Truth {
    std::optional<bool> value;
    std::string unset;  // The variable whose absence alone leaves it unknown, if any.
  };
  struct Variable {
    Fields items;
    int64_t assigned = 0;
  };
  enum class Flow : uint8_t { kNext, kContinue, kBreak, kReturn, kExit };
  // Standard output and the files written are variables too, so that branches merge them alike.
  struct State {
    std::map<std::string, Variable> variables;
    Flow flow = Flow::kNext;
  };
  static constexpr char kArguments[] = "@";
  static constexpr char kOutput[] = "&1";
  static constexpr char kInput[] = "&0";
  // With the name that `declare -n` makes, the variable that holds the name it stands for.
  static constexpr char kReferencePrefix[] = "&&";

  // control.cc
  Truth Execute(const Node& node);
  Truth ExecuteBare(const Node& node);
  Truth ExecuteText(std::string_view text);
  Truth ExecuteCase(const Node& node, const std::string& subject, size_t arm);
  Truth ExecuteChain(const Node& node);
  Truth ExecutePipe(const Node& node);
  void ExecuteFor(const Node& node);
  void ExecuteWhile(const Node& node);
  bool EndsLoop();
  Truth Branch(const Truth& condition, int line, absl::FunctionRef<Truth()> yes,
               absl::FunctionRef<Truth()> no);
  void Merge(State other, int line, const std::string& unset);
  Fields Either(const Fields& first, const Fields& second, int line);
  Truth InSubshell(absl::FunctionRef<Truth()> body);
  std::string OutputOf(absl::FunctionRef<void()> body);
  // Calls `body` with the variable set, and then puts it back.
  void With(const std::string& name, std::optional<Fields> items, absl::FunctionRef<void()> body);

  // commands.cc
  Truth ExecuteSimple(const Node& node);
  bool Assign(const Word& word);
  void Declare(absl::Span<const Word> words);
  std::optional<Truth> Builtin(const Fields& words);
  bool Prints(const Fields& words);
  Truth Call(const Node& body, const Fields& words);
  bool StartsShell(const Fields& words);
  std::optional<std::string> Contents(const std::string& path);
  void Print(std::string_view text);

  // expansion.cc
  Fields Expand(const Word& word, bool splits = true);
  std::string ExpandToText(const Word& word);
  std::string ExpandDocument(const Word& body);
  class Expansion;
  Fields Parameter(std::string_view inner, int line, bool quoted);
  std::optional<Fields> Lookup(const std::string& name, std::string_view index, int line);
  std::string Substitute(std::string_view commands, int line);

  // conditions.cc
  std::string Calculate(std::string_view expression, int line);
  Truth Test(absl::Span<const std::string> words, bool globs);
  Truth Compare(const std::string& left, std::string_view sign, const std::string& right,
                bool globs);
  Truth UnknownBy(std::string_view text) const;

  std::string Referent(std::string name) const;
  const Fields* Find(const std::string& name) const;
  void Set(const std::string& name, Fields items);
  std::string Mark(Unknown unknown);
  std::string Unset(const std::string& name, int line);
  // False once the script has taken more work than any real one does.
  bool Spend(size_t bytes);
  bool Stopped() const { return state_.flow != Flow::kNext || spent_ > kMostWork; }

  static constexpr size_t kMostWork = 64 << 20;
  Script script_;
  State state_;
  std::map<std::string, std::shared_ptr<const Node>> functions_;
  // For each function being called, what its local variables hide.
  std::vector<std::map<std::string, std::optional<Fields>>> hidden_;
  int line_ = 1;          // Of the command at hand.
  int calling_line_ = 0;  // If that is in another text, the script's own line that led there.
  int depth_ = 0, open_branches_ = 0;
  int64_t assignments_ = 0;
  size_t spent_ = 0;
  bool launched_ = false;  // A command has named a Python program.
};

}  // namespace shardwright::shell
