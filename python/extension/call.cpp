#include "call.hpp"

#include <algorithm>
#include <array>

namespace fuse8::python {
namespace {

// Never released, like the names below, since threads may still call while the interpreter ends.
struct Bindings {
  std::array<Arg, static_cast<std::size_t>(DType::I64) + 1> dtypes;
  Arg readable, allocator, current_stream;
} pytorch;

Arg interned(const char* name) { return PyUnicode_InternFromString(name); }

// Those that every tensor of every call is asked for.
struct Names {
  Arg data_ptr = interned("data_ptr");
  Arg dtype = interned("dtype");
  Arg get_device = interned("get_device");
  Arg is_contiguous = interned("is_contiguous");
  Arg is_cpu = interned("is_cpu");
  Arg is_neg = interned("is_neg");
  Arg shape = interned("shape");
};

const Names& names() {
  static const Names all;
  return all;
}

void* to_pointer(Arg address) {
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address));  // NOLINT(performance-no-int-to-ptr)
}

void* address_of(Arg tensor) { return to_pointer(tensor.attr(names().data_ptr)()); }
bool is_true(Arg value) { return value.ptr() == Py_True; }

}  // namespace

void bind(const nb::tuple& dtypes, Arg readable, Arg allocator, Arg current_stream) {
  for (std::size_t k = 0; k < pytorch.dtypes.size(); ++k) pytorch.dtypes[k] = nb::object(dtypes[k]).release();
  pytorch.readable = readable.inc_ref();
  pytorch.allocator = allocator.inc_ref();
  pytorch.current_stream = current_stream.inc_ref();
}

// Any other becomes a value that every operation refuses.
DType to_dtype(Arg dtype) {
  std::size_t index = 0;
  while (index < pytorch.dtypes.size() && !pytorch.dtypes[index].is(dtype)) ++index;
  return static_cast<DType>(index);
}

Arg from_dtype(DType dtype) { return pytorch.dtypes.at(static_cast<std::size_t>(dtype)); }

std::vector<std::int64_t> shape_of(Arg tensor) {
  const auto extents = nb::borrow<nb::tuple>(tensor.attr(names().shape));
  std::vector<std::int64_t> shape;
  shape.reserve(extents.size());
  for (const Arg extent : extents) shape.push_back(nb::cast<std::int64_t>(extent));
  return shape;
}

Format to_format(Arg format) {
  const nb::object block = format.attr("block");
  const bool blockwise = !block.is_none();
  return {to_dtype(format.attr("dtype")), blockwise ? nb::cast<int>(block[0]) : 0,
          blockwise ? nb::cast<int>(block[1]) : 0,
          to_dtype(format.attr("scale_dtype")) == DType::F32 ? ScaleType::F32 : ScaleType::E8M0,
          nb::cast<bool>(format.attr("swizzled"))};
}

Call::Call(Arg first) {
  if (!is_true(first.attr(names().is_cpu)))
    device_ = Device::cuda(nb::cast<int>(first.attr(names().get_device)()));
}

bool Call::is_on_device(Arg tensor) const {
  if (!device_.is_cuda()) return is_true(tensor.attr(names().is_cpu));
  return nb::cast<int>(tensor.attr(names().get_device)()) == device_.index();
}

View Call::matrix(Arg tensor) {
  if (tensor.is_none()) return {};
  const nb::object shape = tensor.attr(names().shape);
  View view(address_of(tensor), to_dtype(tensor.attr(names().dtype)), 1, 1, device_);
  for (const Arg extent : nb::borrow<nb::tuple>(shape)) {
    view.rows *= view.cols;
    view.row_stride = view.cols = nb::cast<std::int64_t>(extent);
  }
  // A zero tensor has no memory, and a negated view has the wrong signs in it.
  const bool is_plain = view.data != nullptr && is_true(tensor.attr(names().is_contiguous)()) &&
                        !is_true(tensor.attr(names().is_neg)());
  if (is_plain || view.rows == 0 || view.cols == 0) return view;
  const Arg readable = kept_.emplace_back(pytorch.readable(tensor, view.rows, view.cols));
  view.data = address_of(readable);
  return view.rows > 1 ? view.with_stride(nb::cast<std::int64_t>(readable.attr("stride")(0))) : view;
}

View Call::vector(Arg tensor) {
  return matrix(tensor.is_none() ? tensor : kept_.emplace_back(tensor.attr("reshape")(-1)));
}

Scales Call::scales(Arg tensor) {
  const View view = matrix(tensor.is_none() ? tensor : kept_.emplace_back(tensor.attr("contiguous")()));
  return view.present() ? Scales{view.data, view.rows, view.cols} : Scales{};
}

Output Call::output(Arg values, Arg cast) {
  if (!nb::hasattr(values, "rowwise")) return {.rowwise = matrix(values)};
  const Format format = to_format(values.attr("format"));
  Output out =
      output_to({format, matrix(values.attr("rowwise")), scales(values.attr("rowwise_scale_inv"))},
                {format, matrix(values.attr("columnwise")), scales(values.attr("columnwise_scale_inv"))});
  if (cast.is_none()) return out;
  out.rule = {nb::cast<bool>(cast.attr("power_of_two")), nb::cast<float>(cast.attr("amax_epsilon"))};
  out.scale = static_cast<const float*>(vector(cast.attr("scale")).data);
  out.amax = static_cast<float*>(vector(values.attr("amax")).data);
  if (!format.is_blockwise() && out.scale == nullptr) {
    out.scaling = cast.attr("amax").is_none() ? Scaling::Current : Scaling::FromAmax;
  }
  return out;
}

std::pair<nb::object, View> Call::allocate(std::span<const std::int64_t> shape, DType dtype) {
  if (!allocator_.is_valid()) allocator_ = pytorch.allocator(device_.is_cuda() ? device_.index() : -1);
  const auto count = static_cast<Py_ssize_t>(shape.size());
  const nb::object sizes = nb::steal(PyTuple_New(count)), strides = nb::steal(PyTuple_New(count));
  std::int64_t stride = 1, rows = 1;
  for (Py_ssize_t k = count - 1; k >= 0; --k) {
    PyTuple_SetItem(sizes.ptr(), k, PyLong_FromLongLong(shape[k]));
    PyTuple_SetItem(strides.ptr(), k, PyLong_FromLongLong(stride));
    stride *= std::max<std::int64_t>(shape[k], 1);
    rows *= k + 1 < count ? shape[k] : 1;
  }
  nb::object tensor = allocator_(sizes, strides, from_dtype(dtype));
  const View view(address_of(tensor), dtype, rows, shape.back(), device_);
  return {std::move(tensor), view};
}

// The caching allocator knows streams and graph capture, so each call takes its own workspace from it.
Context Call::context(std::size_t workspace_bytes) {
  Context context;
  if (device_.is_cuda()) context.stream = to_pointer(pytorch.current_stream(device_.index()));
  if (workspace_bytes > 0) {
    auto [tensor, view] = allocate({{static_cast<std::int64_t>(workspace_bytes)}}, DType::Byte);
    kept_.push_back(std::move(tensor));
    context.workspace = {view.data, workspace_bytes};
  }
  return context;
}

}  // namespace fuse8::python
