#include "ops/pointwise.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/threads.h"
#include "gemm/legacy.h"

namespace mp {
namespace {

constexpr int64_t kChunkValues = 1024;  // so that all pending values stay in the L1 cache
constexpr int64_t kGatheredCols = 64;   // so that the next rows find their cache lines still there
constexpr int64_t kPointwiseTask = 16384;

Lines from_corner(Lines lines, int64_t row, int64_t col) {
  lines.data += (row * lines.stride + col * lines.step) * size_of(lines.type);
  return lines;
}

// Evaluates terms on one chunk. Each pending value is fp32, in place or in its own room.
class Evaluation {
 public:
  Evaluation(const Backend& backend, int64_t rows, int64_t cols)
      : backend_(backend), rows_(rows), cols_(cols) {}

  void push(Lines value) {
    const Lines own = room(pending_);
    if (value.step > 1) value = gather(value);
    if (value.type != MP_F32) {
      const int64_t rows = value.stride != 0 ? rows_ : 1;
      const mp_rescale_args args{value.data,   own.data,   rows,       value.step != 0 ? cols_ : 1,
                                 value.stride, own.stride, value.type, MP_F32,
                                 nullptr,      nullptr};
      backend_.rescale(&args);
      value = {own.data, MP_F32, rows > 1 ? own.stride : 0, value.step};
    }
    values_[pending_++] = value;
  }

  // Into `target`, if it is given.
  void apply(mp_function function, const Lines* target) {
    const Lines b = function < MP_RSQRT ? values_[--pending_] : Lines{};
    const Lines a = spread_top();
    // A single row that all rows read is worked on once.
    const bool is_one_row = target == nullptr && a.stride == 0 && b.stride == 0;
    Lines to = target != nullptr ? *target : room(pending_ - 1);
    if (target == nullptr && a.data == to.data && a.stride == 0 && !is_one_row) to = swap_room();
    const mp_pointwise_args args{floats(a), floats(b), floats(to), is_one_row ? 1 : rows_,
                                 cols_,     a.stride,  b.stride,   to.stride,
                                 b.step,    function};
    backend_.pointwise(&args);
    if (is_one_row) to.stride = 0;
    values_[pending_ - 1] = to;
  }

  void store(const Lines& target) {
    const Lines value = spread_top();
    const mp_convert_args args{value.data,   target.data,   rows_,  cols_,
                               value.stride, target.stride, MP_F32, target.type,
                               target.type,  1.0F,          1.0F,   nullptr};
    backend_.convert(&args);
  }

 private:
  static float* floats(const Lines& lines) { return reinterpret_cast<float*>(lines.data); }

  [[nodiscard]] Lines room(int index) {
    return {reinterpret_cast<char*>(memory_[rooms_[index]]), MP_F32, round_up(cols_, 16), 1};
  }

  // Gives the top value the spare room. Its old one stays as it is until the next swap.
  Lines swap_room() {
    std::swap(rooms_[pending_ - 1], rooms_[kMaxPending]);
    return room(pending_ - 1);
  }

  // Into the room of the next value if it is fp32, and otherwise into the spare one.
  Lines gather(const Lines& from) {
    Lines to = room(from.type == MP_F32 ? pending_ : kMaxPending);
    to.type = from.type;
    if (from.stride == 1 && size_of(from.type) > 1) {
      const mp_transpose_args args{from.data, to.data,           cols_, rows_, from.step,
                                   to.stride, size_of(from.type)};
      backend_.transpose(&args);
      return to;
    }
    with_unsigned(size_of(from.type), [&](auto zero) {
      using Bits = decltype(zero);
      for (int64_t row = 0; row < rows_; ++row) {
        const auto* const source = reinterpret_cast<const Bits*>(from.data) + row * from.stride;
        auto* const target = reinterpret_cast<Bits*>(to.data) + row * to.stride;
        for (int64_t col = 0; col < cols_; ++col)
          __builtin_memcpy(target + col, source + col * from.step, sizeof(Bits));
      }
    });
    return to;
  }

  // The top value, with one for each column.
  Lines spread_top() {
    const Lines value = values_[pending_ - 1];
    if (value.step != 0) return value;
    Lines own = swap_room();
    if (value.stride == 0) own.stride = 0;
    for (int64_t row = 0; row < (value.stride != 0 ? rows_ : 1); ++row) {
      std::fill_n(floats(own) + row * own.stride, cols_, floats(value)[row * value.stride]);
    }
    return own;
  }

