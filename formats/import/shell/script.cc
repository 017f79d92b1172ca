#include "formats/import/shell/script.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "formats/import/shell/interpreter.h"
#include "formats/io/file.h"
#include "re2/re2.h"

namespace shardwright::shell {

std::pair<size_t, size_t> FindMark(std::string_view text) {
  const size_t start = text.find(kMarkStart);
  const size_t end = text.find(kMarkEnd, start);
  if (end == std::string_view::npos) return {text.size(), 0};
  return {start, end + kMarkEnd.size() - start};
}

std::string Normalized(std::string_view text) {
  static const RE2 kLooseEnd(R"(\\[ \t]+\n)", RE2::Latin1);
  std::string plain = absl::StrReplaceAll(
      text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\u00A0", " "}, {kMarkStart, "?"}, {kMarkEnd, "?"}});
  RE2::GlobalReplace(&plain, kLooseEnd, "\\\\\n");
  return plain;
}

std::string FileVariable(std::string_view path) {
  std::string name(1, kFilePrefix);
  for (absl::ConsumePrefix(&path, "./"); !path.empty();) {
    const auto [start, size] = FindMark(path);
    absl::StrAppend(&name, path.substr(0, start), size > 0 ? "?" : "");
    path.remove_prefix(start + size);
  }
  return name;
}

const Unknown* Script::UnknownIn(std::string_view text) const {
  const auto [start, size] = FindMark(text);
  if (size == 0) return nullptr;
  size_t index = 0;
  const std::string_view digits =
      text.substr(start + kMarkStart.size(), size - kMarkStart.size() - kMarkEnd.size());
  return absl::SimpleAtoi(digits, &index) && index < unknowns.size() ? &unknowns[index] : nullptr;
}

std::optional<std::string> Script::File(std::string_view path) const {
  if (const auto found = files.find(FileVariable(path)); found != files.end()) return found->second;
  // What is unknown in a path is most often the script's own folder.
  if (const size_t mark = path.rfind(kMarkEnd); mark != std::string_view::npos) {
    path.remove_prefix(mark + kMarkEnd.size());
    if (!absl::ConsumePrefix(&path, "/")) return std::nullopt;
  }
  return folder->Read(path);
}

std::optional<std::string> Folder::Read(std::string_view name) {
  constexpr size_t kLargestFile = 1 << 20;
  std::error_code error;
  std::filesystem::path base = std::filesystem::absolute(path.empty() ? "." : path, error);
  for (;; base = base.parent_path()) {
    const std::filesystem::path file = base / name;
    if (std::filesystem::file_size(file, error) <= kLargestFile) {
      const absl::StatusOr<std::string> bytes = ReadFile(file);
      if (bytes.ok()) return read[file.string()] = Normalized(DecodeText(*bytes));
    }
    if (!base.has_relative_path()) return std::nullopt;
  }
}

std::string Interpreter::Referent(std::string name) const {
  constexpr int kMostReferences = 8;  // As in bash.
  for (int i = 0; i < kMostReferences; ++i) {
    const size_t size = std::min(name.find('['), name.size());
    const auto found = state_.variables.find(kReferencePrefix + name.substr(0, size));
    if (found == state_.variables.end()) break;
    const std::string target = absl::StrJoin(found->second.items, "");
    if (target.empty()) return found->first;  // The first assignment binds it.
    if (target == name.substr(0, size)) break;
    name.replace(0, size, target);
  }
  return name;
}

const Interpreter::Fields* Interpreter::Find(const std::string& name) const {
  const auto found = state_.variables.find(Referent(name));
  return found == state_.variables.end() ? nullptr : &found->second.items;
}

void Interpreter::Set(const std::string& name, Fields items) {
  for (const std::string& item : items) Spend(item.size());
  const std::string target = Referent(name);
  if (target != name && HasMark(target)) {  // It may be any of them.
    const std::string mark = Mark({.line = line_, .cause = "a reference to an unknown variable"});
    for (auto& [each, variable] : state_.variables) {
      if (Spend(0) && (absl::ascii_isalpha(each[0]) || each[0] == '_')) variable.items = {mark};
    }
  }
  state_.variables[target] = {std::move(items), ++assignments_};
}

std::string Interpreter::Mark(Unknown unknown) {
  Spend(sizeof(Unknown));
  if (calling_line_ > 0) unknown.line = calling_line_;
  script_.unknowns.push_back(std::move(unknown));
  return absl::StrCat(kMarkStart, script_.unknowns.size() - 1, kMarkEnd);
}

std::string Interpreter::Unset(const std::string& name, int line) {
  const bool argument = absl::ascii_isdigit(name[0]);
  return Mark(
      {.line = line,
       .cause = absl::StrCat(
           "$", name, argument ? ", an argument of the script" : ", which the script does not set"),
       .variable = name});
}

bool Interpreter::Spend(size_t bytes) {
  constexpr size_t kLeastWork = 32;
  spent_ += bytes + kLeastWork;
  return spent_ <= kMostWork;
}

absl::StatusOr<Script> Interpreter::Run(std::string_view text,
                                        const std::map<std::string, std::string>& environment) && {
  SW_ASSIGN_OR_RETURN(const Node root, Parse(Normalized(text), 1));
  for (const auto& [name, value] : environment) Set(name, {value});
  Set(kArguments, {});
  Execute(root);
  if (spent_ > kMostWork) {
    return BadInput("line ", line_, ": the script loops or nests too far to follow; give a copy ",
                    "with only its settings and its launch");
  }
  std::map<int64_t, const Fields*> in_order;
  for (const auto& [name, variable] : state_.variables) {
    if (name[0] == kFilePrefix) {
      script_.files[name] = absl::StrJoin(variable.items, "");
    } else if (name[0] != kOutput[0]) {
      in_order[variable.assigned] = &variable.items;
    }
  }
  for (const auto& [assigned, items] : in_order) {
    script_.values.push_back(absl::StrJoin(*items, " "));
  }
  return std::move(script_);
}

absl::StatusOr<Script> Follow(std::string_view text, Folder& folder,
                              const std::map<std::string, std::string>& environment) {
  return Interpreter(folder).Run(text, environment);
}

}  // namespace shardwright::shell
