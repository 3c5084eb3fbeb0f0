// Attention, and programs whose formulas follow a product and a norm.
#include <cmath>

#include "base/arithmetic.h"
#include "case.h"
#include "ops/attention_gradient.h"
#include "program/instructions.h"

namespace mp {
namespace {

View dense_heads(const Buffer& buffer, int64_t heads, int64_t length, int64_t features) {
  return {buffer.as<char>(),
          buffer.array.type,
          4,
          {1, heads, length, features},
          {0, length * features, features, 1}};
}

void require_near(double actual, double expected, double tolerance, const char* what) {
  if (!(std::abs(actual - expected) <= tolerance)) require(false, std::string(what) + " is wrong");
}

// Each query's weights add up to 1, so the values' gradients add up to the result's.
void check_value_gradients(Case& test, Attention call) {
  const Numbers gradient = test.numbers(call.query.type, call.result.count());
  call.result.data = gradient.buffer.as<char>();
  call.result.type = call.query.type;
  const auto like = [](View view, const Buffer& buffer) {
    view.data = buffer.as<char>();
    view.type = MP_F32;
    return view;
  };
  const Buffer query = test.buffer(MP_F32, call.query.count());
  const Buffer key = test.buffer(MP_F32, call.key.count());
  const Buffer value = test.buffer(MP_F32, call.value.count());
  attend_backward(test.context, call,
                  {like(call.query, query), like(call.key, key), like(call.value, value)});
  double difference = 0;
  double size = 0;
  for (int64_t i = 0; i < call.value.count(); ++i) difference += value.get(i);
  for (const double each : gradient.real) {
    difference -= each;
    size += std::abs(each);
  }
  require_near(difference, 0, size * (call.format == MP_BF16 ? 4e-3 : 1e-5), "a value's gradient");
}

}  // namespace

void try_attention(Case& test) {
  const int64_t shared = test.between(1, 2);
  const int64_t heads = shared * test.between(1, 3);
  const int64_t depth = test.size(70);
  const int64_t features = test.size(70);
  const int64_t keys = test.size(600);
  const int64_t queries =
      test.size(max(1, min(500, test.work / 4 / (heads * keys * (depth + features + 32)))));
  const mp_dtype type = test.float_type();
  const Numbers query = test.numbers(type, heads * queries * depth);
  const Numbers key = test.numbers(type, shared * keys * depth);
  const Numbers value = test.numbers(type, shared * keys * features);
  const Numbers mask = test.numbers(MP_F32, queries * keys, -1, 1);
  const Buffer result = test.buffer(MP_F32, heads * queries * features);
  const bool is_masked = test.one_in(2);
  Attention call{dense_heads(query.buffer, heads, queries, depth),
                 dense_heads(key.buffer, shared, keys, depth),
                 dense_heads(value.buffer, shared, keys, features),
                 dense_heads(result, heads, queries, features),
                 std::nullopt,
                 0x1p-7F,
                 0.0F,
                 test.one_in(2),
                 type,
                 false};
  if (is_masked) {
    View same_for_all = dense_heads(mask.buffer, heads, queries, keys);
    same_for_all.strides[1] = 0;
    call.mask = same_for_all;
  }
  attend(test.context, call);
  check_value_gradients(test, call);
  for (int64_t row = 0; row < heads * queries; ++row) {
    const int64_t first = row / queries / (heads / shared) * keys;
    std::vector<double> sums(features);
    double total = 0;
    for (int64_t at = 0; at < (call.causal ? min(keys, row % queries + 1) : keys); ++at) {
      double logit = is_masked ? mask.real[row % queries * keys + at] : 0;
      for (int64_t k = 0; k < depth; ++k)
        logit += query.real[row * depth + k] * key.real[(first + at) * depth + k] / 128;
      const double weight = std::exp(logit);
      total += weight;
      for (int64_t k = 0; k < features; ++k)
        sums[k] += weight * value.real[(first + at) * features + k];
    }
    for (int64_t k = 0; k < features; ++k) {
      require_near(result.get(row * features + k), sums[k] / total, type == MP_BF16 ? 0.03 : 1e-4,
                   "an attended value");
    }
  }
}

// RMSNorm of max(input x weight + residual, 0), in a buffer of the program's own.
void try_program(Case& test) {
  const auto [m, n, k] = test.sides();
  const Numbers input = test.numbers(test.float_type(), m * k);
  const Numbers weight = test.numbers(test.float_type(), n * k);
  const Numbers residual = test.numbers(test.float_type(), m * n);
  const Buffer result = test.buffer(MP_F32, m * n);
  using Kind = Term::Kind;
  const Formula rectified{4,
                          {2},
                          {{Kind::kProduced, 0, 0},
                           {Kind::kOperand, 0, 0},
                           {Kind::kFunction, MP_ADD, 0},
                           {Kind::kConstant, 0, 0},
                           {Kind::kFunction, MP_MAXIMUM, 0}}};
  const Program program{
      4,
      {{0, input.values.type, 0, {-1, k}, {k, 1}},
       {1, weight.values.type, 0, {n, k}, {k, 1}},
       {2, residual.values.type, 0, {-1, n, 1}, {n, 1, 1}},
       {3, MP_F32, 0, {-1, n, 1}, {n, 1, 1}},
       {4, MP_F32, 0, {-1, n, 1}, {n, 1, 1}},
       {4, MP_F32, 0, {-1, n}, {n, 1}}},
      {make_layer({0, 1, {}, {}, {}, MP_BF16, true, {}}, rectified),
       make_norm(
           5, false, 1.0F, {3, {}, {{Kind::kProduced, 0, 0}}},
           n <= MP_INT8_DEPTH ? std::optional(Reuse{0, {Coding::Rule::kDynamic}}) : std::nullopt)}};
  std::vector<Memory> tensors;
  for (const Buffer* buffer : {&input.buffer, &weight.buffer, &residual.buffer, &result}) {
    tensors.push_back({buffer->as<char>(), buffer->array.count * size_of(buffer->array.type)});
  }
  Run run(program, test.context, {m});
  std::vector<char> arena(run.arena_bytes());
  run.execute(tensors, arena.data(), [] { return false; }, [] {});

  std::vector<double> sums = residual.real;
  add_products(input.real, false, weight.real, false, {m, n, k}, sums.data());
  for (int64_t row = 0; row < m; ++row) {
    double variance = 1;
    for (int64_t col = 0; col < n; ++col)
      variance += std::pow(std::max(sums[row * n + col], 0.0), 2) / static_cast<double>(n);
    for (int64_t at = row * n; at < (row + 1) * n; ++at) {
      const double expected = std::max(sums[at], 0.0) / std::sqrt(variance);
      require_near(result.get(at), expected, 1e-4 * expected, "a normalised value");
    }
  }
}

}  // namespace mp
