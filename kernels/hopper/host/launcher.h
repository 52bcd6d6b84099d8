// Enqueues the kernels of one gemm_launch and hands out its workspace.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <climits>
#include <string>
#include <vector>

#include "code.h"
#include "device.h"
#include "gemm.h"

namespace hopper {

struct Grid {
    int64_t blocks;
    int threads, shared_bytes = 0, cluster_blocks = 1;
};

// Planning rehearses a launch: the same code runs, but only adds up the workspace and notes
// the kernels' sources. Its pointers are null, so no choice may depend on one.
class Launcher {
  public:
    Launcher() : rehearses_(true) {}
    // `kernels` are those of the rehearsal's sources, in their order.
    Launcher(void* workspace, void* stream, const cudaKernel_t* kernels, bool overlaps)
        : workspace_(reinterpret_cast<uintptr_t>(workspace)),
          stream_(static_cast<cudaStream_t>(stream)),
          kernels_(kernels),
          overlaps_(overlaps) {}

    template <typename T>
    T* take(int64_t count) {
        const uintptr_t address = workspace_ + workspace_bytes_;
        workspace_bytes_ += round_up(count * sizeof(T), 256);
        return reinterpret_cast<T*>(address);
    }

    // A kernel may start while the one before it in the stream ends, and must wait for that one
    // before it reads or writes memory. Without `overlaps`, the first of a launch starts
    // afterwards.
    void launch(const Code& code, Grid grid, const void* params);

    struct Tiling {
        int lines;
        int sharers;   // blocks that each load a part of a tile
        bool regular;  // tiles start at multiples of `lines`, and take one box a block
        int run = 0;   // see Pairing
    };
    Source source_of(const Operand& operand, Tiling tiling, SourceMaps& maps);

    struct Extents {
        int64_t line_bytes, lines, batch, pitch_bytes, batch_stride_bytes;
        int run = 0;  // in which a box deals the two halves of the lines
    };
    // Boxes of whole k-blocks are swizzled.
    CUtensorMap map_of(void* data, Extents extents, int box_lines, int box_bytes = kBlockBytes);
    CUtensorMap map_of(void* data, int axes, const cuuint64_t* sizes, const cuuint64_t* strides,
                       const cuuint32_t* box);

    bool has_launched() const { return has_launched_; }
    const std::vector<std::string>& sources() const { return sources_; }
    int64_t workspace_bytes() const { return workspace_bytes_; }
    const char* failure() const { return failure_; }

  private:
    bool rehearses_ = false;
    uintptr_t workspace_ = 0;
    cudaStream_t stream_ = nullptr;
    const cudaKernel_t* kernels_ = nullptr;
    bool overlaps_ = false;
    std::vector<std::string> sources_;
    int64_t workspace_bytes_ = 0;
    bool has_launched_ = false;
    const char* failure_ = nullptr;
};

// Looked up at run time, so that the library links without the driver.
PFN_cuTensorMapEncodeTiled_v12000 map_encoder() {
    static void* const function = [] {
        void* found = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                         cudaEnableDefault);
        return found;
    }();
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

void Launcher::launch(const Code& code, Grid grid, const void* params) {
    const bool follows_own = std::exchange(has_launched_, true);
    if (rehearses_) sources_.push_back(code.source());
    if (rehearses_ || failure_) return;
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes),
                              stream_,           attributes,         0};
    if (grid.cluster_blocks > 1) attributes[config.numAttrs++] = cluster_of(grid.cluster_blocks);
    if (follows_own || overlaps_) {
        attributes[config.numAttrs] = {cudaLaunchAttributeProgrammaticStreamSerialization};
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    void* arguments[] = {const_cast<void*>(params)};
    if (const cudaError_t status = cudaLaunchKernelExC(&config, *kernels_++, arguments))
        failure_ = cudaGetErrorString(status);
}

// Maps count in bytes, whatever the format. Loads past an edge give zeros, and stores are clipped.
CUtensorMap Launcher::map_of(void* data, Extents extents, int box_lines, int box_bytes) {
    if (extents.batch_stride_bytes == 0)
        extents.batch = 1, extents.batch_stride_bytes = extents.lines * extents.pitch_bytes;
    cuuint64_t sizes[5] = {cuuint64_t(extents.line_bytes)}, strides[4];
    cuuint32_t box[5] = {cuuint32_t(box_bytes)}, axes = 1;
    const auto add_axis = [&](int64_t size, int64_t stride_bytes, int in_box) {
        sizes[axes] = size, strides[axes - 1] = stride_bytes, box[axes++] = in_box;
    };
    if (const int64_t run = extents.run, half = extents.lines / 2; run) {
        add_axis(run, extents.pitch_bytes, run);
        add_axis(2, half * extents.pitch_bytes, 2);
        add_axis(ceil_div(half, run), run * extents.pitch_bytes, box_lines / (2 * run));
    } else {
        add_axis(extents.lines, extents.pitch_bytes, box_lines);
    }
    add_axis(extents.batch, extents.batch_stride_bytes, 1);
    return map_of(data, axes, sizes, strides, box);
}

CUtensorMap Launcher::map_of(void* data, int axes, const cuuint64_t* sizes,
                             const cuuint64_t* strides, const cuuint32_t* box) {
    CUtensorMap map{};
    if (rehearses_) return map;
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    if (!map_encoder() ||
        map_encoder()(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, axes, data, sizes, strides, box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE,
            box[0] == kBlockBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        failure_ = "the driver refused a tensor map; pointers must be aligned to 16 bytes";
    return map;
}

Source Launcher::source_of(const Operand& operand, Tiling tiling, SourceMaps& maps) {
    const int step = tiling.run ? 2 * tiling.run : 8;  // the swizzle spans 8 lines
    const bool takes_turns = operand.k_major && tiling.lines % (step * tiling.sharers);
    int box_lines = tiling.lines / (takes_turns ? 1 : tiling.sharers), edge_line = INT_MAX,
        edge_lines = 0;
    Extents extents{operand.line_bytes(), operand.lines, operand.batch,
                    operand.pitch() * operand.bits() / 8,
                    operand.elements.batch_stride * operand.bits() / 8};
    if (operand.k_major)
        extents.run = tiling.run;
    else
        extents.line_bytes = 2 * operand.lines, extents.lines = operand.k, box_lines = 64;
    maps.whole = map_of(operand.elements.data, extents, box_lines);
    if (operand.ends_inside_run()) take<uint8_t>(kShortRun * extents.pitch_bytes);
    if (operand.k_major && tiling.regular) {
        const int lines = tiling.run ? round_up(operand.lines, step) : operand.lines;
        edge_lines = lines % tiling.lines;
        edge_line = lines - edge_lines;
        if (edge_lines) maps.edge = map_of(operand.elements.data, extents, edge_lines);
    }
    return {box_lines, edge_line, edge_lines, operand.elements.batch_stride != 0, takes_turns};
}

}  // namespace hopper
