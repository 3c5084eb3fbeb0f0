#include "int8/patches.h"

#include <memory>

#include "conv/patches.h"
#include "formats/formats.h"
#include "int8/rows.h"
#include "runtime/arithmetic.h"
#include "runtime/threads.h"

namespace mp {
namespace {

// Patches are gathered about this many at a time, and MP_INT8_BLOCK deep, so they stay in L2.
constexpr int64_t kGatheredRows = 64;

// The part of `whole` that starts at a panel's first row and a block's first value.
PackedRows part_from(PackedRows whole, int64_t row, int64_t k) {
  const int64_t panel = row / whole.lanes;
  const int64_t block = k / MP_INT8_BLOCK;
  whole.codes += panel * whole.panel_bytes + k * whole.lanes;
  whole.scales += block * whole.scales_stride + row;
  if (whole.multipliers != nullptr) {
    whole.multipliers += (block * whole.panels + panel) * kBlockGroups * whole.lanes;
  }
  return whole;
}

class RoundedPatches final : public CodeSource {
 public:
  RoundedPatches(const Backend& backend, const PatchSource& patches, const Coding& coding,
                 int64_t depth)
      : backend_(backend), patches_(patches), coding_(coding), depth_(depth) {}

  void pack(int64_t group, int64_t first, int64_t rows, const PackedRows& to) const override {
    const int64_t step = kGatheredRows / to.lanes * to.lanes;
    // What shares a scale is rounded together.
    const int64_t span = coding_.is_grouped() ? MP_INT8_BLOCK : depth_;
    for (int64_t k = 0; k < depth_; k += span) {
      for (int64_t row = 0; row < rows; row += step) {
        const Window window{group, first + row, min(step, rows - row), k, min(span, depth_ - k)};
        Scratch scratch;
        RowSource(backend_, read_rows(window, scratch), coding_)
            .pack(0, 0, window.rows, part_from(to, row, k));
      }
    }
  }

 private:
  mp_block read_rows(const Window& window, Scratch& scratch) const {
    const mp_dtype type = patches_.format;  // that of the images, so reading only copies
    char* const rows = scratch.take<char>(staging_bytes(window.rows, window.depth));
    if (!patches_.transposed) return patches_.read(backend_, window, type, rows);
    const int64_t stride = staging_stride(window.depth);
    char* const staging = scratch.take<char>(staging_bytes(MP_INT8_BLOCK, window.rows));
    for (int64_t k = 0; k < window.depth; k += MP_INT8_BLOCK) {
      Window part = window;
      part.k += k;
      part.depth = min(MP_INT8_BLOCK, window.depth - k);
      const mp_block lines = patches_.read(backend_, part, type, staging);
      const mp_transpose_args args{
          lines.data,   rows + k * size_of(type), part.depth, part.rows, lines.stride, stride,
          size_of(type)};
      backend_.transpose(&args);
    }
    return {rows, window.rows, window.depth, stride, type, 0};
  }

  const Backend& backend_;
  const PatchSource& patches_;
  const Coding& coding_;
  const int64_t depth_;
};

std::unique_ptr<char[]> copy_to_channels_first(const Context& context, const ConvShape& shape,
                                               const void* input, int64_t bytes) {
  constexpr int64_t kTaskPositions = 256;
  const int64_t channels = shape.in_channels;
  const int64_t plane = input_walks(shape).positions();
  const int64_t pieces = ceil_div(plane, kTaskPositions);
  std::unique_ptr<char[]> copy(new char[shape.batch * channels * plane * bytes]);
  parallel_for(shape.batch * pieces, context.threads, [&](int64_t task) {
    const int64_t image = task / pieces * channels * plane;
    const int64_t position = task % pieces * kTaskPositions;
    const mp_transpose_args args{advance(input, (image + position * channels) * bytes),
                                 copy.get() + (image + position) * bytes,
                                 min(kTaskPositions, plane - position),
                                 channels,
                                 channels,
                                 plane,
                                 bytes};
    context.backend.transpose(&args);
  });
  return copy;
}

}  // namespace

void multiply_patches(const Context& context, const ConvShape& shape, const void* input,
                      mp_dtype input_type, const Coding& coding, const Int8Layer& layer,
                      const Int8Output& output) {
  Channels channels = input_channels(shape);
  std::unique_ptr<char[]> planar;
  // A patch must run over channels and then taps, as the weights do.
  if (channels.last && channels.count > 1 && shape.taps() > 1) {
    planar = copy_to_channels_first(context, shape, input, size_of(input_type));
    input = planar.get();
    channels.last = false;
  }
  const Walks walks = forward_walks(shape);
  const PatchSource patches({input, input_type, input_type}, channels, walks,
                            PatchSource::Rows::kPositions);
  multiply_codes(context, RoundedPatches(context.backend, patches, coding, layer.depth), coding,
                 shape.batch * walks.positions(), layer, output);
}

}  // namespace mp
