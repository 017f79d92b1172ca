// Our JSON writer against protobuf's, on messages filled at random.
#include <google/protobuf/json/json.h>

#include <cmath>

#include "base/limits.h"
#include "formats/json.h"
#include "shardwright/v1/graph.pb.h"
#include "shardwright/v1/plan.pb.h"
#include "tests/support/expect.h"

namespace shardwright {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

void Fill(pb::Message& message, Random& random);

void Put(pb::Message& message, const Field* field, Random& random) {
  using R = pb::Reflection;
  const R& reflection = *message.GetReflection();
  const auto put = [&](auto set, auto add, auto value) {
    (reflection.*(field->is_repeated() ? add : set))(&message, field, value);
  };
  const auto text = random.Pick<std::string>({"", "S(0), x", "<a>\"\\/&'", "\n\t\x7f", "é\u2028"});
  switch (field->cpp_type()) {
    case Field::CPPTYPE_MESSAGE:
      return Fill(field->is_repeated() ? *reflection.AddMessage(&message, field)
                                       : *reflection.MutableMessage(&message, field),
                  random);
    case Field::CPPTYPE_STRING:
      return field->is_repeated() ? reflection.AddString(&message, field, text)
                                  : reflection.SetString(&message, field, text);
    case Field::CPPTYPE_ENUM:
      return put(&R::SetEnumValue, &R::AddEnumValue, random.Between(0, 6));
    case Field::CPPTYPE_INT32:
      return put(&R::SetInt32, &R::AddInt32, random.Between(-9, 99));
    case Field::CPPTYPE_INT64:
      return put(&R::SetInt64, &R::AddInt64, random.Between(-2, 2) * kSaturated);
    case Field::CPPTYPE_UINT64:
      return put(&R::SetUInt64, &R::AddUInt64, ~uint64_t{0});
    case Field::CPPTYPE_BOOL:
      return put(&R::SetBool, &R::AddBool, random.OneIn(2));
    case Field::CPPTYPE_DOUBLE:
      return put(&R::SetDouble, &R::AddDouble,
                 random.Pick<double>({0, 0.1, -3, 1.0 / 3, kInfinity, -kInfinity}) *
                     std::pow(10, random.Between(-20, 20)));
    default:
      return;
  }
}

void Fill(pb::Message& message, Random& random) {
  const pb::Descriptor& type = *message.GetDescriptor();
  if (type.full_name() == "google.protobuf.Value") {
    message.GetReflection()->SetDouble(&message, type.FindFieldByName("number_value"), 2.5);
    return;
  }
  for (int i = 0; i < type.field_count(); ++i) {
    const int most = type.field(i)->is_map() ? 1 : 2;
    for (int n = random.Between(0, most); n > 0; --n) Put(message, type.field(i), random);
  }
}

TEST(ToJson, WritesWhatProtobufDoes) {
  pb::json::PrintOptions options;
  options.add_whitespace = true;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    v1::Plan plan;
    v1::Graph graph;
    for (pb::Message* message : std::initializer_list<pb::Message*>{&plan, &graph}) {
      if (seed > 0) Fill(*message, random);
      std::string expected;
      ASSERT_TRUE(pb::json::MessageToJsonString(*message, &expected, options).ok()) << seed;
      ASSERT_EQ(Must(ToJson(*message)), expected) << seed;
    }
  }
}

}  // namespace
}  // namespace shardwright
