// softmax(Q K^T) V, block by block, so that the scores are never held.
#pragma once

#include <optional>

#include "backends/context.h"
#include "gemm/matrix.h"
#include "ops/dropout.h"
#include "ops/view.h"
#include "ops/visible_keys.h"

namespace mp {

// A query's row of the mask, if there is one, and the keys that it may see.
struct Sight {
  const char* mask;
  Keys keys;
  int64_t line;  // of dropout
};

// The views are [batch, heads, length, features], with adjacent features. Keys and values may have
// fewer heads, each of which serves a run of the query's. A query that sees no key gets zeros.
struct Attention {
  View query, key, value, result;
  // [batch, heads, queries, keys], with adjacent keys. It is added or, if bool, true where visible.
  std::optional<View> mask;
  std::optional<float> scale;  // 1 / sqrt(features) if it is not given
  float cap;                   // logits are cap * tanh(score / cap), unless it is 0
  bool causal;                 // query i sees the keys up to i
  // What queries, keys and values are rounded to. With bf16, a bf16 unit rounds the weights too.
  mp_dtype format;
  bool may_round;  // to bf16 in place of `format`, where a bf16 unit is then used
  // fp32 [batch, heads, queries, 1], for stock's backward pass. It is 0 for a query that sees no
  // key.
  std::optional<View> logsumexp = std::nullopt;
  std::optional<Dropout> dropout = std::nullopt;  // of the weights

  // Throws std::invalid_argument if the views do not fit each other.
  void check() const;
  [[nodiscard]] float logit_scale() const;
  // That of the `previous` query saves a second look at the same row of the mask.
  [[nodiscard]] Sight sight(int64_t batch, int64_t head, int64_t position,
                            const Sight& previous) const;
};

inline char* head_of(const View& view, int64_t batch, int64_t head, int64_t position = 0) {
  return view.data +
         (batch * view.strides[0] + head * view.strides[1] + position * view.strides[2]) *
             size_of(view.type);
}

// fp32 as a format rounds nothing.
inline Values rounded_to(mp_dtype format, const View& view, const char* data) {
  return {data, view.type, format == MP_F32 ? view.type : format};
}

void attend(const Context& context, const Attention& call);

}  // namespace mp
