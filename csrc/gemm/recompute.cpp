#include "gemm/recompute.h"

#include <algorithm>

#include "base/scratch.h"

namespace mp {
namespace {

constexpr int64_t kMaxSpan = 64;

// How many of `count` rows follow each other at most `gap` apart, within one span.
int64_t cluster_size(const int64_t* rows, int64_t count, int64_t gap) {
  int64_t size = 1;
  while (size < count && rows[size] - rows[size - 1] <= gap && rows[size] - rows[0] < kMaxSpan) {
    ++size;
  }
  return size;
}

// Row i is the source's row rows[i], which ascend. It is read as fp32 only.
class GatheredSource : public Source {
 public:
  GatheredSource(const Source& source, const std::vector<int64_t>& rows)
      : Source({MP_F32, MP_F32, source.transposed}), source_(source), rows_(rows) {}

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;

 private:
  const Source& source_;
  const std::vector<int64_t>& rows_;
};

class GatheredSink : public Sink {
 public:
  GatheredSink(const Sink& target, const std::vector<int64_t>& rows)
      : Sink(false, target.transposes), target_(target), rows_(rows) {}

  void store(const Backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;

 private:
  const Sink& target_;
  const std::vector<int64_t>& rows_;
};

mp_block GatheredSource::read(const mp_backend& backend, const Window& window, mp_dtype /*type*/,
                              void* staging) const {
  const int64_t depth = window.depth;
  const int64_t stride = staging_stride(transposed ? window.rows : depth);
  auto* const to = static_cast<float*>(staging);
  for (int64_t done = 0, size = 0; done < window.rows; done += size) {
    const int64_t* rows = rows_.data() + window.row + done;
    // Across a transposed source's lines, the rows in between come with the same vector.
    size = cluster_size(rows, window.rows - done, transposed ? 16 : 1);
    const int64_t span = rows[size - 1] - rows[0] + 1;
    Scratch scratch;
    char* room =
        scratch.take<char>(transposed ? staging_bytes(depth, span) : staging_bytes(span, depth));
    const mp_block block =
        source_.read(backend, {window.batch, rows[0], span, window.k, depth}, MP_F32, room);
    const auto* from = static_cast<const float*>(block.data);
    for (int64_t i = 0; i < size; ++i) {
      if (!transposed) {
        std::copy_n(from + i * block.stride, depth, to + (done + i) * stride);
        continue;
      }
      for (int64_t k = 0; k < depth; ++k) {
        to[k * stride + done + i] = from[k * block.stride + rows[i] - rows[0]];
      }
    }
  }
  return {staging, window.rows, depth, stride, MP_F32, transposed ? 1 : 0};
}

void GatheredSink::store(const Backend& backend, const Tile& tile, const float* sums,
                         int64_t stride) const {
  for (int64_t done = 0, size = 0; done < tile.rows; done += size) {
    const int64_t* rows = rows_.data() + tile.row + done;
    size = cluster_size(rows, tile.rows - done, 1);
    target_.store(backend, {tile.batch, rows[0], size, tile.col, tile.cols}, sums + done * stride,
                  stride);
  }
}

// Takes rows that are gathered columns of a tile's sums.
class ColumnSink : public Sink {
 public:
  ColumnSink(const Tile& tile, const std::vector<int64_t>& cols, float* sums, int64_t stride)
      : tile_(tile), cols_(cols), sums_(sums), stride_(stride) {}

  void store(const Backend& /*backend*/, const Tile& part, const float* sums,
             int64_t stride) const override {
    for (int64_t i = 0; i < part.rows; ++i) {
      float* const to =
          sums_ + (part.col - tile_.row) * stride_ + (cols_[part.row + i] - tile_.col);
      for (int64_t row = 0; row < part.cols; ++row) to[row * stride_] = sums[i * stride + row];
    }
  }

 private:
  const Tile tile_;
  const std::vector<int64_t>& cols_;
  float* const sums_;
  const int64_t stride_;
};

}  // namespace

void redo_rows(const Backend& backend, const Product& product, const Tile& tile,
               const std::vector<int64_t>& rows) {
  const auto count = static_cast<int64_t>(rows.size());
  const GatheredSource a(product.a, rows);
  const GatheredSink out(product.out, rows);
  multiply_tile({backend}, {a, product.b, out, product.batch, count, product.n, product.k},
                {tile.batch, 0, count, tile.col, tile.cols});
}

void redo_cols(const Backend& backend, const Product& product, const Tile& tile,
               const std::vector<int64_t>& cols, float* sums, int64_t stride) {
  const auto count = static_cast<int64_t>(cols.size());
  const GatheredSource b(product.b, cols);
  const ColumnSink out(tile, cols, sums, stride);
  multiply_tile({backend}, {b, product.a, out, product.batch, count, product.m, product.k},
                {tile.batch, 0, count, tile.row, tile.rows});
}

}  // namespace mp
