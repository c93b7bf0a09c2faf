#include "cuda/kernels/tile_kernel.cuh"

namespace fuse8::cuda {
template Kernel<TileParams> tile_kernel<Values>(Variant);
}
