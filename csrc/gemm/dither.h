// The fixed noise that the block-integer route adds before it rounds to int16.
//
// Rounding to nearest lets the residuals of equal values line up, and no cheap estimate sees
// that. With uniform noise in (-1/2, 1/2), whole numbers stay exact and every other residual has
// mean zero whatever the input, so the error's variance follows from norms alone.
#pragma once

#include <cstdint>

namespace mp {

// MP_DITHER_PERIOD values and a repeat of their start. Each operand (0 or 1) has its own.
const float* dither_table(int operand);

// Neighbouring rows, and successive blocks of a row, read different parts of the table.
constexpr int64_t dither_phase(int64_t row, int64_t block) { return row + 27 * block; }

}  // namespace mp
