#include "cuda/kernels/list_kernel.cuh"

namespace fuse8::cuda {
template Kernel<ListParams<kShortList>> list_kernel<kShortList>(Variant);
}
