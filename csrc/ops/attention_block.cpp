#include "ops/attention_block.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace mp {
namespace {

// With heads of 64 features, packed keys and values then take 128 KB.
constexpr int64_t kBlockKeys = 256;

int64_t padded_cols(const mp_gemm_kernel* kernel, int64_t cols) {
  return odd_stride(round_up(cols, kernel != nullptr ? kernel->nr : 1));
}

}  // namespace

AttentionBlock::AttentionBlock(const Backend& backend, const mp_gemm_kernel* kernel,
                               const float* queries, int64_t rows, const Head& keys,
                               const Head& values, Scratch& scratch)
    : length(kernel != nullptr ? min(kBlockKeys, kernel->depth_block) : kBlockKeys),
      height(kernel != nullptr ? kernel->mr : rows),
      scores_stride(padded_cols(kernel, length)),
      sums_stride(padded_cols(kernel, values.features)),
      scores(scratch.take_zeroed<float>(height * scores_stride)),
      sums(scratch.take_zeroed<float>(round_up(rows, height) * sums_stride)),
      backend_(backend),
      kernel_(kernel),
      type_(kernel != nullptr && kernel == backend.gemm_bf16 ? MP_BF16 : MP_F32),
      queries_(queries),
      keys_(keys),
      values_(values),
      // Values that are one element apart are read as lines along the keys.
      staging_(scratch.take<char>(max(staging_bytes(length, max(keys.features, values.features)),
                                      staging_bytes(values.features, length)))) {
  if (kernel == nullptr) return;
  unit_.emplace(backend, kernel);
  const int64_t each = panel_bytes(height, keys.features);
  query_panels_ = scratch.take<char>(ceil_div(rows, height) * each);
  key_panels_ =
      scratch.take<char>(ceil_div(length, kernel->nr) * panel_bytes(kernel->nr, keys.features));
  value_panels_ =
      scratch.take<char>(ceil_div(values.features, kernel->nr) * panel_bytes(kernel->nr, length));
  weight_panel_ = scratch.take<char>(panel_bytes(height, length));
  const int64_t stride = staging_stride(keys.features);
  for (int64_t row = 0; row < rows; row += height) {
    pack_rows(queries + row * stride, min(height, rows - row), keys.features, stride,
              query_panels_ + row / height * each);
  }
}

int64_t AttentionBlock::panel_bytes(int64_t width, int64_t depth) const {
  return width * round_up(depth, 32) * size_of(type_);
}

void AttentionBlock::pack_rows(const float* from, int64_t rows, int64_t depth, int64_t stride,
                               char* to) const {
  Scratch scratch;
  const MatrixSource source({from, MP_F32, type_}, stride, 1);
  char* const staging = type_ == MP_F32 ? nullptr : scratch.take<char>(staging_bytes(rows, depth));
  const mp_pack_args args{source.read(backend_, {0, 0, rows, 0, depth}, type_, staging), to,
                          panel_bytes(height, depth), nullptr};
  kernel_->pack_a(&args);
}

void AttentionBlock::load(int64_t first_key, int64_t count) {
  first_key_ = first_key;
  loaded_ = count;
  if (kernel_ == nullptr) return;
  const mp_pack_args keys{
      MatrixSource(keys_.values, keys_.stride, 1)
          .read(backend_, {0, first_key, count, 0, keys_.features}, type_, staging_),
      key_panels_, panel_bytes(kernel_->nr, keys_.features), nullptr};
  kernel_->pack_b(&keys);
  const mp_pack_args values{
      MatrixSource(values_.values, 1, values_.stride)
          .read(backend_, {0, 0, values_.features, first_key, count}, type_, staging_),
      value_panels_, panel_bytes(kernel_->nr, length), nullptr};
  kernel_->pack_b(&values);
}

void AttentionBlock::multiply_keys(int64_t row, int64_t rows, int64_t count) const {
  const int64_t depth = keys_.features;
  if (kernel_ == nullptr) {
    const MatrixSource source(keys_.values, keys_.stride, 1);
    std::fill_n(scores, rows * scores_stride, 0.0F);
    const mp_few_rows_args args{
        queries_,
        source.read(backend_, {0, first_key_, count, 0, depth}, source.cheapest_type, staging_),
        scores,
        rows,
        staging_stride(depth),
        scores_stride};
    return backend_.few_rows(&args);
  }
  mp_multiply_args args{};
  args.c = scores;
  args.rows = rows;
  args.cols = count;
  args.b_panel_bytes = panel_bytes(kernel_->nr, depth);
  args.c_stride = scores_stride;
  args.upcoming = value_panels_;
  for (int64_t k = 0; k < depth; k += kernel_->depth_block) {
    args.a = query_panels_ + row / height * panel_bytes(height, depth) + panel_bytes(height, k);
    args.b = key_panels_ + panel_bytes(kernel_->nr, k);
    args.depth = min(kernel_->depth_block, depth - k);
    args.accumulate = k > 0 ? 1 : 0;
    kernel_->multiply(&args);
  }
}

void AttentionBlock::multiply_values(int64_t row, int64_t rows, int64_t count) const {
  if (kernel_ == nullptr) {
    const MatrixSource source(values_.values, 1, values_.stride);
    const mp_few_rows_args args{scores,
                                source.read(backend_, {0, 0, values_.features, first_key_, count},
                                            source.cheapest_type, staging_),
                                sums,
                                rows,
                                scores_stride,
                                sums_stride};
    return backend_.few_rows(&args);
  }
  mp_multiply_args args{};
  args.a = weight_panel_;
  args.b = value_panels_;
  args.c = sums + row * sums_stride;
  args.rows = rows;
  args.cols = values_.features;
  // A panel can be cut only between its pieces of 32.
  args.depth = min(round_up(count, 32), loaded_);
  args.b_panel_bytes = panel_bytes(kernel_->nr, length);
  args.c_stride = sums_stride;
  args.accumulate = 1;
  args.upcoming = key_panels_;
  pack_rows(scores, rows, args.depth, scores_stride, weight_panel_);
  kernel_->multiply(&args);
}

}  // namespace mp
