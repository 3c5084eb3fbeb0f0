// The matrix of image patches, which is never built whole: the driver reads it block by block.
#pragma once

#include <optional>

#include "ops/conv/gather.h"
#include "ops/conv/geometry.h"

namespace mp {

// A patch has an entry for each channel of a group and each tap, in the order of a filter in the
// same memory format. Positions run over the whole batch, and groups are the product's batch.
class PatchSource : public Source {
 public:
  // With kPatches, rows are positions too, and images with channels last are never transposed.
  enum class Rows : uint8_t { kPositions, kEntries, kPatches };

  PatchSource(const Values& images, const Channels& channels, const Walks& walks, Rows rows);
  PatchSource(const PatchSource&) = delete;
  PatchSource& operator=(const PatchSource&) = delete;

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;
  [[nodiscard]] Bytes memory(const Window& window) const override;

 private:
  struct Range {
    int64_t begin, end;
  };
  struct Part {
    int64_t group;
    Range positions, entries;
  };

  [[nodiscard]] Part part_of(const Window& window) const;
  void gather_channels_last(const Gather& gather, const Part& part) const;
  void gather_channels_first(const Gather& gather, const Part& part) const;
  void gather_by_index(const Gather& gather, const Part& part) const;
  void gather_plane(const Gather& gather, const LineRange& lines, int64_t column, Range positions,
                    int64_t source, int64_t row_tap, int64_t col_tap) const;

  const Values images_;
  const Channels channels_;
  Walks walks_;
  const Rows rows_;
  // Pointwise with channels last: the images are the matrix already.
  std::vector<int64_t> group_offsets_;
  std::optional<MatrixSource> matrix_;
  bool is_pointwise_;
  bool reads_padding_ = false;
  bool long_runs_;
  bool joins_taps_;  // channels last: the taps along a row are adjacent in memory
  bool joins_rows_;  // channels first: so are the rows of one tap
  // For each tap, the positions along the last two axes that read inside the image.
  std::array<std::vector<Range>, 2> inside_;
};

}  // namespace mp