  const Backend& backend_;
  const int64_t rows_, cols_;
  int pending_ = 0;
  std::array<Lines, kMaxPending> values_;
  std::array<int, kMaxPending + 1> rooms_ = {0, 1, 2, 3, 4, 5, 6};
  alignas(64) float memory_[kMaxPending + 1][kChunkValues];
};

// One loop over the result, with the stride of each operand and then its own.
struct Loop {
  int64_t size;
  std::array<int64_t, kMaxOperands + 1> strides;
};

// From the innermost on: the columns, the rows, and the rest.
struct Loops {
  Loops(const Pointwise::Operands& operands, size_t count, const View& result) {
    std::array<int, kMaxViewDims> order = {0, 1, 2, 3, 4, 5};
    std::stable_sort(order.begin(), order.begin() + result.dims,
                     [&](int a, int b) { return result.strides[a] < result.strides[b]; });
    for (int i = 0; i < result.dims; ++i) {
      Loop next{result.sizes[order[i]], {}};
      if (next.size == 1) continue;
      for (size_t at = 0; at <= count; ++at)
        next.strides[at] = (at < count ? *operands[at] : result).strides[order[i]];
      if (used == 0 && next.strides[count] != 1) all[used++] = {1, {}};
      const auto continues = [&](int64_t inner, int64_t outer) {
        return inner * all[used - 1].size == outer;
      };
      if (used > 0 && std::equal(all[used - 1].strides.begin(), all[used - 1].strides.end(),
                                 next.strides.begin(), continues)) {
        all[used - 1].size *= next.size;
      } else {
        all[used++] = next;
      }
    }
    while (used < 2) all[used++] = {1, {}};
  }

  std::array<Loop, kMaxViewDims + 1> all;
  int used = 0;
};

}  // namespace

void check_terms(const std::vector<Term>& terms, size_t operands, bool has_producer) {
  expect(operands <= kMaxOperands, "a formula has too many operands");
  int pending = 0;
  for (const Term& term : terms) {
    const auto index = static_cast<size_t>(term.index);
    if (term.kind == Term::Kind::kFunction) {
      expect(index <= MP_GELU_TANH_SLOPE, "a formula has an unknown function");
      pending -= index < MP_RSQRT ? 2 : 1;
    }
    expect(term.kind != Term::Kind::kOperand || index < operands, "a formula lacks an operand");
    expect(term.kind != Term::Kind::kProduced || has_producer, "a formula lacks its producer");
    expect(pending >= 0 && pending < kMaxPending,
           "a formula has too few or too many values pending");
    ++pending;
  }
  expect(pending == 1, "a formula must leave one value");
}

Pointwise::Pointwise(const std::vector<Term>& terms, const Operands& operands, const View& result)
    : result(result), terms_(terms), operands_(operands) {
  expect(result.is_float(), "a formula's result must be fp32, bf16 or fp16");
  for (; count_ < kMaxOperands && operands[count_] != nullptr; ++count_) {
    expect(operands[count_]->has_sizes_of(result) && operands[count_]->type <= MP_I8,
           "a formula's operands must be floats or int8, with the result's sizes");
  }
}

void Pointwise::evaluate(const Backend& backend, const Places& places, int64_t rows,
                         int64_t cols) const {
  const bool gathers = std::any_of(places.begin(), places.begin() + count_,
                                   [](const Lines& lines) { return lines.step > 1; });
  const int64_t width = even_piece(cols, gathers ? kGatheredCols : kChunkValues, 16);
  const int64_t height = kChunkValues / width;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t col = 0; col < cols; col += width) {
      Evaluation chunk(backend, min(height, rows - row), min(width, cols - col));
      const Lines target = from_corner(places[count_ + 1], row, col);
      const bool is_direct = target.type == MP_F32 && terms_.back().kind == Term::Kind::kFunction;
      for (const Term& term : terms_) {
        if (term.kind == Term::Kind::kFunction) {
          chunk.apply(static_cast<mp_function>(term.index),
                      is_direct && &term == &terms_.back() ? &target : nullptr);
        } else if (term.kind == Term::Kind::kConstant) {
          chunk.push(lines_of(&term.constant, 0, 0));
        } else {
          chunk.push(from_corner(places[term.kind == Term::Kind::kOperand ? term.index : count_],
                                 row, col));
        }
      }
      if (!is_direct) chunk.store(target);
    }
  }
}

