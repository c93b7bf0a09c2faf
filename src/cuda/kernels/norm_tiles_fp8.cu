#include "cuda/kernels/norm_tiles_kernel.cuh"

namespace fuse8::cuda {
template Kernel<NormTilesParams> norm_tiles_kernel<SinkKind::Fp8>(Variant, const RowGeometry&);
}
