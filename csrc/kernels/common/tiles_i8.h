// The loops around an int8 tile. Input rows lie along the lanes, so that one vector holds their
// multipliers, and weights are broadcast four at a time, so that they need no transposing.
#pragma once

#include "kernels/common/gemv_i8.h"

namespace mp {
namespace {

constexpr int64_t kGroupWords = MP_INT8_GROUP / 4;
constexpr int64_t kPanelGroups = MP_INT8_BLOCK / MP_INT8_GROUP;
constexpr uint32_t kSignBits = 0x80808080;

// One panel of the input, and the channels that a tile multiplies it by.
struct Int8Tile {
  const uint8_t* codes;
  const int32_t* multipliers;
  void* notes;
  int64_t groups;
  const uint8_t* weights;  // in rows of MP_INT8_BLOCK
  int32_t* sums;
  int64_t sums_stride;
  bool accumulate;
  const int8_t* upcoming;
  int64_t upcoming_stride;

  // A few lines with each group: a burst would stall until memory has answered.
  template <int64_t Channels>
  MP_INLINE void prefetch_weights(int64_t group) const {
    const int8_t* first = upcoming + (group & 1) * upcoming_stride + (group >> 1) * 64;
    MP_UNROLL
    for (int64_t c = 0; c < Channels; c += 2) __builtin_prefetch(first + c * upcoming_stride, 0, 2);
  }
};

template <int64_t Lanes, int64_t NoteBytes>
MP_INLINE Int8Tile panel_at(const mp_int8_panels& input, int64_t panel) {
  Int8Tile tile{};
  tile.codes = input.codes + panel * input.panel_bytes;
  if (input.multipliers != nullptr) {
    tile.multipliers = input.multipliers + panel * kPanelGroups * Lanes;
  }
  tile.notes = advance(input.notes, panel * NoteBytes);
  tile.groups = ceil_div(input.depth, MP_INT8_GROUP);
  return tile;
}

// Copies channels to the workspace, padded with zeros, and with the bits of `flip` inverted.
inline void copy_weights(const mp_multiply_i8_args& args, int64_t first, int64_t count,
                         uint32_t flip) {
  const int64_t depth = args.input.depth;
  for (int64_t channel = first; channel < first + count; ++channel) {
    const int8_t* from = args.weights + min(channel, args.channels - 1) * args.weights_stride;
    char* to = advance(args.workspace, channel * MP_INT8_BLOCK);
    int64_t k = 0;
    for (; k + kVectorBytes <= depth; k += kVectorBytes) store(to + k, load<U32>(from + k) ^ flip);
    for (; k < round_up(depth, 64); k += kVectorBytes) {
      store(to + k, load_partial(from + k, depth - k) ^ flip);
    }
  }
}

// Each tile fetches as many lines of its panel's destination as it has results for.
template <int64_t Lanes, int64_t Channels>
MP_INLINE void prefetch_results(const mp_multiply_i8_args& args, int64_t panel, int64_t channel) {
  const bool by_row = args.hint_row_bytes > args.hint_channel_bytes;
  const int64_t stride = by_row ? args.hint_row_bytes : args.hint_channel_bytes;
  const int64_t bytes =
      by_row ? args.channels * args.hint_channel_bytes : Lanes * args.hint_row_bytes;
  const int64_t first = by_row ? channel * Lanes / MP_INT8_CHANNELS : channel;
  const int64_t end = by_row ? (channel + Channels) * Lanes / MP_INT8_CHANNELS : channel + Channels;
  const char* line = args.hint + panel * Lanes * args.hint_row_bytes + first * stride;
  for (int64_t i = first; i < end; ++i, line += stride) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(line + at, 0, 2);
  }
}

// Calls run(tile, rows left in its panel) for each panel and each `Channels` channels.
template <int64_t Lanes, int64_t Channels, int64_t NoteBytes, class Run>
MP_INLINE void for_each_int8_tile(const mp_multiply_i8_args& args, uint32_t flip, Run run) {
  const int64_t panels = ceil_div(args.input.rows, Lanes);
  for (int64_t panel = 0; panel < panels; ++panel) {
    Int8Tile tile = panel_at<Lanes, NoteBytes>(args.input, panel);
    tile.sums_stride = args.sums_stride;
    tile.accumulate = args.accumulate != 0;
    for (int64_t channel = 0; channel < args.channels; channel += Channels) {
      if (panel == 0) copy_weights(args, channel, Channels, flip);
      if (args.hint != nullptr) prefetch_results<Lanes, Channels>(args, panel, channel);
      tile.upcoming = args.upcoming + (panel == 0 ? channel * args.weights_stride : 0);
      tile.upcoming_stride = panel == 0 ? args.weights_stride : 0;
      tile.weights = static_cast<const uint8_t*>(args.workspace) + channel * MP_INT8_BLOCK;
      tile.sums = args.sums + channel * args.sums_stride + panel * Lanes;
      run(tile, args.input.rows - panel * Lanes);
    }
  }
}

// Calls step(channel, vector, codes, four weights) for one word of K.
template <int64_t Lanes, int64_t Channels, int64_t Vectors, class Step>
MP_INLINE void for_each_product(const uint8_t* codes, const uint8_t* weights, int64_t word,
                                Step step) {
  U32 inputs[Vectors];
  MP_UNROLL
  for (int64_t v = 0; v < Vectors; ++v) {
    inputs[v] = load<U32>(codes + 4 * (word * Lanes + v * kLanes));
  }
  MP_UNROLL
  for (int64_t c = 0; c < Channels; ++c) {
    const U32 four = splat<U32>(load<uint32_t>(weights + c * MP_INT8_BLOCK + 4 * word));
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) step(c, v, inputs[v], four);
  }
}

template <int64_t Channels, int64_t Vectors, class Visit>
MP_INLINE void for_each_sum(Visit visit) {
  MP_UNROLL
  for (int64_t c = 0; c < Channels; ++c) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) visit(c, v);
  }
}

}  // namespace
}  // namespace mp
