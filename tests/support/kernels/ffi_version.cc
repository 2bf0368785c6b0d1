// An FFI handler that only reports the version of the headers that it claims to be built with.
#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, MAJOR, MINOR};
  return nullptr;
}
