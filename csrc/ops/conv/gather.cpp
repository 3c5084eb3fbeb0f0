#include "ops/conv/gather.h"

#include <cstring>

#include "base/arithmetic.h"
#include "base/formats.h"

namespace mp {
namespace {

// The lines of one copy, in bytes.
struct ByteRuns {
  char* to;
  const char* from;
  int64_t count, to_stride, from_stride;
};

// Whole pieces, of which the last overlaps the one before: far cheaper than calls of memcpy.
template <int64_t Piece = 16>
void copy_runs(ByteRuns runs, int64_t bytes) {
  if constexpr (Piece > 1) {
    if (bytes < Piece) return copy_runs<Piece / 2>(runs, bytes);
  }
  const int64_t last = bytes - Piece;
  for (; runs.count > 0; --runs.count, runs.to += runs.to_stride, runs.from += runs.from_stride) {
    if (Piece == 16 && bytes > 64) {
      std::memcpy(runs.to, runs.from, bytes);
      continue;
    }
    if (Piece == 16 && bytes > 32) {
      std::memcpy(runs.to + min(16, last), runs.from + min(16, last), Piece);
      std::memcpy(runs.to + min(32, last), runs.from + min(32, last), Piece);
    }
    std::memcpy(runs.to, runs.from, Piece);
    std::memcpy(runs.to + last, runs.from + last, Piece);
  }
}

template <class Value>
void copy_strided(ByteRuns runs, int64_t length, int64_t step) {
  for (; runs.count > 0; --runs.count, runs.to += runs.to_stride, runs.from += runs.from_stride) {
    auto* __restrict to = reinterpret_cast<Value*>(runs.to);
    const auto* __restrict from = reinterpret_cast<const Value*>(runs.from);
    if (step == 2) {  // as a constant, it vectorises
      for (int64_t i = 0; i < length; ++i) to[i] = from[2 * i];
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < length; ++i) to[i] = from[step * i];
    }
  }
}

}  // namespace

Gather::Gather(const mp_backend& backend, const Values& values, const Window& window,
               bool transposed, mp_dtype type, void* staging, bool long_runs)
    : backend_(backend),
      values_(values),
      lines_(transposed ? window.depth : window.rows),
      length_(transposed ? window.rows : window.depth),
      conversion_(values.conversion(type)) {
  block_ = {staging, window.rows, window.depth, staging_stride(length_), type, transposed ? 1 : 0};
  conversion_.dst = staging;
  const bool same = type == values.type && values.is_rounded();
  converts_runs_ = long_runs && !same;
  target_bytes_ = size_of(long_runs ? type : values.type);
  target_ = long_runs || same ? staging : scratch_.take<char>(staging_bytes(lines_, length_));
}

void Gather::clear() const {
  std::memset(target_, values_.zero_byte, lines_ * block_.stride * target_bytes_);
}

void Gather::clear(const LineRange& lines, int64_t column, int64_t length) const {
  for (int64_t i = 0, line = lines.first; i < lines.count; ++i, line += lines.step) {
    std::memset(advance(target_, (line * block_.stride + column) * target_bytes_),
                values_.zero_byte, length * target_bytes_);
  }
}

void Gather::copy(const LineRange& lines, int64_t column, int64_t length, int64_t source,
                  int64_t line_stride, int64_t step) const {
  if (length <= 0 || lines.count <= 0) return;
  const int64_t bytes = size_of(values_.type);
  char* to = advance(target_, (lines.first * block_.stride + column) * target_bytes_);
  const char* from = advance(values_.data, source * bytes);
  if (converts_runs_) {
    mp_convert_args args = conversion_;
    args.src = from;
    args.dst = to;
    args.rows = lines.count;
    args.cols = length;
    args.src_stride = line_stride;
    args.dst_stride = lines.step * block_.stride;
    return backend_.convert(&args);
  }
  const ByteRuns runs{to, from, lines.count, lines.step * block_.stride * bytes,
                      line_stride * bytes};
  if (step == 1) return copy_runs(runs, length * bytes);
  with_unsigned(bytes, [&](auto value) { copy_strided<decltype(value)>(runs, length, step); });
}

void Gather::pick(int64_t line, int64_t source, const int64_t* offsets) const {
  with_unsigned(target_bytes_, [&](auto value) {
    auto* __restrict to = static_cast<decltype(value)*>(target_) + line * block_.stride;
    const auto* __restrict from = static_cast<const decltype(value)*>(values_.data) + source;
    const int64_t length = length_;
#pragma GCC unroll 4
    for (int64_t column = 0; column < length; ++column) to[column] = from[offsets[column]];
  });
}

void Gather::pick(int64_t line, int64_t source, const Run* runs, int64_t count) const {
  const int64_t bytes = target_bytes_;
  char* to = advance(target_, line * block_.stride * bytes);
  const char* const from = advance(values_.data, source * bytes);
  for (const Run* const end = runs + count; runs != end; to += runs++->length * bytes) {
    copy_runs({to, from + runs->offset * bytes, 1, 0, 0}, runs->length * bytes);
  }
}

void Gather::zero(const LineRange& lines, int64_t column, int64_t length, int64_t gaps,
                  int64_t period) const {
  with_unsigned(target_bytes_, [&](auto zero) {
    auto* line = static_cast<decltype(zero)*>(target_) + lines.first * block_.stride + column;
    for (int64_t i = 0; i < lines.count; ++i, line += lines.step * block_.stride) {
      for (int64_t offset = 0; offset < length; ++offset) {
        for (int64_t gap = 0; gap < gaps; ++gap) line[gap * period + offset] = zero;
      }
    }
  });
}

mp_block Gather::finish() const {
  if (target_ != block_.data) {
    mp_convert_args args = conversion_;
    args.src = target_;
    args.rows = lines_;
    args.cols = round_up(length_, 16);  // what lies beyond is converted too, and never read
    args.src_stride = args.dst_stride = block_.stride;
    backend_.convert(&args);
  }
  return block_;
}

}  // namespace mp
