// A tensor argument of an operation, and its translation into a view.
//
// Only what the translation would lose is checked here. The C++ API checks extents, dtypes and pointers.
#pragma once

#include <initializer_list>

#include "fuse8/context.hpp"
#include "fuse8/view.hpp"
#include "nvte/library.hpp"

namespace fuse8::nvte {

class Operand {
 public:
  // Refuses a null or destroyed handle.
  Operand(const char* name, const Handle& handle);

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] NVTEScalingMode mode() const { return mode_; }
  // The rowwise data, fetched once. Everything else is fetched when it is asked for.
  [[nodiscard]] const NVTEBasicTensor& data() const { return data_; }
  [[nodiscard]] NVTEBasicTensor buffer(NVTETensorParam param) const;
  [[nodiscard]] bool swizzled() const;

  // The answer to a workspace query. The pointer stays.
  void request(NVTEDType dtype, const NVTEShape& shape) const;

 private:
  const char* name_;
  Handle handle_;
  NVTEScalingMode mode_;
  NVTEBasicTensor data_;
};

struct Call {
  Device device{};
  // A workspace query. Its tensors need their shapes and dtypes, but no scales.
  bool query = false;
};

// The first non-null pointer in the tensor, or null.
const void* first_pointer(const Operand& tensor);

// The first non-null buffer picks the device.
Call locate(std::initializer_list<const Operand*> tensors, bool query = false);

// The rowwise data, whatever else the tensor holds.
View raw_matrix(const Operand& tensor, const Call& call);

// The rowwise data of a tensor that is not quantized.
View plain_matrix(const Operand& tensor, const Call& call);

// The same for [n], as one row. Absent data is the empty vector, which it cannot be told from.
View plain_vector(const Operand& tensor, const Call& call);

// The pointer of a buffer that must hold one Float32, unless that pointer is null.
float* scalar(const Operand& tensor, NVTETensorParam param);

Workspace as_workspace(const Operand& workspace);

void require_present(const Operand& tensor, NVTETensorParam param, const NVTEBasicTensor& buffer);
void require_no_scales(const Operand& tensor);
void require_per_tensor_mode(const Operand& tensor);

// These two pass absent rowwise data, since an output may have columnwise data alone.
void require_two_dims(const Operand& tensor);
void require_shape_of(const Operand& model, const Operand& tensor);

}  // namespace fuse8::nvte
