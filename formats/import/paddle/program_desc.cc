#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "foreign/paddle.pb.h"
#include "formats/import/paddle/import.h"
#include "formats/io/file.h"

namespace shardwright {
namespace {

namespace desc = foreign::paddle;
namespace pb = google::protobuf;

// Stands in a slot for no variable.
constexpr std::string_view kNoVariable = "@EMPTY@";
// The bits of `op_role` for the backward pass, the optimizer, parameter servers and schedules.
constexpr int kLaterRoles = 0x1f;

// A first block, of the index 0, and then its parent's index.
bool LooksBinary(std::string_view bytes) {
  if (!absl::ConsumePrefix(&bytes, "\x0a")) return false;
  while (!bytes.empty() && static_cast<unsigned char>(bytes[0]) >= 0x80) bytes.remove_prefix(1);
  return !bytes.empty() && bytes.substr(1).starts_with(std::string_view("\x08\x00\x10", 3));
}

class FirstError : public pb::io::ErrorCollector {
 public:
  void RecordError(int line, int /*column*/, absl::string_view message) override {
    if (text.empty()) text = absl::StrCat("line ", line + 1, ": ", Printable(message));
  }
  std::string text;
};

absl::StatusOr<desc::Program> Parse(std::string_view bytes) {
  desc::Program program;
  if (LooksBinary(bytes)) {
    if (program.ParseFromString(bytes)) return program;
    return BadInput("this Paddle program is cut off or damaged");
  }
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(kMaxNesting);
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(DecodeText(bytes), &program)) return program;
  return BadInput("this Paddle program is cut off or damaged, at ", error.text);
}

Attribute ValueOf(const desc::Operator::Attribute& given) {
  if (given.has_s()) return Printable(given.s());
  std::vector<double> numbers;
  const auto add = [&](const auto& list) {
    for (const auto number : list) numbers.push_back(static_cast<double>(number));
  };
  const auto add_scalar = [&](const desc::Operator::Scalar& scalar) {
    numbers.push_back(scalar.r() + static_cast<double>(scalar.i()) + (scalar.b() ? 1 : 0));
  };
  if (given.has_i()) add(std::array{given.i()});
  if (given.has_f()) add(std::array{given.f()});
  if (given.has_b()) add(std::array{given.b()});
  if (given.has_l()) add(std::array{given.l()});
  if (given.has_float64()) add(std::array{given.float64()});
  if (given.has_scalar()) add_scalar(given.scalar());
  add(given.ints());
  add(given.floats());
  add(given.bools());
  add(given.longs());
  add(given.float64s());
  std::ranges::for_each(given.scalars(), add_scalar);
  return numbers;
}

class ProgramDescReader {
 public:
  explicit ProgramDescReader(const desc::Program& from) : from_(from) {
    for (const desc::Block& block : from.blocks()) {
      for (const desc::Variable& variable : block.vars()) {
        anywhere_.insert(variable.name());
        if (&block == &from.blocks(0)) declared_[variable.name()] = &variable;
      }
    }
  }

  absl::StatusOr<PaddleProgram> Run() && {
    for (int i = 0; i < from_.blocks(0).ops_size(); ++i) {
      const desc::Operator& op = from_.blocks(0).ops(i);
      SW_RETURN_IF_ERROR(
          At(absl::StrCat("operator ", i, " (", Printable(op.type()), ")"), Add(op)));
    }
    return std::move(to_);
  }

 private:
  // What a body reads before it has written it, and what it writes.
  struct Touched {
    std::vector<std::string_view> read, written;
    absl::flat_hash_set<std::string_view> seen, changed;
  };

  absl::Status CheckDeclared(std::string_view name) const {
    if (name == kNoVariable || anywhere_.contains(name)) return absl::OkStatus();
    return BadInput("the variable ", Quote(name), " is not declared");
  }

  // A new version of a variable. Nothing if it is no tensor, as a scope or a reader is not.
  absl::StatusOr<std::optional<std::string>> NewVersion(std::string_view name, bool stored) {
    const auto found = declared_.find(name);
    if (found == declared_.end()) return std::nullopt;
    const desc::Type& type = found->second->type();
    const desc::Type::Ragged& held =
        type.has_dense_tensor() ? type.dense_tensor()
                                : (type.has_lod_tensor() ? type.lod_tensor() : type.tensor_array());
    if (!held.has_tensor() && !type.has_selected_rows()) return std::nullopt;
    const desc::Type::Tensor& tensor = held.has_tensor() ? held.tensor() : type.selected_rows();
    PaddleVariable variable{{Printable(name), {{tensor.dims().begin(), tensor.dims().end()}}},
                            stored && found->second->persistable(),
                            found->second->stop_gradient(),
                            held.lod_level() + held.legacy_lod_level() > 0};
    SW_ASSIGN_OR_RETURN(variable.type.dtype,
                        At("variable " + Quote(name), PaddleDType(tensor.data_type())));
    const std::string stem = variable.name;
    while (to_.variables.contains(variable.name)) {
      variable.name = absl::StrCat(stem, "@", ++versions_[stem] + 1);
    }
    to_.variables.emplace(variable.name, variable);
    return current_[name] = variable.name;
  }

  absl::Status Read(std::string_view name, const std::string& slot, PaddleOp& op) {
    SW_RETURN_IF_ERROR(CheckDeclared(name));
    if (!current_.contains(name)) {
      const auto found = declared_.find(name);
      // An array starts empty.
      if (found == declared_.end() || found->second->type().has_tensor_array()) {
        return absl::OkStatus();
      }
      SW_RETURN_IF_ERROR(NewVersion(name, true).status());
    }
    if (current_.contains(name)) op.inputs[slot].push_back(current_[name]);
    return absl::OkStatus();
  }

