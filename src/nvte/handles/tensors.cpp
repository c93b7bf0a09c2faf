#include "nvte/handles/tensors.hpp"

#include <cstdint>
#include <cstring>
#include <iterator>

#include "core/fail.hpp"
#include "nvte/errors.hpp"
#include "nvte/handles/payload.hpp"
#include "nvte/handles/table.hpp"

namespace fuse8::nvte {
namespace {

struct TensorRecord {
  static constexpr const char* kNoun = "tensor";
  static constexpr std::uintptr_t kTag = 0x54;

  Tensor tensor;
  bool row_scaled_nvfp4 = false;
  int nvfp4_e4m3_max = 448;
};

constinit HandleTable<TensorRecord> table;

const TensorRecord& record_or_fresh(NVTETensor handle) {
  if (handle != nullptr) return table.at(handle);
  static const TensorRecord fresh{};
  return fresh;
}

using BufferMember = SimpleTensor Tensor::*;

BufferMember buffer_member(NVTETensorParam param) {
  static constexpr BufferMember kMembers[] = {
      &Tensor::data,      &Tensor::columnwise_data,      &Tensor::scale,          &Tensor::amax,
      &Tensor::scale_inv, &Tensor::columnwise_scale_inv, &Tensor::columnwise_amax};
  const auto index = static_cast<std::size_t>(param);
  if (index >= std::size(kMembers)) {
    fail("param is {}; the buffers are 0 to 6, and the _v2 functions also take 7 to 9",
         static_cast<int>(param));
  }
  return kMembers[index];
}

// Field by field: a struct that was just put together is slow to copy, and a call reads dozens of these.
void give_buffer(const SimpleTensor& value, void* buffer, std::size_t bytes, std::size_t* written) {
  if (!offer_payload(sizeof(NVTEBasicTensor), buffer, bytes, written)) return;
  const auto put = [&](std::size_t offset, const auto& field) {
    std::memcpy(static_cast<char*>(buffer) + offset, &field, sizeof(field));
  };
  put(offsetof(NVTEBasicTensor, data_ptr), value.dptr);
  put(offsetof(NVTEBasicTensor, dtype), static_cast<NVTEDType>(value.dtype));
  put(offsetof(NVTEBasicTensor, shape), static_cast<NVTEShape>(value.shape));
}

NVTETensor create_tensor(NVTEScalingMode mode) {
  NVTETensor handle = table.create();
  table.at(handle).tensor.scaling_mode = mode;
  return handle;
}

void require_list(const NVTETensor* tensors, std::size_t count) {
  if (tensors == nullptr && count != 0) fail("tensors is null; it needs room for {} handles", count);
}

void destroy_tensors(const NVTETensor* tensors, std::size_t count) {
  require_list(tensors, count);
  // A stale handle is refused before any other is destroyed.
  for (std::size_t k = 0; k < count; ++k) record_or_fresh(tensors[k]);
  for (std::size_t k = 0; k < count; ++k) {
    if (tensors[k] != nullptr) table.destroy(tensors[k]);
  }
}

void create_tensors(NVTEScalingMode mode, NVTETensor* tensors, std::size_t count) {
  require_list(tensors, count);
  std::size_t created = 0;
  try {
    for (; created < count; ++created) tensors[created] = create_tensor(mode);
  } catch (...) {
    destroy_tensors(tensors, created);
    throw;
  }
}

NVTETensor* slots_of(NVTETensorPack* pack) {
  if (pack == nullptr) fail("pack is null; an NVTETensorPack is needed");
  return pack->tensors;
}

}  // namespace

const Tensor& tensor_at(NVTETensor handle) { return table.at(handle).tensor; }

const Tensor& tensor_or_fresh(NVTETensor handle) { return record_or_fresh(handle).tensor; }

void get_member(const Tensor& tensor, NVTETensorParam param, void* buffer, std::size_t bytes,
                std::size_t* written) {
  if (param == kNVTEWithGEMMSwizzledScales) {
    give_payload<std::uint8_t>(tensor.with_gemm_swizzled_scales, buffer, bytes, written);
  } else {
    give_buffer(tensor.*buffer_member(param), buffer, bytes, written);
  }
}

void set_member(Tensor& tensor, NVTETensorParam param, const void* buffer, std::size_t bytes) {
  if (param == kNVTEWithGEMMSwizzledScales) {
    tensor.with_gemm_swizzled_scales = take_payload<std::uint8_t>(buffer, bytes) != 0;
  } else {
    SimpleTensor& member = tensor.*buffer_member(param);
    member = SimpleTensor(take_payload<NVTEBasicTensor>(buffer, bytes));
  }
}

void get_param(NVTETensor handle, NVTETensorParam param, void* buffer, std::size_t bytes,
               std::size_t* written) {
  const TensorRecord& record = record_or_fresh(handle);
  if (param == kNVTERowScaledNVFP4) {
    give_payload<std::uint8_t>(record.row_scaled_nvfp4, buffer, bytes, written);
  } else if (param == kNVTENVFP4E4M3Max) {
    give_payload(record.nvfp4_e4m3_max, buffer, bytes, written);
  } else {
    get_member(record.tensor, param, buffer, bytes, written);
  }
}

void set_param(NVTETensor handle, NVTETensorParam param, const void* buffer, std::size_t bytes) {
  TensorRecord& record = table.at(handle);
  if (param == kNVTERowScaledNVFP4) {
    record.row_scaled_nvfp4 = take_payload<std::uint8_t>(buffer, bytes) != 0;
  } else if (param == kNVTENVFP4E4M3Max) {
    const int largest = take_payload<int>(buffer, bytes);
    if (largest != 0 && largest != 256 && largest != 448 && largest != 114688) {
      fail("kNVTENVFP4E4M3Max is {}; it needs to be 0, 256, 448 or 114688", largest);
    }
    record.nvfp4_e4m3_max = largest;
  } else {
    set_member(record.tensor, param, buffer, bytes);
  }
}

extern "C" {

NVTETensor nvte_create_tensor(NVTEScalingMode scaling_mode) {
  return guarded(__func__, [&] { return create_tensor(scaling_mode); });
}

void nvte_create_tensors(NVTEScalingMode scaling_mode, NVTETensor* tensors, size_t count) {
  guarded(__func__, [&] { create_tensors(scaling_mode, tensors, count); });
}

void nvte_tensor_pack_create(NVTETensorPack* pack) {
  guarded(__func__,
          [&] { create_tensors(NVTE_DELAYED_TENSOR_SCALING, slots_of(pack), NVTETensorPack::MAX_SIZE); });
}

void nvte_destroy_tensor(NVTETensor tensor) {
  guarded(__func__, [&] { destroy_tensors(&tensor, 1); });
}

void nvte_destroy_tensors(NVTETensor* tensors, size_t count) {
  guarded(__func__, [&] { destroy_tensors(tensors, count); });
}

void nvte_tensor_pack_destroy(NVTETensorPack* pack) {
  guarded(__func__, [&] { destroy_tensors(slots_of(pack), NVTETensorPack::MAX_SIZE); });
}

void nvte_set_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, const void* buffer, size_t bytes) {
  guarded(__func__, [&] { set_param(tensor, param, buffer, bytes); });
}

void nvte_get_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, void* buffer, size_t bytes,
                              size_t* written) {
  guarded(__func__, [&] { get_param(tensor, param, buffer, bytes, written); });
}

void nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param, const NVTEBasicTensor* value) {
  guarded(__func__, [&] {
    SimpleTensor& member = table.at(tensor == nullptr ? nullptr : *tensor).tensor.*buffer_member(param);
    member = SimpleTensor(take_payload<NVTEBasicTensor>(value, sizeof(NVTEBasicTensor)));
  });
}

NVTEBasicTensor nvte_get_tensor_param(NVTETensor tensor, NVTETensorParam param) {
  return guarded(__func__,
                 [&]() -> NVTEBasicTensor { return tensor_or_fresh(tensor).*buffer_member(param); });
}

}  // extern "C"
}  // namespace fuse8::nvte