void Pointwise::run(const Context& context) const {
  const int64_t values = result.count();
  if (values == 0) return;
  const Loops loops(operands_, count_, result);
  const Loop& cols = loops.all[0];
  const Loop& rows = loops.all[1];
  const int64_t width = even_piece(cols.size, kPointwiseTask, 64);
  const int64_t height = even_piece(rows.size, max(1, kPointwiseTask / width), 1);
  const int64_t across = ceil_div(cols.size, width);
  const int64_t down = ceil_div(rows.size, height);
  const int64_t tiles = values / cols.size / rows.size * down * across;
  const int64_t tasks =
      std::clamp<int64_t>(min(values / kPointwiseTask, tiles), 1, 4 * int64_t{context.threads});
  parallel_for(tasks, context.threads, [&](int64_t task) {
    for (int64_t tile = tiles * task / tasks; tile < tiles * (task + 1) / tasks; ++tile) {
      const int64_t col = tile % across * width;
      const int64_t row = tile / across % down * height;
      Places places;
      for (size_t at = 0; at <= count_; ++at) {
        const View& view = at < count_ ? *operands_[at] : result;
        places[at] =
            from_corner({view.data, view.type, rows.strides[at], cols.strides[at]}, row, col);
      }
      int64_t outer = tile / across / down;
      for (int i = 2; i < loops.used; outer /= loops.all[i++].size) {
        const int64_t index = outer % loops.all[i].size;
        for (size_t at = 0; at <= count_; ++at)
          places[at].data += index * loops.all[i].strides[at] * size_of(places[at].type);
      }
      places[count_ + 1] = places[count_];
      evaluate(context.backend, places, min(height, rows.size - row), min(width, cols.size - col));
    }
  });
}

const char* Pointwise::operand_at(const char* place) const {
  for (size_t at = 0; at < count_; ++at) {
    const View& operand = *operands_[at];
    bool is_alike = operand.type == result.type;
    for (int dim = 0; dim < result.dims; ++dim) {
      is_alike =
          is_alike && (result.sizes[dim] == 1 || operand.strides[dim] == result.strides[dim]);
    }
    if (is_alike) return operand.data + (place - result.data);
  }
  return nullptr;
}

void Pointwise::finish(const Backend& backend, const Lines& produced, const Lines& place,
                       int64_t rows, int64_t cols) const {
  const auto index_of = [&](int64_t offset) {
    std::array<int64_t, kMaxViewDims> index{};
    for (int dim = result.dims - 1; dim >= 0; offset /= result.sizes[dim--])
      index[dim] = offset % result.sizes[dim];
    return index;
  };
  const int64_t first = (place.data - result.data) / size_of(result.type);
  const std::array corners = {index_of(first), index_of(rows > 1 ? first + place.stride : first),
                              index_of(cols > 1 ? first + 1 : first)};
  Places places;
  for (size_t at = 0; at < count_; ++at) {
    const View& view = *operands_[at];
    std::array<int64_t, 3> offsets{};
    for (size_t i = 0; i < offsets.size(); ++i) {
      for (int dim = 0; dim < view.dims; ++dim) offsets[i] += corners[i][dim] * view.strides[dim];
    }
    places[at] = {view.data + offsets[0] * size_of(view.type), view.type, offsets[1] - offsets[0],
                  offsets[2] - offsets[0]};
  }
  places[count_] = produced;
  places[count_ + 1] = place;
  evaluate(backend, places, rows, cols);
}

void Pointwise::store(const Backend& backend, const mp_sink_args& args) const {
  const int64_t stride = round_up(args.cols, 16);
  const int64_t height = max(1, 2 * kChunkValues / stride);
  Scratch scratch;
  const Lines produced{scratch.take<char>(4 * height * stride), MP_F32, stride, 1};
  mp_sink_args rest = args;
  for (int64_t row = 0; row < args.rows; row += height) {
    mp_sink_args some = rest;
    some.sums += row * args.sums_stride;
    some.rows = min(height, args.rows - row);
    some.dst = produced.data;
    some.dst_type = MP_F32;
    some.dst_stride = stride;
    run_sink(backend, some);
    finish(backend, produced, {static_cast<char*>(rest.dst), args.dst_type, args.dst_stride, 1},
           some.rows, args.cols);
    skip_rows(rest, some.rows);
  }
}

}  // namespace mp
