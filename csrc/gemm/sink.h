// The output stage of a product. It sees each sum once, when that is final.
#pragma once

#include "backends/backends.h"
#include "gemm/source.h"

namespace mp {

// Part of the output.
struct Tile {
  int64_t batch, row, rows, col, cols;
};

class Sink {
 public:
  explicit Sink(bool rescales = false, bool transposes = false)
      : rescales(rescales), transposes(transposes) {}
  virtual ~Sink() = default;

  virtual void store(const Backend& backend, const Tile& tile, const float* sums,
                     int64_t stride) const = 0;

  // If storing the tile is one call of the `sink` entry, sets all of `args` but the sums. A kernel
  // can then finish the tile itself.
  virtual bool describe(const Tile& /*tile*/, mp_sink_args& /*args*/) const { return false; }

  // The memory that storing the tile will touch, if that is known.
  [[nodiscard]] virtual mp_hint hint(const Tile& /*tile*/) const { return {}; }

  // If it `transposes`: the lines that the tile goes to, if they are known.
  [[nodiscard]] virtual Bytes memory(const Tile& /*tile*/) const { return {}; }

  const bool rescales;    // each row or each column gets a factor of its own, from 1 to 2
  const bool transposes;  // so it wants many rows at once
};

// Further work on the values that the `sink` entry gives, before they are rounded and stored.
class Epilogue {
 public:
  virtual ~Epilogue() = default;

  virtual void store(const Backend& backend, const mp_sink_args& args) const = 0;

  // The same place in an operand that lies as the result does, or null if there is none.
  [[nodiscard]] virtual const char* operand_at(const char* place) const = 0;
};

// Arguments that only round sums into place. They are short of the sums.
inline mp_sink_args sink_into(void* dst, mp_dtype type, int64_t rows, int64_t cols,
                              int64_t stride) {
  mp_sink_args args{};
  args.dst = dst;
  args.rows = rows;
  args.cols = cols;
  args.dst_stride = stride;
  args.dst_type = type;
  args.scale[0] = args.scale[1] = 1.0F;
  return args;
}

// Moves all but the sums and the number of rows on.
void skip_rows(mp_sink_args& args, int64_t rows);

// What is applied to finished sums, and the type that they are rounded to.
struct Output {
  void* data;
  mp_dtype type;
  double scale = 1.0;
  const float* bias = nullptr;            // for each channel
  const float* sample_factors = nullptr;  // for each row or image, in place of `scale`
  const Epilogue* epilogue = nullptr;
  bool adds = false;  // to the fp32 values that are there. Only a MatrixSink does.

  // Short of the sums, the destination, and all that depends on the layout.
  [[nodiscard]] mp_sink_args arguments() const;
  // Does what `args` say, through the epilogue if there is one.
  void store(const Backend& backend, const mp_sink_args& args) const;
  [[nodiscard]] mp_hint hint(const mp_sink_args& args) const;
};

// Rows are samples, and columns are channels.
class MatrixSink : public Sink {
 public:
  MatrixSink(const Output& output, int64_t row_stride, int64_t batch_stride = 0);

  void store(const Backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;
  bool describe(const Tile& tile, mp_sink_args& args) const override;
  [[nodiscard]] mp_hint hint(const Tile& tile) const override;

 private:
  [[nodiscard]] mp_sink_args place_of(const Tile& tile) const;

  Output output_;
  mp_sink_args whole_;
  int64_t batch_stride_;
};

// Swaps rows and columns on the way to another sink.
class TransposingSink : public Sink {
 public:
  // `may_copy`: no sum is -0, so a target that would only add a bias of +0 can be left out.
  explicit TransposingSink(const Sink& target, bool may_copy = false)
      : Sink(target.rescales, true), target_(target), may_copy_(may_copy) {}

  void store(const Backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;
  [[nodiscard]] Bytes memory(const Tile& tile) const override;

 private:
  const Sink& target_;
  const bool may_copy_;
};

}  // namespace mp
