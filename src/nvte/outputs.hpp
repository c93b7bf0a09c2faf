// The translation of a tensor that may be quantized.
#pragma once

#include "fuse8/output.hpp"
#include "nvte/operand.hpp"
#include "nvte/settings.hpp"

namespace fuse8::nvte {

// The data, its scaling and its inverse scales: all that it takes to read the tensor.
Output stored_data(const Operand& tensor, const Call& call);

// The same, with the scale, the amax and the settings that writing it takes.
Output destination(const Operand& tensor, const Call& call, const Settings& settings = {});

// The destination of one value for each element of `input`, which can have any rank.
Output destination_like(const Operand& input, const Operand& tensor, const Call& call,
                        const Settings& settings = {});

}  // namespace fuse8::nvte
