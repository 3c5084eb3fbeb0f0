#include "ops/conv/depthwise.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/threads.h"
#include "ops/conv/band.h"
#include "ops/conv/image_sink.h"
#include "ops/conv/indirect.h"
#include "ops/conv/planes.h"

namespace mp {
namespace {

// 96 KB of fp32, so that a band and its sums fit a 256 KB L2 cache.
constexpr int64_t kBandValues = 24576;

// The positions of a walk whose targets lie in a span.
Span positions_for(const Walk& walk, Span targets) {
  const auto first_from = [&](int64_t target) {
    return ceil_div(max(target - walk.first_target, 0), walk.target_step);
  };
  const int64_t first = first_from(targets.first);
  return {first, first_from(targets.first + targets.count) - first};
}

// All that the phases read along an axis, for a span of targets.
Span sources_for(const std::vector<Walks>& phases, int axis, Span targets) {
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = std::numeric_limits<int64_t>::min();
  for (const Walks& phase : phases) {
    const Walk& walk = phase[axis];
    const Span positions = positions_for(walk, targets);
    if (positions.count == 0 || walk.taps == 0) continue;
    const int64_t first = positions.first * walk.step + walk.first;
    begin = min(begin, first);
    end = max(end, first + (positions.count - 1) * walk.step + (walk.taps - 1) * walk.spacing + 1);
  }
  return begin < end ? Span{begin, end - begin} : Span{0, 0};
}

// With channels last, narrow rows take more channels at once, so that memory is read in order.
int64_t choose_lanes(const Channels& channels, int64_t width) {
  return channels.last ? even_piece(channels.count, max(64, 16384 / width), 16) : 16;
}

// One unit of work: some rows of one slice of the targets, for a block of channels.
struct Piece {
  int64_t image, slice;
  Span rows, channels;
};

class Bands {
 public:
  Bands(const Context& context, const ConvShape& shape, const std::vector<Walks>& phases)
      : channels{shape.in_channels, shape.in_channels, shape.channels_last},
        lanes(choose_lanes(channels, phases[0][2].target_extent)),
        blocks(ceil_div(channels.count, lanes)),
        depth(phases[0][0].target_extent),
        height(phases[0][1].target_extent),
        width(phases[0][2].target_extent),
        phases_(phases),
        cols_(sources_for(phases, 2, {0, width})) {
    const Walk& down = phases[0][1];
    const int64_t row_values = max(max(cols_.count * down.step, width) * lanes, 1);
    rows = even_piece(height, max(kBandValues / row_values, 4), 1);
    pieces_ = shape.batch * depth * ceil_div(height, rows) * blocks;
    const int64_t work = shape.batch * depth * height * width * channels.count;
    parts = std::clamp<int64_t>(min(work / 8192, pieces_), 1, context.threads);
  }

  // A band that is large enough for every piece.
  Band band(const Backend& backend, const Values& images, Scratch& scratch) const {
    const auto most = [&](int axis, int64_t extent, int64_t step) {
      int64_t count = 0;
      for (int64_t first = 0; first < extent; first += step) {
        count = max(count, sources_for(phases_, axis, {first, min(step, extent - first)}).count);
      }
      return count;
    };
    return {backend, images, channels, phases_[0], most(0, depth, 1), most(1, height, rows),
            cols_,   lanes,  scratch};
  }

  void load(Band& band, const Piece& piece) const {
    band.load(piece.image, piece.channels, sources_for(phases_, 0, {piece.slice, 1}),
              sources_for(phases_, 1, piece.rows));
  }

  // Visits a thread's share, in the order of memory.
  template <class Visit>
  void for_each_piece(int64_t part, Visit visit) const {
    const int64_t bands = ceil_div(height, rows);
    for (int64_t index = pieces_ * part / parts; index < pieces_ * (part + 1) / parts; ++index) {
      const int64_t within = index % (depth * bands * blocks);
      const int64_t block = channels.last ? within % blocks : within / (depth * bands);
      const int64_t band = channels.last ? within / blocks : within % (depth * bands);
      const int64_t row = band % bands * rows;
      visit(Piece{index / (depth * bands * blocks),
                  band / bands,
                  {row, min(rows, height - row)},
                  {block * lanes, min(lanes, channels.count - block * lanes)}});
    }
  }

  const Channels channels;
  const int64_t lanes, blocks, depth, height, width;
  int64_t rows, parts;

