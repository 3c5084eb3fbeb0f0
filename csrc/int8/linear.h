// Linear layers on int8 weights.
#pragma once

#include "int8/product.h"

namespace mp {

// Dense rows of a float type, or of int8 codes that are taken as they are.
struct InputRows {
  const void* data;
  mp_dtype type;
  int64_t count;
};

// No size may be 0.
void int8_linear(const Context& context, const InputRows& input, const Coding& coding,
                 const Int8Layer& layer, const Int8Output& output);

}  // namespace mp
