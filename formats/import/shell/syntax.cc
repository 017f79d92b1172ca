#include "formats/import/shell/syntax.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/limits.h"
#include "base/status.h"

namespace shardwright::shell {
namespace {

constexpr std::array<std::string_view, 8> kClosers = {"then", "elif", "else", "fi",
                                                      "do",   "done", "esac", "}"};

// After an error it is at the end of the text, so that every loop ends.
class Parser {
 public:
  Parser(std::string_view text, size_t at, int line)
      : text_(text), at_(at), counted_(at), line_(line) {}

  absl::StatusOr<Node> Script() {
    Node list = List();
    if (!AtEnd()) Fail(Line(), "this line closes something that was not opened");
    SW_RETURN_IF_ERROR(status_);
    return list;
  }

  std::vector<Word> Items() {
    std::vector<Word> items;
    for (SkipLines(); !AtEnd() && Peek() != ')'; SkipLines()) {
      if (Word word = NextWord(); word.text.empty()) {
        ++at_;
      } else {
        items.push_back(std::move(word));
      }
    }
    return items;
  }

  size_t SkipPart() {
    const absl::Cleanup leave = Enter();
    const int line = Line();
    if (Take("\\")) {
      at_ = std::min(at_ + 1, text_.size());
    } else if (Take("'")) {
      at_ = std::min(text_.find('\'', at_), text_.size());
      Close("'", line, "quotation mark");
    } else if (Take("`") || Take("$'")) {
      const std::string_view mark = text_.substr(at_ - 1, 1);
      while (!AtEnd() && !Sees(mark)) at_ += Peek() == '\\' ? 2 : 1;
      Close(mark, line, "quotation mark");
    } else if (Take("\"")) {
      while (!AtEnd() && Peek() != '"') SkipQuotedPart();
      Close("\"", line, "quotation mark");
    } else if (Take("${") || Take("$[")) {
      const std::string_view mark = text_[at_ - 1] == '{' ? "}" : "]";
      while (!AtEnd() && !Sees(mark)) {
        if (Peek() == '"') {
          SkipPart();
        } else {
          SkipQuotedPart();
        }
      }
      Close(mark, line, "bracket");
    } else if (Sees("$((")) {
      ++at_;
      SkipParentheses();
    } else if (Take("$(") || Take("<(") || Take(">(")) {
      List();
      Close(")", line, "parenthesis");
    } else if (!AtEnd()) {
      ++at_;
    }
    return at_;
  }

 private:
  bool AtEnd() const { return at_ >= text_.size(); }
  char Peek() const { return AtEnd() ? '\0' : text_[at_]; }
  bool Sees(std::string_view token) const {
    return !AtEnd() && text_.substr(at_).starts_with(token);
  }
  bool Take(std::string_view token) {
    if (!Sees(token)) return false;
    at_ += token.size();
    return true;
  }

  int Line() {
    for (; counted_ < std::min(at_, text_.size()); ++counted_) line_ += text_[counted_] == '\n';
    return line_;
  }

  template <typename... Parts>
  void Fail(int line, const Parts&... parts) {
    status_.Update(BadInput("line ", line, ": ", parts...));
    at_ = text_.size();
  }

  struct Leave {
    void operator()() const { --*depth; }
    int* depth;
  };
  Leave Enter() {
    if (++depth_ > kMaxNesting) Fail(Line(), "it is nested past the limit of ", kMaxNesting);
    return {&depth_};
  }

  void Close(std::string_view mark, int line, std::string_view what) {
    if (!Take(mark)) Fail(line, "a ", what, " here is never closed");
  }

  void SkipQuotedPart() {
    if (absl::StrContains("\\`$", Peek()) && !Sees("$'")) {
      SkipPart();
    } else {
      ++at_;
    }
  }

  void SkipParentheses() {
    const int line = Line();
    int open = 0;
    do {
      open += static_cast<int>(Peek() == '(') - static_cast<int>(Peek() == ')');
      ++at_;
    } while (open > 0 && !AtEnd());
    if (open > 0) Fail(line, "a parenthesis here is never closed");
  }

  void SkipBlanks() {
    while (Take(" ") || Take("\t") || Take("\\\n")) {
    }
    if (Peek() == '#') at_ = std::min(text_.find('\n', at_), text_.size());
  }

  void SkipLines() {
    for (SkipBlanks(); Take("\n"); SkipBlanks()) {
      for (const auto& [end, input] : std::exchange(documents_, {})) {
        input->body.line = Line();
        while (!AtEnd()) {
          const std::string_view line = text_.substr(at_, text_.find('\n', at_) - at_);
          at_ = std::min(at_ + line.size() + 1, text_.size());
          if (absl::StripAsciiWhitespace(line) == end) break;
          absl::StrAppend(&input->body.text, line, "\n");
        }
      }
    }
  }