 private:
  const std::vector<Walks>& phases_;
  const Span cols_;
  int64_t pieces_;
};

// A phase's taps, as offsets into a band and into a block of filters.
struct Taps {
  Taps(const ConvShape& shape, const Walks& walks, const Band& band, int64_t lanes)
      : weights(walks.weight_indices(shape)) {
    for (int64_t& index : weights) index *= lanes;
    for (int64_t slice = 0; slice < walks[0].taps; ++slice) {
      for (int64_t row = 0; row < walks[1].taps; ++row) {
        for (int64_t col = 0; col < walks[2].taps; ++col) {
          inputs.push_back(band.offset(slice * walks[0].spacing, row * walks[1].spacing,
                                       col * walks[2].spacing));
        }
      }
    }
  }

  std::vector<int64_t> weights, inputs;
};

// The kernel's arguments for one phase of a piece, whose targets are [row][column][lane].
mp_depthwise_args arguments(const Bands& plan, const Piece& piece, const Walks& walks,
                            const Taps& taps, const Band& band, float* targets) {
  const auto& [depth, height, width] = walks.axes();
  const Span slices = positions_for(depth, {piece.slice, 1});
  const Span rows = positions_for(height, piece.rows);
  mp_depthwise_args args{};
  if (slices.count == 0 || rows.count == 0) return args;
  args.input = band.at(slices.first * depth.step + depth.first,
                       rows.first * height.step + height.first, width.first);
  args.input_offsets = taps.inputs.data();
  args.weight_offsets = taps.weights.data();
  args.taps = walks.taps();
  args.rows = rows.count;
  args.cols = width.count;
  args.channels = round_up(piece.channels.count, 16);
  args.input_row_stride = band.offset(0, height.step, 0);
  args.input_col_stride = band.offset(0, 0, width.step);
  const int64_t first_row = height.first_target + rows.first * height.target_step;
  args.output =
      targets + ((first_row - piece.rows.first) * plan.width + width.first_target) * plan.lanes;
  args.output_row_stride = height.target_step * plan.width * plan.lanes;
  args.output_col_stride = width.target_step * plan.lanes;
  return args;
}

// The rounded filters as [channel][tap].
const float* widen_filters(const Backend& backend, const ConvShape& shape, const Values& weight,
                           Scratch& scratch) {
  auto* plain = scratch.take<float>(shape.in_channels * shape.taps());
  mp_convert_args args = weight.conversion(MP_F32);
  args.src = weight.data;
  args.dst = plain;
  if (weight.blocks.data != nullptr) {
    args.rows = shape.in_channels;
    args.cols = args.src_stride = args.dst_stride = shape.taps();
    weight.blocks.apply(backend, args, 0, 0);
  } else {
    args.rows = 1;
    args.cols = shape.in_channels * shape.taps();
    backend.convert(&args);
  }
  return plain;
}

// As [block][tap][lane].
float* interleave_filters(const Backend& backend, const Bands& plan, const float* plain,
                          int64_t taps, Scratch& scratch) {
  auto* filters = scratch.take_zeroed<float>(plan.blocks * taps * plan.lanes);
  for (int64_t first = 0; first < plan.channels.count; first += plan.lanes) {
    const mp_transpose_args flip{plain + first * taps,
                                 filters + first * taps,
                                 min(plan.lanes, plan.channels.count - first),
                                 taps,
                                 taps,
                                 plan.lanes,
                                 4};
    backend.transpose(&flip);
  }
  return filters;
}

void trace(const Context& context, Entry entry) {
  if (context.traces == nullptr) return;
  const Backend& backend = context.backend;
  const std::string owner = backend.owner_of(entry);
  std::string reason = "one filter for each channel";
  if (backend.borrows(entry)) reason += " (borrows depthwise from " + owner + ")";
  context.traces->push_back({"depthwise_f32_" + owner, backend.name, reason, 0});
}

}  // namespace

bool is_depthwise(const ConvShape& shape) {
  // A band holds its padding, which must therefore not dwarf the image.
  const auto fits = [](const Axis& axis) {
    const int64_t reach = max((axis.kernel - 1) * axis.dilation, axis.padding);
    return axis.in > 0 && axis.out > 0 && reach <= 2 * axis.in + 16 &&
           axis.out - 1 <= (axis.in + 2 * reach) / axis.stride;
  };
  return shape.groups > 2 && shape.groups == shape.in_channels &&
         shape.groups == shape.out_channels &&
         std::all_of(shape.axes.begin(), shape.axes.end(), fits);
}

void depthwise(const Context& context, const ConvShape& shape, const std::vector<Walks>& phases,
               const Values& images, const Values& weight, const Output& out) {
  const Backend& backend = context.backend;
  Scratch shared;
  const float* const plain = widen_filters(backend, shape, weight, shared);
  if (suits_planes(shape, phases)) {
    filter_planes(context, shape, phases[0], images, plain, out);
    return trace(context, Entry::depthwise);
  }
  if (filters_indirectly(backend, shape, phases, images)) {
    filter_indirectly(context, shape, phases, images, plain, out);
    return trace(context, Entry::depthwise_bf16);
  }
  const Bands plan(context, shape, phases);
  Walks whole = phases[0];
  for (Walk& walk : whole) walk.count = walk.target_extent;
  const ImageSink image_sink(out, plan.channels, whole);
  const TransposingSink transposing_sink(image_sink);
  const Sink& sink = shape.channels_last ? static_cast<const Sink&>(image_sink) : transposing_sink;
  float* filters = interleave_filters(backend, plan, plain, shape.taps(), shared);

  parallel_for(plan.parts, context.threads, [&](int64_t part) {
    Scratch scratch;
    Band band = plan.band(backend, images, scratch);
    auto* sums = scratch.take<float>(plan.rows * plan.width * plan.lanes);
    std::vector<Taps> taps;
    taps.reserve(phases.size());
    for (const Walks& phase : phases) taps.emplace_back(shape, phase, band, plan.lanes);
    plan.for_each_piece(part, [&](const Piece& piece) {
      plan.load(band, piece);
      for (size_t i = 0; i < phases.size(); ++i) {
        mp_depthwise_args args = arguments(plan, piece, phases[i], taps[i], band, sums);
        args.weights = filters + piece.channels.first * shape.taps();
        if (args.rows > 0) backend.depthwise(&args);
      }
      const int64_t row = (piece.image * plan.depth + piece.slice) * plan.height + piece.rows.first;
      sink.store(backend,
                 {0, row * plan.width, piece.rows.count * plan.width, piece.channels.first,
                  piece.channels.count},
                 sums, plan.lanes);
    });
  });
  trace(context, Entry::depthwise);
}

void depthwise_weight_gradient(const Context& context, const ConvShape& shape,
                               const Values& gradient, const Values& input, const Output& out) {
  const Backend& backend = context.backend;
  const std::vector<Walks> forward = {forward_walks(shape)};
  const MatrixSink filters(out, shape.taps());
  Scratch shared;
  if (suits_planes(shape, forward)) {
    auto* const sums = shared.take<float>(shape.in_channels * shape.taps());
    correlate_planes(context, shape, gradient, input, sums);
    filters.store(backend, {0, 0, shape.in_channels, 0, shape.taps()}, sums, shape.taps());
    return trace(context, Entry::depthwise_gradient);
  }
  const Bands plan(context, shape, forward);
  const int64_t count = plan.blocks * shape.taps() * plan.lanes;
  auto* sums = shared.take_zeroed<float>(plan.parts * count);

  parallel_for(plan.parts, context.threads, [&](int64_t part) {
    Scratch scratch;
    Band inputs = plan.band(backend, input, scratch);
    Band gradients(backend, gradient, plan.channels, output_walks(shape), 1, plan.rows,
                   {0, plan.width}, plan.lanes, scratch);
    const Taps taps(shape, forward[0], inputs, plan.lanes);
    plan.for_each_piece(part, [&](const Piece& piece) {
      plan.load(inputs, piece);
      gradients.load(piece.image, piece.channels, {piece.slice, 1}, piece.rows);
      mp_depthwise_args args = arguments(plan, piece, forward[0], taps, inputs,
                                         gradients.at(piece.slice, piece.rows.first, 0));
      args.weights = sums + part * count + piece.channels.first * shape.taps();
      backend.depthwise_gradient(&args);
    });
  });

  for (int64_t part = 1; part < plan.parts; ++part) {
    std::transform(sums, sums + count, sums + part * count, sums, std::plus<>());
  }
  for (int64_t first = 0; first < plan.channels.count; first += plan.lanes) {
    const Tile block{0, 0, shape.taps(), first, min(plan.lanes, plan.channels.count - first)};
    TransposingSink(filters).store(backend, block, sums + first * shape.taps(), plan.lanes);
  }
  trace(context, Entry::depthwise_gradient);
}

}  // namespace mp
