// The parts of a random call.
#pragma once

#include "harness/draws.hpp"
#include "harness/norms.hpp"

namespace fuse8::test {

// An `aligned` call has whole vectors at aligned addresses, which on the GPU selects other kernels.
Placement draw_placement(Dice& dice, bool aligned);

// Around the edges of tiles and blocks, with a few that are empty, long or tall.
Shape draw_shape(Dice& dice, bool aligned);

// Around the widths at which the norms change kernels. It has at least one column.
Shape draw_norm_shape(Dice& dice, bool aligned);

int draw_sm_budget(Dice& dice);
ScaleRule draw_rule(Dice& dice);
SumsSpec draw_sums(Dice& dice);
SourceSpec draw_source(Dice& dice);

// FP8 data in at least one direction.
OutputSpec draw_fp8_output(Dice& dice);

// That, high-precision data, or only an amax.
OutputSpec draw_output(Dice& dice);

ForwardSpec draw_forward(Dice& dice, bool aligned, Specials specials);
BackwardSpec draw_backward(Dice& dice, bool aligned, Specials specials);

}  // namespace fuse8::test
