#include "ops/conv/filters.h"

#include "base/arithmetic.h"
#include "ops/conv/gather.h"

namespace mp {

FlippedFilters::FlippedFilters(const Values& weight, const ConvShape& shape, const Walks& phase)
    : Source(weight.traits(true)),
      weight_(weight),
      channels_last_(shape.channels_last),
      filters_(output_channels(shape).per_group),
      filter_values_(input_channels(shape).per_group * shape.taps()),
      row_stride_(channels_last_ ? 1 : shape.taps()),
      tap_offsets_(phase.weight_indices(shape)) {
  if (!channels_last_) return;
  for (int64_t& offset : tap_offsets_) offset *= input_channels(shape).per_group;
}

mp_block FlippedFilters::read(const mp_backend& backend, const Window& window, mp_dtype type,
                              void* staging) const {
  if (!rescales) return gather_as(backend, window, type, staging);
  Scratch scratch;
  auto* scales = scratch.take<float>(window.depth);
  const auto taps = static_cast<int64_t>(tap_offsets_.size());
  for (int64_t line = 0; line < window.depth; ++line) {
    const int64_t filter = channels_last_ ? (window.k + line) % filters_ : (window.k + line) / taps;
    scales[line] = weight_.blocks.data[window.batch * filters_ + filter];
  }
  char* gathered = scratch.take<char>(staging_bytes(window.depth, window.rows));
  const mp_block codes = gather_as(backend, window, weight_.type, gathered);
  const mp_rescale_args args{gathered,     staging,    window.depth, window.rows, codes.stride,
                             codes.stride, codes.type, type,         scales,      nullptr};
  backend.rescale(&args);
  return {staging, window.rows, window.depth, codes.stride, type, 1};
}

mp_block FlippedFilters::gather_as(const mp_backend& backend, const Window& window, mp_dtype type,
                                   void* staging) const {
  const Gather gather(backend, weight_, window, true, type, staging,
                      row_stride_ == 1 && window.rows >= 32);
  const auto taps = static_cast<int64_t>(tap_offsets_.size());
  const auto copy = [&](const LineRange& lines, int64_t filter, int64_t tap) {
    const int64_t source = (window.batch * filters_ + filter) * filter_values_ + tap_offsets_[tap] +
                           window.row * row_stride_;
    gather.copy(lines, 0, window.rows, source, filter_values_, row_stride_);
  };
  if (channels_last_) {
    for (int64_t line = 0; line < window.depth;) {
      const int64_t filter = (window.k + line) % filters_;
      const int64_t count = min(filters_ - filter, window.depth - line);
      copy({line, count}, filter, (window.k + line) / filters_);
      line += count;
    }
  } else {
    for (int64_t line = 0; line < min(taps, window.depth); ++line) {
      copy({line, ceil_div(window.depth - line, taps), taps}, (window.k + line) / taps,
           (window.k + line) % taps);
    }
  }
  return gather.finish();
}

}  // namespace mp
