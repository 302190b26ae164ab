// Experts that no device holds.
#pragma once

#include <span>

#include "tasks.h"

namespace strata {

using ExpertNumbers = std::span<const int32_t>;  // see host_stacks.h; -1 is none

// Writes the slots of `out` that have a missed expert, and no others. `places` is as for `experts`.
void compute_missed(Runner run, const float* x, ExpertNumbers missed, size_t slots, float* out,
                    const int32_t* places = nullptr);

}  // namespace strata