  absl::Status Write(std::string_view name, const std::string& slot, PaddleOp& op) {
    SW_RETURN_IF_ERROR(CheckDeclared(name));
    SW_ASSIGN_OR_RETURN(const std::optional<std::string> version, NewVersion(name, false));
    if (version) op.outputs[slot].push_back(*version);
    return absl::OkStatus();
  }

  absl::Status Walk(const desc::Operator& owner, int depth, Touched& touched) {
    for (const desc::Operator::Attribute& attribute : owner.attrs()) {
      if (!attribute.has_block_idx()) continue;
      const int index = attribute.block_idx();
      if (index <= 0 || index >= from_.blocks_size()) {
        return BadInput("its block ", index, " is missing; the program may be cut off");
      }
      if (depth == kMaxNesting) {
        return BadInput("blocks are nested past the limit of ", kMaxNesting);
      }
      if (!walked_.insert(index).second) continue;
      for (const desc::Operator& op : from_.blocks(index).ops()) {
        for (const desc::Operator::Slot& slot : op.inputs()) {
          for (const std::string& name : slot.arguments()) {
            if (touched.seen.insert(name).second) touched.read.push_back(name);
          }
        }
        SW_RETURN_IF_ERROR(Walk(op, depth + 1, touched));
        for (const desc::Operator::Slot& slot : op.outputs()) {
          for (const std::string& name : slot.arguments()) {
            touched.seen.insert(name);
            if (touched.changed.insert(name).second) touched.written.push_back(name);
          }
        }
      }
    }
    return absl::OkStatus();
  }

  // The slots list the same variables as the body has, in no fixed order.
  absl::Status AddBody(const desc::Operator& from, PaddleOp& op) {
    Touched touched;
    for (const desc::Operator::Slot& slot : from.inputs()) {
      for (const std::string& name : slot.arguments()) {
        if (slot.parameter().starts_with("Cond") && touched.seen.insert(name).second) {
          touched.read.push_back(name);
        }
      }
    }
    SW_RETURN_IF_ERROR(Walk(from, 0, touched));
    op.type = kPaddleControlFlow;
    for (const std::string_view name : touched.read) SW_RETURN_IF_ERROR(Read(name, "X", op));
    for (const std::string_view name : touched.written) SW_RETURN_IF_ERROR(Write(name, "Out", op));
    return absl::OkStatus();
  }

  absl::Status AddSlots(const desc::Operator& from, PaddleOp& op) {
    for (const desc::Operator::Slot& slot : from.inputs()) {
      for (const std::string& name : slot.arguments()) {
        SW_RETURN_IF_ERROR(Read(name, slot.parameter(), op));
      }
    }
    for (const desc::Operator::Attribute& attribute : from.attrs()) {
      const std::string slot = kAttributeSlot + Printable(attribute.name());
      if (attribute.has_var_name()) SW_RETURN_IF_ERROR(Read(attribute.var_name(), slot, op));
      for (const std::string& name : attribute.vars_name()) {
        SW_RETURN_IF_ERROR(Read(name, slot, op));
      }
    }
    for (const desc::Operator::Slot& slot : from.outputs()) {
      for (const std::string& name : slot.arguments()) {
        SW_RETURN_IF_ERROR(Write(name, slot.parameter(), op));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Add(const desc::Operator& from) {
    PaddleOp op{.type = Printable(from.type())};
    if (op.type.empty()) return BadInput("it has no type");
    bool has_body = false;
    for (const desc::Operator::Attribute& attribute : from.attrs()) {
      has_body |= attribute.has_block_idx();
      if (attribute.name() == "op_role") op.backward = (attribute.i() & kLaterRoles) != 0;
      op.attrs[Printable(attribute.name())] = ValueOf(attribute);
    }
    op.backward |= op.type.ends_with("_grad");
    SW_RETURN_IF_ERROR(has_body && !op.backward ? AddBody(from, op) : AddSlots(from, op));
    const bool feeds = op.type == "feed" || op.type == "read";
    if (!feeds && op.type != "fetch" && op.type != "fetch_v2") {
      to_.ops.push_back(std::move(op));
      return absl::OkStatus();
    }
    std::ranges::copy(feeds ? op.outputs["Out"] : op.inputs["X"],
                      std::back_inserter(feeds ? to_.fed : to_.fetched));
    return absl::OkStatus();
  }

  const desc::Program& from_;
  PaddleProgram to_;
  absl::flat_hash_map<std::string_view, const desc::Variable*> declared_;  // In the first block.
  absl::flat_hash_set<std::string_view> anywhere_;
  absl::flat_hash_map<std::string_view, std::string> current_;
  absl::flat_hash_map<std::string, int> versions_;
  absl::flat_hash_set<int> walked_;
};

}  // namespace

bool LooksLikeProgramDesc(std::string_view bytes) {
  constexpr size_t kEnoughBytes = 4096;
  if (LooksBinary(bytes)) return true;
  const std::string start = DecodeText(bytes.substr(0, kEnoughBytes));
  std::string_view text = absl::StripLeadingAsciiWhitespace(start);
  while (text.starts_with('#') && text.find('\n') != std::string::npos) {
    text = absl::StripLeadingAsciiWhitespace(text.substr(text.find('\n')));
  }
  return text.starts_with("blocks");
}

absl::StatusOr<PaddleProgram> ReadProgramDesc(std::string_view bytes) {
  SW_ASSIGN_OR_RETURN(const desc::Program program, Parse(bytes));
  if (program.blocks().empty()) return BadInput("this Paddle program has no block");
  return ProgramDescReader(program).Run();
}

}  // namespace shardwright
