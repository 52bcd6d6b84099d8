// What the tiled kernel's warp roles agree on: its shared memory, and how it starts.
#pragma once

#include "ring.cuh"
#include "tile_writer.cuh"

namespace hopper {

constexpr int kTiledThreads = 384;

template <int kTileCols, bool kPromoting, bool kBareTiles>
struct TiledLayout {
    static constexpr int kCols = kTileCols;
    static constexpr bool kPromotes = kPromoting, kBare = kBareTiles;

    static constexpr int kPromotedParts = kCols > 192 ? 2 : 1;
    // For TileWriter: wide promoting tiles have no registers in which to keep a result pending.
    static constexpr bool kDefersWrites = !kPromotes || kCols < 192;
    static constexpr int kBuffers = kPromotes && kCols == 192 ? 3 : 2;  // enough for one part

    static constexpr int kXBytes = kTileRows * kBlockBytes;
    static constexpr int kStageBytes = kXBytes + kCols * kBlockBytes;
    static constexpr int kScaleBytes = kPromotes ? (kTileRows + 4) * 4 : 0;
    static constexpr int kStagingBytes = kConsumerWarps * kBuffers * kSlabBytes;
    static constexpr int kStages =
        (kSharedBytes - kStagingBytes) / (kStageBytes + kScaleBytes + Ring::kBytesPerStage);

    // Offsets in shared memory. The staging buffers come first.
    static constexpr int kTiles = kStagingBytes;
    static constexpr int kScales = kTiles + kStages * kStageBytes;
    static constexpr int kBarriers = kScales + kStages * kScaleBytes;
    static constexpr int kBytes = kBarriers + kStages * Ring::kBytesPerStage;
};

// Every warp passes this once, after all that it can prepare without the barriers.
HOPPER_DEVICE void wait_for_barriers(const Ring& ring) {
    if (ring.sharers > 1) cluster_arrive_relaxed();
    sync_at(kStartBarrier, kTiledThreads);
    if (ring.sharers > 1) cluster_wait();
}

}  // namespace hopper
