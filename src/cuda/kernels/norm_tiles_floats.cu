#include "cuda/kernels/norm_tiles_kernel.cuh"

namespace fuse8::cuda {
template Kernel<NormTilesParams> norm_tiles_kernel<SinkKind::Floats>(Variant, const RowGeometry&);
}