  bool SeesWord(std::string_view word) const {
    const size_t end = at_ + word.size();
    return Sees(word) && (end == text_.size() || absl::StrContains(" \t\n;&|()<>", text_[end]));
  }
  bool TakeWord(std::string_view word) { return SeesWord(word) && Take(word); }
  void Expect(std::string_view word, const Node& node) {
    SkipLines();
    if (!TakeWord(word)) Fail(node.line, "what starts here lacks its `", word, "`");
  }

  // Empty at an operator.
  Word NextWord() {
    const absl::Cleanup leave = Enter();
    const int line = Line();
    const size_t start = at_;
    while (!AtEnd()) {
      if (at_ > start && text_[at_ - 1] == '=' && Take("(")) {
        Items();
        Close(")", line, "parenthesis");
      } else if (absl::StrContains(" \t\n;&|()<>", Peek()) && !Sees("<(") && !Sees(">(")) {
        break;
      } else {
        SkipPart();
      }
    }
    return {std::string(text_.substr(start, at_ - start)), line};
  }

  Node List() {
    Node list{.line = Line()};
    for (SkipLines(); !AtEnd() && !Sees(")") && !Sees(";;") && !Sees(";&"); SkipLines()) {
      if (std::ranges::any_of(kClosers, [&](auto word) { return SeesWord(word); })) break;
      if (Take(";") || Take("&")) continue;
      const size_t start = at_;
      list.children.push_back(Chain());
      if (at_ == start) Fail(Line(), "this is not the syntax of a shell script");
      if (Take("&")) {
        Node background{.kind = Node::kSubshell, .line = list.children.back().line};
        background.children.push_back(std::move(list.children.back()));
        list.children.back() = std::move(background);
      }
    }
    return list;
  }

  // Each link holds the chain before it.
  Node Chain() {
    Node chain = Pipe();
    for (int links = 0; Sees("&&") || Sees("||"); ++links) {
      Node link{.kind = Sees("&&") ? Node::kAnd : Node::kOr, .line = Line()};
      at_ += 2;
      if (links > kMaxNesting) Fail(Line(), "it joins over ", kMaxNesting, " commands");
      SkipLines();
      link.children.push_back(std::move(chain));
      link.children.push_back(Pipe());
      chain = std::move(link);
    }
    return chain;
  }

  Node Pipe() {
    Node pipe{.kind = Node::kPipe, .line = Line()};
    const bool negated = TakeWord("!");
    pipe.children.push_back(Command());
    while (!Sees("||") && (Take("|&") || Take("|"))) {
      SkipLines();
      pipe.children.push_back(Command());
    }
    Node whole = std::move(pipe.children.size() == 1 ? pipe.children[0] : pipe);
    return negated ? Negated(std::move(whole)) : std::move(whole);
  }

  static Node Negated(Node node) {
    Node negation{.kind = Node::kNot, .line = node.line};
    negation.children.push_back(std::move(node));
    return negation;
  }

  Node Command() {
    const absl::Cleanup leave = Enter();
    SkipBlanks();
    Node node{.kind = Node::kSimple, .line = Line()};
    if (TakeWord("if")) {
      If(node);
    } else if (TakeWord("case")) {
      Case(node);
    } else if (TakeWord("for")) {
      For(node);
    } else if (const bool until = TakeWord("until"); until || TakeWord("while")) {
      node.kind = Node::kWhile;
      node.children.push_back(until ? Negated(List()) : List());
      Body(node);
    } else if (TakeWord("{")) {
      node.kind = Node::kList;
      node.children.push_back(List());
      Expect("}", node);
    } else if (TakeWord("[[")) {
      Test(node);
    } else if (const size_t start = at_; Sees("((")) {
      node.kind = Node::kArithmetic;
      SkipParentheses();
      node.words.push_back({std::string(text_.substr(start, at_ - start)), node.line});
    } else if (Take("(")) {
      node.kind = Node::kSubshell;
      node.children.push_back(List());
      Close(")", node.line, "parenthesis");
    } else {
      Simple(node);
    }
    for (SkipBlanks(); Redirect(node);) SkipBlanks();
    return node;
  }

  void Simple(Node& node) {
    const bool declared = TakeWord("function");
    for (SkipBlanks(); !declared || node.words.empty(); SkipBlanks()) {
      if (Redirect(node)) continue;
      Word word = NextWord();
      if (word.text.empty()) break;
      node.words.push_back(std::move(word));
    }
    if (node.words.size() != 1 || !(Take("()") || Take("( )") || declared)) return;
    node.kind = Node::kFunction;
    SkipLines();
    node.children.push_back(Command());
  }

