#include <algorithm>
#include <ranges>

#include "absl/status/status.h"
#include "service/api/protoset.h"
#include "service/server/health.h"
#include "shardwright/v1/flag.pb.h"

namespace shardwright {

namespace pb = google::protobuf;

grpc::reflection::v1::ServerReflectionResponse Reflect(
    const grpc::reflection::v1::ServerReflectionRequest& request,
    const std::vector<const pb::ServiceDescriptor*>& services) {
  grpc::reflection::v1::ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  if (request.has_list_services()) {
    for (const pb::ServiceDescriptor* service : services) {
      response.mutable_list_services_response()->add_service()->set_name(service->full_name());
    }
    return response;
  }
  const pb::DescriptorPool& pool = *pb::DescriptorPool::generated_pool();
  // The protos have one extension.
  const pb::FieldDescriptor& flag =
      *pool.FindExtensionByNumber(pb::FieldOptions::descriptor(), v1::kFlagFieldNumber);
  const std::string_view extended = flag.containing_type()->full_name();
  const bool asks_for_flag =
      request.file_containing_extension().containing_type() == extended &&
      request.file_containing_extension().extension_number() == flag.number();
  const std::string wanted(asks_for_flag ? flag.full_name() : request.file_containing_symbol());
  // Only the services' own files are searched, since the pool remembers each name that it lacks.
  const auto holds = [&](const pb::FileDescriptorProto& file, const std::string& symbol) {
    const auto within = [&](const auto& part) {
      return (symbol + ".").starts_with(file.package() + "." + part.name() + ".");
    };
    return std::ranges::any_of(file.message_type(), within) ||
           std::ranges::any_of(file.enum_type(), within) ||
           std::ranges::any_of(file.extension(), within) ||
           std::ranges::any_of(file.service(), within);
  };
  for (const pb::ServiceDescriptor* service : services) {
    for (const pb::FileDescriptorSet set = Protoset(*service->file());
         const pb::FileDescriptorProto& file : set.file()) {
      if (const std::string& type = request.all_extension_numbers_of_type(); holds(file, type)) {
        auto& numbers = *response.mutable_all_extension_numbers_response();
        numbers.set_base_type_name(type);
        if (type == extended) numbers.add_extension_number(flag.number());
        return response;
      }
      if (file.name() != request.file_by_filename() && !holds(file, wanted)) {
        continue;
      }
      const pb::FileDescriptorSet found = Protoset(*pool.FindFileByName(file.name()));
      for (const pb::FileDescriptorProto& each : found.file() | std::views::reverse) {
        response.mutable_file_descriptor_response()->add_file_descriptor_proto(
            each.SerializeAsString());
      }
      return response;
    }
  }
  response.mutable_error_response()->set_error_code(static_cast<int>(absl::StatusCode::kNotFound));
  response.mutable_error_response()->set_error_message("there is no such file, name or extension");
  return response;
}

}  // namespace shardwright
