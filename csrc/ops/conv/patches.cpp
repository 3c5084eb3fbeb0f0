#include "ops/conv/patches.h"

#include <algorithm>
#include <functional>

#include "base/arithmetic.h"

namespace mp {
namespace {

// A shorter run does not fill one step of `convert` on AVX-512.
constexpr int64_t kLongRun = 32;

// Folds the outer axes into the last while neither has taps or strides, to lengthen the runs.
Walks fold_identities(Walks walks) {
  for (int axis = 1; axis >= 0 && walks[2].is_identity() && walks[axis].is_identity(); --axis) {
    walks[2].count = walks[2].extent = walks[2].count * walks[axis].count;
    walks[2].step = 1;
    walks[axis].count = walks[axis].extent = 1;
  }
  return walks;
}

// One channel is both first and last, and first has the longer runs.
bool is_last(const Channels& channels, PatchSource::Rows rows) {
  return channels.last && (channels.count > 1 || rows == PatchSource::Rows::kPatches);
}

}  // namespace

PatchSource::PatchSource(const Values& images, const Channels& channels, const Walks& walks,
                         Rows rows)
    : Source(images.traits(is_last(channels, rows) == (rows == Rows::kEntries))),
      images_(images),
      channels_{channels.count, channels.per_group, is_last(channels, rows)},
      walks_(fold_identities(walks)),
      rows_(rows) {
  is_pointwise_ = std::all_of(walks_.begin(), walks_.end(), std::mem_fn(&Walk::is_identity));
  if (channels_.last && is_pointwise_) {
    for (int64_t first = 0; first < channels.count; first += channels.per_group) {
      group_offsets_.push_back(first);
    }
    matrix_.emplace(images, transposed ? 1 : channels.count, transposed ? channels.count : 1,
                    group_offsets_.data());
    in_place = matrix_->in_place;
  }
  for (const Walk& walk : walks_) {
    const int64_t last = (walk.count - 1) * walk.step + walk.first + (walk.taps - 1) * walk.spacing;
    reads_padding_ = reads_padding_ || walk.first < 0 || last >= walk.extent;
  }
  const auto& [depth, height, width] = walks_.axes();
  joins_taps_ = width.spacing == 1 && channels.per_group == channels.count;
  joins_rows_ = width.step == 1 && height.step == 1 && width.count == width.extent;
  if (channels_.last) {
    long_runs_ = channels.per_group * (joins_taps_ ? width.taps : 1) >= kLongRun;
  } else {
    long_runs_ = width.step == 1 && width.count * (joins_rows_ ? height.count : 1) >= kLongRun;
  }
  for (size_t axis = 0; axis < inside_.size(); ++axis) {
    const Walk& walk = walks_[axis + 1];
    const auto first_reaching = [&](int64_t index) {
      return min(ceil_div(max(index, 0), walk.step), walk.count);
    };
    for (int64_t tap = 0; tap < walk.taps; ++tap) {
      const int64_t offset = walk.first + tap * walk.spacing;
      inside_[axis].push_back({first_reaching(-offset), first_reaching(walk.extent - offset)});
    }
  }
}

PatchSource::Part PatchSource::part_of(const Window& window) const {
  const Range rows{window.row, window.row + window.rows};
  const Range depth{window.k, window.k + window.depth};
  return rows_ != Rows::kEntries ? Part{window.batch, rows, depth}
                                 : Part{window.batch, depth, rows};
}

Bytes PatchSource::memory(const Window& window) const {
  if (matrix_) return matrix_->memory(window);
  if (!is_pointwise_) return {};
  // Channels first: a line for each channel, as far as the first image goes.
  const auto& [group, positions, entries] = part_of(window);
  const int64_t plane = walks_.positions();
  const int64_t bytes = size_of(images_.type);
  const int64_t channel =
      positions.begin / plane * channels_.count + group * channels_.per_group + entries.begin;
  const int64_t first = positions.begin % plane;
  return {advance(images_.data, (channel * plane + first) * bytes), entries.end - entries.begin,
          min(positions.end - positions.begin, plane - first) * bytes, plane * bytes};
}

mp_block PatchSource::read(const mp_backend& backend, const Window& window, mp_dtype type,
                           void* staging) const {
  if (matrix_) return matrix_->read(backend, window, type, staging);
  if (is_pointwise_ && type == MP_BF16 && cheapest_type == MP_BF16) {
    // A window within one image is a matrix already.
    if (const Bytes own = memory(window);
        own.length == 2 * (rows_ == Rows::kEntries ? window.depth : window.rows))
      return {own.begin, window.rows, window.depth, own.stride / 2, type, transposed ? 1 : 0};
  }
  const Part part = part_of(window);
  const Gather gather(backend, images_, window, transposed, type, staging, long_runs_);
  if (reads_padding_ && !(channels_.last && long_runs_)) gather.clear();
  if (channels_.last) {
    gather_channels_last(gather, part);
  } else if (!long_runs_ && !reads_padding_ && walks_[2].count < kLongRun) {
    gather_by_index(gather, part);
  } else {
    gather_channels_first(gather, part);
  }
  return gather.finish();
}

// A line is one position. It is made of runs of channels, which are copied a row of positions at
// a time.
void PatchSource::gather_channels_last(const Gather& gather, const Part& part) const {
  const Walk& depth = walks_[0];
  const Walk& height = walks_[1];
  const Walk& width = walks_[2];
  const int64_t per_group = channels_.per_group;
  const int64_t row_values = width.extent * channels_.count;
  const int64_t stride = width.step * channels_.count;
  struct Run {
    int64_t column, length, slice, row, offset;
  };
  Scratch scratch;
  auto* runs = scratch.take<Run>((part.entries.end - part.entries.begin) / per_group + 2);
  int64_t run_count = 0;
  for (int64_t entry = part.entries.begin; entry < part.entries.end; ++run_count) {
    const int64_t tap = entry / per_group;
    const int64_t channel = entry % per_group;
    const int64_t col_tap = tap % width.taps;
    const int64_t longest = (joins_taps_ ? width.taps - col_tap : 1) * per_group - channel;
    runs[run_count] = {entry - part.entries.begin, min(longest, part.entries.end - entry),
                       depth.first + tap / width.taps / height.taps * depth.spacing,
                       height.first + tap / width.taps % height.taps * height.spacing,
                       (width.first + col_tap * width.spacing) * channels_.count +
                           part.group * per_group + channel};
    entry += runs[run_count].length;
  }

  const int64_t positions = part.positions.end - part.positions.begin;
  walks_.for_each_row(part.positions.begin, positions, [&](const PositionRun& along) {
    const int64_t line = along.index;
    for (const Run* run = runs; run != runs + run_count; ++run) {
      const int64_t from_slice = along.slice * depth.step + run->slice;
      const int64_t from_row = along.row * height.step + run->row;
      // Few long runs meet padding, so the block has not been cleared for them.
      if (!depth.reaches(from_slice) || !height.reaches(from_row)) {
        if (long_runs_) gather.clear({line, along.count}, run->column, run->length);
        continue;
      }
      const int64_t row_start =
          ((along.image * depth.extent + from_slice) * height.extent + from_row) * row_values;
      const auto start_of = [&](int64_t i) { return (along.col + i) * stride + run->offset; };
      const auto copy_clipped = [&](int64_t i) {
        if (long_runs_) gather.clear({line + i, 1}, run->column, run->length);
        const int64_t skipped = max(0, -start_of(i));
        gather.copy({line + i, 1}, run->column + skipped,
                    min(run->length, row_values - start_of(i)) - skipped,
                    row_start + start_of(i) + skipped, stride);
      };
      int64_t begin = 0;
      int64_t end = along.count;
      while (begin < end && start_of(begin) < 0) copy_clipped(begin++);
      while (begin < end && start_of(end - 1) + run->length > row_values) copy_clipped(--end);
      gather.copy({line + begin, end - begin}, run->column, run->length,
                  row_start + start_of(begin), stride);
    }
  });
}

// A line is one channel and tap. All the channels of a tap are copied together.
void PatchSource::gather_channels_first(const Gather& gather, const Part& part) const {
  const auto& [depth, height, width] = walks_.axes();
  const int64_t taps = walks_.taps();
  const int64_t entries = part.entries.end - part.entries.begin;
  const int64_t plane = height.count * width.count;
  for (int64_t position = part.positions.begin; position < part.positions.end;) {
    const int64_t begin = position % plane;
    const int64_t end = min(plane, begin + part.positions.end - position);
    const int64_t slice = position / plane % depth.count;
    const int64_t image = position / plane / depth.count;
    for (int64_t line = 0; line < min(taps, entries); ++line) {
      const int64_t tap = (part.entries.begin + line) % taps;
      const int64_t channel = part.group * channels_.per_group + (part.entries.begin + line) / taps;
      const int64_t from_slice =
          slice * depth.step + depth.first + tap / width.taps / height.taps * depth.spacing;
      if (!depth.reaches(from_slice)) continue;
      const int64_t source = ((image * channels_.count + channel) * depth.extent + from_slice) *
                             height.extent * width.extent;
      gather_plane(gather, {line, ceil_div(entries - line, taps), taps},
                   position - part.positions.begin - begin, {begin, end}, source,
                   tap / width.taps % height.taps, tap % width.taps);
    }
    position += end - begin;
  }
}

// Channels first, where rows are so short that one table of offsets serves every line best.
void PatchSource::gather_by_index(const Gather& gather, const Part& part) const {
  const Walk& depth = walks_[0];
  const Walk& height = walks_[1];
  const Walk& width = walks_[2];
  const int64_t count = part.positions.end - part.positions.begin;
  const int64_t channel_values = walks_.product(&Walk::extent);
  Scratch scratch;
  const bool by_run = width.step == 1 && width.count >= 8;
  auto* offsets = scratch.take<int64_t>(by_run ? 0 : count);
  auto* runs = scratch.take<Gather::Run>(by_run ? count / width.count + 2 : 0);
  int64_t run_count = 0;
  walks_.for_each_row(part.positions.begin, count, [&](const PositionRun& run) {
    const int64_t from_row = run.slice * depth.step * height.extent + run.row * height.step;
    const int64_t start = run.image * channels_.count * channel_values + from_row * width.extent;
    if (by_run) runs[run_count++] = {start + run.col, run.count};
    for (int64_t i = 0; !by_run && i < run.count; ++i) {
      offsets[run.index + i] = start + (run.col + i) * width.step;
    }
  });
  const auto place = [](const Walk& walk, int64_t tap) {
    return walk.first + tap % walk.taps * walk.spacing;
  };
  for (int64_t entry = part.entries.begin; entry < part.entries.end; ++entry) {
    const int64_t channel = part.group * channels_.per_group + entry / walks_.taps();
    const int64_t from_row = place(depth, entry / width.taps / height.taps) * height.extent +
                             place(height, entry / width.taps);
    const int64_t line = entry - part.entries.begin;
    const int64_t source = channel * channel_values + from_row * width.extent + place(width, entry);
    by_run ? gather.pick(line, source, runs, run_count) : gather.pick(line, source, offsets);
  }
}

// Position p of the plane that starts at `source` goes to column + p.
void PatchSource::gather_plane(const Gather& gather, const LineRange& lines, int64_t column,
                               Range positions, int64_t source, int64_t row_tap,
                               int64_t col_tap) const {
  const Walk& height = walks_[1];
  const Walk& width = walks_[2];
  const Range rows = inside_[0][row_tap];
  const Range cols = inside_[1][col_tap];
  const int64_t first_row =
      max(rows.begin, (positions.begin - cols.end + width.count) / width.count);
  const int64_t end_row = min(rows.end, ceil_div(positions.end - cols.begin, width.count));
  if (cols.begin >= cols.end || first_row >= end_row) return;
  const int64_t channel_values = walks_.product(&Walk::extent);
  source += (height.first + row_tap * height.spacing) * width.extent + width.first +
            col_tap * width.spacing;

  if (joins_rows_) {
    // One run across the rows, and then zeros where it wrapped around.
    const int64_t begin = max(positions.begin, first_row * width.count + cols.begin);
    const int64_t end = min(positions.end, (end_row - 1) * width.count + cols.end);
    gather.copy(lines, column + begin, end - begin, source + begin, channel_values);
    const int64_t gap = width.count - (cols.end - cols.begin);
    if (gap > 0) {
      gather.zero(lines, column + first_row * width.count + cols.end, gap, end_row - first_row - 1,
                  width.count);
    }
    return;
  }
  for (int64_t row = first_row; row < end_row; ++row) {
    const int64_t begin = max(cols.begin, positions.begin - row * width.count);
    const int64_t end = min(cols.end, positions.end - row * width.count);
    gather.copy(lines, column + row * width.count + begin, end - begin,
                source + row * height.step * width.extent + begin * width.step, channel_values,
                width.step);
  }
}

}  // namespace mp
