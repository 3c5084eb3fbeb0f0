#include "ops/conv/pixels.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/formats.h"

namespace mp {
namespace {

constexpr int64_t kBandBytes = 192 << 10;
constexpr int64_t kLeastBandPositions = 192;  // which share each fetch of the weights
constexpr int64_t kMaxLineBytes = 1 << 20;    // with all the rows that its taps span
constexpr int64_t kMaxTaps = 128;
constexpr int64_t kTileRows = 6;

int64_t reach(const Walk& walk) { return max(walk.taps - 1, 0) * walk.spacing + 1; }

}  // namespace

bool suits_pixels(const Walks& walks, const Values& images, const Channels& channels) {
  const auto& [depth, height, width] = walks.axes();
  const bool is_flat = depth.is_identity() && depth.extent == 1 && depth.target_extent == 1;
  const int64_t line_bytes = 2 * max(width.extent, width.count) * (channels.count + 1);
  return is_flat && channels.last && holds(MP_BF16, images.format) && walks.taps() <= kMaxTaps &&
         walks.product(&Walk::extent) > 0 &&
         max(reach(height), height.step) <= kMaxLineBytes / line_bytes;
}

const uint16_t* read_bf16(const Backend& backend, const Values& values, int64_t first,
                          int64_t count, Scratch& scratch) {
  const char* const from = advance(values.data, first * size_of(values.type));
  if (count == 0 || (values.type == MP_BF16 && values.is_rounded()))
    return reinterpret_cast<const uint16_t*>(from);
  mp_convert_args args = values.conversion(MP_BF16);
  args.src = from;
  args.dst = scratch.take<uint16_t>(count);
  args.rows = 1;
  args.cols = count;
  backend.convert(&args);
  return static_cast<const uint16_t*>(args.dst);
}

Regions::Regions(const Walks& walks, const Channels& to, const Output& out)
    : height_(walks[1]),
      width_(walks[2]),
      down_(stretches_of(height_)),
      across_(stretches_of(width_)),
      channels_(to.count),
      out_(out),
      sink_(out, {to.count, to.count, true}, walks) {}

// The longest comes first, so that memory is first read in order.
std::vector<Regions::Stretch> Regions::stretches_of(const Walk& walk) {
  std::vector<Stretch> stretches;
  for (int64_t position = 0; position < walk.count; ++position) {
    const int64_t start = position * walk.step + walk.first;
    const auto first_from = [&](int64_t source) {
      return start >= source ? 0 : min(ceil_div(source - start, walk.spacing), walk.taps);
    };
    const int64_t first = first_from(0);
    const Span taps{first, first_from(walk.extent) - first};
    if (stretches.empty() || stretches.back().taps.first != taps.first ||
        stretches.back().taps.count != taps.count) {
      stretches.push_back({{position, 0}, taps});
    }
    ++stretches.back().positions.count;
  }
  std::stable_sort(stretches.begin(), stretches.end(), [](const Stretch& a, const Stretch& b) {
    return a.positions.count > b.positions.count;
  });
  return stretches;
}

Span Regions::pixels_of(Span lines) const {
  const auto source_line = [&](int64_t line, int64_t offset) {
    const int64_t row = line % height_.count * height_.step + height_.first + offset;
    return line / height_.count * height_.extent + std::clamp<int64_t>(row, 0, height_.extent);
  };
  const int64_t first = source_line(lines.first, 0);
  const int64_t end = source_line(lines.first + lines.count - 1, reach(height_));
  return {first * width_.extent, (end - first) * width_.extent};
}

int64_t Regions::list_runs(Span down, Span across, int64_t pixel_bytes, const TapWeights& weights,
                           mp_run* runs) const {
  const int64_t joined = weights.steps > 0 && width_.spacing == 1 ? across.count : 1;
  int64_t count = 0;
  for (int64_t row = down.first; row < down.first + down.count; ++row) {
    for (int64_t col = across.first; col < across.first + across.count; col += joined) {
      runs[count++] = {(row * height_.spacing * width_.extent + col * width_.spacing) * pixel_bytes,
                       (row * width_.taps + col) * weights.tap_bytes,
                       max(joined * weights.steps, 1)};
    }
  }
  return count;
}

void Regions::run(const Backend& backend, void (*kernel)(const mp_indirect_args*), Span lines,
                  const Pixels& pixels, const TapWeights& weights, const Bytes& upcoming) const {
  const int64_t positions = lines.count * width_.count;
  const int64_t pixel_bytes = 2 * pixels.channels;
  const auto [channel, channels] = weights.channels;
  Scratch scratch;
  auto* const rows = scratch.take<int64_t>(positions);
  auto* const targets = scratch.take<int64_t>(positions);
  auto* const runs = scratch.take<mp_run>(height_.taps * width_.taps);
  mp_indirect_args args{
      pixels.values,       weights.data,     rows,           targets,        runs, 0, 4,
      weights.panel_bytes, out_.arguments(), upcoming.begin, upcoming.length};
  // Whatever the kernels cannot do is left to the sink.
  const bool is_final = out_.epilogue == nullptr && !sink_.rescales && out_.type != MP_F16;
  if (is_final) {
    args.sink.dst = advance(out_.data, channel * size_of(out_.type));
    args.sink.cols = channels;
    args.sink.dst_stride = channels_;
    if (out_.bias != nullptr) args.sink.col_bias = out_.bias + channel;
  } else {
    const int64_t stride = round_up(channels, 16);
    args.sink = sink_into(scratch.take<float>(positions * stride), MP_F32, 0, channels, stride);
  }
  const int64_t target_step = is_final ? width_.target_step : 1;
  const int64_t end = lines.first + lines.count;
  for (const Stretch& down : down_) {
    for (const Stretch& across : across_) {
      int64_t count = 0;
      for (int64_t image = lines.first / height_.count; image * height_.count < end; ++image) {
        const int64_t top = image * height_.count;
        const int64_t last = min(down.positions.first + down.positions.count, end - top);
        for (int64_t row = max(down.positions.first, lines.first - top); row < last; ++row) {
          const int64_t from_row = image * height_.extent + row * height_.step + height_.first;
          const int64_t source = from_row * width_.extent + width_.first - pixels.first;
          const int64_t to_row =
              image * height_.target_extent + height_.first_target + row * height_.target_step;
          const int64_t target = is_final ? to_row * width_.target_extent + width_.first_target
                                          : (top + row - lines.first) * width_.count;
          const auto [first, cols] = across.positions;
          const int64_t step = width_.step;
          for (int64_t col = first; col < first + cols; ++col, ++count) {
            rows[count] = (source + col * step) * pixel_bytes;
            targets[count] = target + col * target_step;
          }
        }
      }
      if (count == 0) break;
      args.sink.rows = count;
      args.run_count = list_runs(down.taps, across.taps, pixel_bytes, weights, runs);
      kernel(&args);
      args.upcoming_bytes = 0;
    }
  }
  if (is_final) return;
  sink_.store(backend, {0, lines.first * width_.count, positions, channel, channels},
              static_cast<const float*>(args.sink.dst), args.sink.dst_stride);
}

int64_t band_lines(const Walks& walks, int64_t batch, int64_t inputs, int64_t outputs,
                   int64_t least_bands) {
  const int64_t height = walks[1].count;
  // Whole rows are read, and all of an image's once a band goes on into the next.
  const int64_t rows = max(walks[1].step, ceil_div(walks[1].extent, height));
  const int64_t read = 2 * inputs * rows * walks[2].extent;
  const int64_t in_cache = kBandBytes / (read + walks[2].count * (2 * outputs + 16));
  const int64_t least = min(kLeastBandPositions / walks[2].count, kMaxLineBytes / read);
  const int64_t most = max(min(max(in_cache, least), batch * height / least_bands), 1);
  if (most >= height) return height * even_piece(batch, most / height, 1);
  // The columns at an edge then fill their tiles.
  return most >= kTileRows ? most / kTileRows * kTileRows : most;
}

}  // namespace mp
