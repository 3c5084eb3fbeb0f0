// The entries of mp_backend. This one list drives borrowing, naming and checking, so a new entry
// needs only a line here and its check_NAME in verify/.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mixprec/kernels.h"

#define MP_ENTRIES(X)    \
  X(convert)             \
  X(transpose)           \
  X(epilogue)            \
  X(few_rows)            \
  X(quantize)            \
  X(measure)             \
  X(gemm_f32)            \
  X(gemm_i16)            \
  X(gemm_bf16)           \
  X(depthwise)           \
  X(depthwise_gradient)  \
  X(block_cast)          \
  X(update)              \
  X(round_i8)            \
  X(finish_i8)           \
  X(gemm_i8)             \
  X(rescale)             \
  X(few_rows_scaled)     \
  X(sink)                \
  X(quantize_transposed) \
  X(direct_bf16)         \
  X(round_i16)           \
  X(gemm_codes)          \
  X(block_encode)        \
  X(round_image)         \
  X(pointwise)           \
  X(normalize)           \
  X(softmax)             \
  X(direct_f32)          \
  X(correlate)           \
  X(normalize_gradient)  \
  X(dropout)             \
  X(rotate)              \
  X(moments)             \
  X(multiply_i4)         \
  X(few_rows_i4)         \
  X(widen_i4)            \
  X(batch_norm)          \
  X(indirect_bf16)       \
  X(depthwise_bf16)

namespace mp {

#define MP_ENUMERATOR(name) name,
enum class Entry : uint8_t { MP_ENTRIES(MP_ENUMERATOR) kCount };
#undef MP_ENUMERATOR

constexpr size_t kEntryCount = static_cast<size_t>(Entry::kCount);
constexpr size_t kTableHeaderBytes = offsetof(mp_backend, convert);

static_assert(sizeof(mp_backend) == kTableHeaderBytes + kEntryCount * sizeof(void*),
              "MP_ENTRIES must list every entry of mp_backend");

// Calls visit(Entry, its name, the pointer to its member) for each entry.
template <class Visit>
void for_each_entry(Visit visit) {
#define MP_VISIT(name) visit(Entry::name, #name, &mp_backend::name);
  MP_ENTRIES(MP_VISIT)
#undef MP_VISIT
}

}  // namespace mp
