// Enqueues the kernels of one gemm_launch and hands out its workspace.
#pragma once

#include <cuda_runtime.h>

#include "gemm.h"

namespace hopper {

// Planning rehearses a launch: the same code runs, but only adds up the workspace and prepares
// the kernels. Its pointers are null, so no choice may depend on one.
class Launcher {
  public:
    Launcher() : rehearses_(true) {}
    Launcher(void* workspace, void* stream)
        : workspace_(reinterpret_cast<uintptr_t>(workspace)),
          stream_(static_cast<cudaStream_t>(stream)) {}

    template <typename T>
    T* take(int64_t count) {
        const uintptr_t address = workspace_ + workspace_bytes_;
        workspace_bytes_ += round_up(count * sizeof(T), 256);
        return reinterpret_cast<T*>(address);
    }

    // Every kernel but the first may start while its predecessor ends, and must wait for it before
    // it reads anything that the predecessor writes. Nothing overlaps the previous gemm_launch.
    void launch(const Kernel& kernel, int64_t blocks, int cluster_blocks, const void* params);

    struct Tiling {
        int lines;
        int sharers;   // blocks that each load a part of a tile
        bool regular;  // tiles start at multiples of `lines`, and take one box a block
    };
    Source source_of(const Operand& operand, Tiling tiling, SourceMaps& maps);

    // Of a 16-bit D whose rows are contiguous, in boxes of one slab.
    CUtensorMap map_of_output(const Epilogue& epilogue, int batch);

    bool has_launched() const { return has_launched_; }
    int64_t workspace_bytes() const { return workspace_bytes_; }
    const char* failure() const { return failure_; }

  private:
    struct Extents {
        int64_t line_bytes, lines, batch, pitch_bytes, batch_stride_bytes;
    };
    CUtensorMap map_of(void* data, Extents extents, int box_lines);
    void check(cudaError_t status);

    bool rehearses_ = false;
    uintptr_t workspace_ = 0;
    cudaStream_t stream_ = nullptr;
    int64_t workspace_bytes_ = 0;
    bool has_launched_ = false;
    const char* failure_ = nullptr;
};

constexpr int kMostClusterBlocks = 8;

struct Device {
    int sms;
    int clusters[kMostClusterBlocks + 1];  // that can run at once, by size, with one block an SM
};

// Null, or why the current device cannot be used.
const char* describe_device(Device& device);

}  // namespace hopper
