// How fast a backend is, as far as planning a product needs to know.
#pragma once

namespace mp {

struct Rates {
  // Multiply-adds in a cycle. They are 0 for a unit that the backend lacks.
  double fma, int16, bf16, int8;
  // The time of vector work such as packing, as a multiple of AVX2's.
  double vector_time;
};

}  // namespace mp