  bool Redirect(Node& node) {
    const size_t start = at_;
    const bool numbered = absl::ascii_isdigit(Peek()) || Peek() == '&';
    const bool of_output = !numbered || Peek() == '1' || Peek() == '&';
    at_ += numbered ? 1 : 0;
    constexpr std::array<std::string_view, 9> kOperators = {"<<<", "<<-", "<<", ">>", ">&",
                                                            "<&",  ">|",  ">",  "<"};
    const auto found = std::ranges::find_if(kOperators, [&](auto each) { return Sees(each); });
    if (found == kOperators.end() || Sees("<(") || Sees(">(")) {
      at_ = start;
      return false;
    }
    at_ += found->size();
    SkipBlanks();
    Word target = NextWord();
    if (*found == "<<<") {
      node.input = std::make_shared<Input>(Input{Input::kWord, std::move(target)});
    } else if (found->starts_with("<<")) {
      const bool quoted =
          std::erase_if(target.text, [](char c) { return absl::StrContains("'\"\\", c); }) > 0;
      node.input = std::make_shared<Input>(Input{quoted ? Input::kLiteral : Input::kDocument});
      documents_.emplace_back(std::move(target.text), node.input);
    } else if (of_output && found->starts_with('>') && *found != ">&") {
      node.output = std::move(target);
      node.appends = *found == ">>";
    }
    return true;
  }

  void If(Node& node) {
    const absl::Cleanup leave = Enter();
    node.kind = Node::kIf;
    node.children.push_back(List());
    Expect("then", node);
    node.children.push_back(List());
    if (TakeWord("elif")) {
      If(node.children.emplace_back(Node{.line = Line()}));
      return;
    }
    node.children.push_back(TakeWord("else") ? List() : Node());
    Expect("fi", node);
  }

  void Case(Node& node) {
    node.kind = Node::kCase;
    SkipBlanks();
    node.words.push_back(NextWord());
    Expect("in", node);
    for (SkipLines(); !AtEnd() && !SeesWord("esac"); SkipLines()) {
      std::vector<Word> patterns;
      Take("(");
      do {
        SkipBlanks();
        patterns.push_back(NextWord());
        SkipBlanks();
      } while (Take("|"));
      if (!Take(")")) Fail(Line(), "a pattern of `case` lacks its `)`");
      node.children.emplace_back(List()).words = std::move(patterns);
      if (Take(";;&")) {
        node.children.back().ending = Node::kTestsOn;
      } else if (!Take(";;") && Take(";&")) {
        node.children.back().ending = Node::kFallsThrough;
      }
    }
    Expect("esac", node);
  }

  void For(Node& node) {
    node.kind = Node::kFor;
    SkipBlanks();
    if (Sees("((")) {
      SkipParentheses();
    } else {
      node.words.push_back(NextWord());
      SkipLines();
      if (TakeWord("in")) {
        for (SkipBlanks(); !AtEnd() && !Sees(";") && !Sees("\n"); SkipBlanks()) {
          node.words.push_back(NextWord());
          if (node.words.back().text.empty()) Fail(node.line, "`for` lacks its `do`");
        }
      } else {
        node.words.push_back({"\"$@\"", node.line});
      }
    }
    SkipBlanks();
    Take(";");
    Body(node);
  }

  void Body(Node& node) {
    Expect("do", node);
    node.children.push_back(List());
    Expect("done", node);
  }

  void Test(Node& node) {
    node.kind = Node::kTest;
    for (SkipLines(); !AtEnd() && !SeesWord("]]"); SkipLines()) {
      Word word = NextWord();
      if (word.text.empty()) {
        word.text = text_.substr(at_, Sees("&&") || Sees("||") ? 2 : 1);
        at_ += word.text.size();
      }
      node.words.push_back(std::move(word));
    }
    Expect("]]", node);
  }

  const std::string_view text_;
  size_t at_, counted_;
  int line_;  // At `counted_`.
  int depth_ = 0;
  // Those whose text starts on the next line, each with the word that ends it.
  std::vector<std::pair<std::string, std::shared_ptr<Input>>> documents_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Node> Parse(std::string_view text, int line) {
  return Parser(text, 0, line).Script();
}

std::vector<Word> ParseItems(std::string_view text, int line) {
  return Parser(text, 0, line).Items();
}

size_t EndOfPart(std::string_view text, size_t at) {
  return std::min(Parser(text, at, 1).SkipPart(), text.size());
}

}  // namespace shardwright::shell
