// Compiled once for each instruction set, with FUSE8_ISA naming its namespace.
//
// Code in this folder may call only its own functions and always-inlined ones. Any other inline function or
// template, those of std:: included, would be emitted with AVX2, and the linker could give that copy to
// everyone.
#include "cpu/kernels.hpp"

#include "cpu/isa/convert.hpp"
#include "cpu/isa/elementwise.hpp"
#include "cpu/isa/gemm.hpp"
#include "cpu/isa/loss.hpp"
#include "cpu/isa/norm.hpp"
#include "cpu/isa/transpose.hpp"

namespace fuse8::cpu::FUSE8_ISA {

const Kernels kKernels = {
    .widen = widen,
    .narrow = narrow,
    .transpose_tile = transpose_tile,
    .activation_value = activation_value,
    .activation_slope = activation_slope,
    .add = add,
    .multiply = multiply,
    .multiply_all = multiply_all,
    .largest_magnitude = largest_magnitude,
    .raise_maxima = raise_maxima,
    .moments = moments,
    .grad_sums = grad_sums,
    .apply_gamma_mode = apply_gamma_mode,
    .normalize = normalize,
    .input_grad = input_grad,
    .softmax_sums = softmax_sums,
    .logit_grad = logit_grad,
    .gemm = gemm,
};

}  // namespace fuse8::cpu::FUSE8_ISA
