#include "cuda/kernels/list_kernel.cuh"

namespace fuse8::cuda {
template Kernel<ListParams<kLongList>> list_kernel<kLongList>(Variant);
}
