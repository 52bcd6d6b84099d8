#include <cudaTypedefs.h>

#include <climits>
#include <map>
#include <mutex>
#include <utility>

#include "kernels.h"
#include "launcher.h"

namespace hopper {
namespace {

cudaError_t allow_all_shared_memory(const Kernel& kernel) {
    return cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                kSharedBytes);
}

cudaLaunchAttribute cluster_of(int blocks) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(blocks), 1, 1};
    return attribute;
}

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

cudaError_t query_device(int index, Device& device) {
    const Kernel kernel = tiled_kernel<64, false, false>();
    cudaError_t status = cudaDeviceGetAttribute(&device.sms, cudaDevAttrMultiProcessorCount, index);
    if (!status) status = allow_all_shared_memory(kernel);
    device.clusters[1] = device.sms;
    for (int blocks = 2; blocks <= kMostClusterBlocks && !status; ++blocks) {
        cudaLaunchAttribute cluster = cluster_of(blocks);
        const cudaLaunchConfig_t config{
            dim3(blocks), dim3(kernel.threads), kSharedBytes, nullptr, &cluster, 1};
        status = cudaOccupancyMaxActiveClusters(&device.clusters[blocks], kernel.function, &config);
    }
    return status;
}

}  // namespace

void Launcher::check(cudaError_t status) {
    if (status && !failure_) failure_ = cudaGetErrorString(status);
}

void Launcher::launch(const Kernel& kernel, int64_t blocks, int cluster_blocks,
                      const void* params) {
    if (rehearses_) check(allow_all_shared_memory(kernel));
    if (rehearses_ || failure_) return;
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config{dim3(blocks), dim3(kernel.threads), size_t(kernel.shared_bytes),
                              stream_,      attributes,           0};
    if (cluster_blocks > 1) attributes[config.numAttrs++] = cluster_of(cluster_blocks);
    if (std::exchange(has_launched_, true)) {
        attributes[config.numAttrs] = {cudaLaunchAttributeProgrammaticStreamSerialization};
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    void* arguments[] = {const_cast<void*>(params)};
    check(cudaLaunchKernelExC(&config, kernel.function, arguments));
}

// Maps count in bytes, whatever the format. Loads past an edge give zeros, and stores are clipped.
CUtensorMap Launcher::map_of(void* data, Extents extents, int box_lines) {
    CUtensorMap map{};
    if (rehearses_) return map;
    if (extents.batch_stride_bytes == 0)
        extents.batch = 1, extents.batch_stride_bytes = extents.lines * extents.pitch_bytes;
    const cuuint64_t sizes[] = {cuuint64_t(extents.line_bytes), cuuint64_t(extents.lines),
                                cuuint64_t(extents.batch)};
    const cuuint64_t strides[] = {cuuint64_t(extents.pitch_bytes),
                                  cuuint64_t(extents.batch_stride_bytes)};
    const cuuint32_t box[] = {kBlockBytes, cuuint32_t(box_lines), 1}, steps[] = {1, 1, 1};
    if (!map_encoder() ||
        map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, data, sizes, strides, box, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        failure_ = "the driver refused a tensor map; pointers must be aligned to 16 bytes";
    return map;
}

Source Launcher::source_of(const Operand& operand, Tiling tiling, SourceMaps& maps) {
    int box_lines = tiling.lines / tiling.sharers, edge_line = INT_MAX, edge_lines = 0;
    Extents extents{operand.line_bytes(), operand.lines, operand.batch,
                    operand.pitch() * operand.bits() / 8,
                    operand.elements.batch_stride * operand.bits() / 8};
    if (!operand.k_major)
        extents.line_bytes = 2 * operand.lines, extents.lines = operand.k, box_lines = 64;
    maps.whole = map_of(operand.elements.data, extents, box_lines);
    if (operand.k_major && tiling.regular) {
        edge_lines = operand.lines % tiling.lines;
        edge_line = operand.lines - edge_lines;
        if (edge_lines) maps.edge = map_of(operand.elements.data, extents, edge_lines);
    }
    return {box_lines, edge_line, edge_lines, operand.elements.batch_stride != 0};
}

CUtensorMap Launcher::map_of_output(const Epilogue& epilogue, int batch) {
    const View& d = epilogue.d;
    return map_of(d.data,
                  {2 * epilogue.cols, epilogue.rows, batch, 2 * d.row_stride, 2 * d.batch_stride},
                  16);
}

const char* describe_device(Device& device) {
    static std::mutex mutex;
    static std::map<int, Device> known;
    int index;
    if (const cudaError_t status = cudaGetDevice(&index)) return cudaGetErrorString(status);
    const std::lock_guard<std::mutex> lock(mutex);
    if (!known.count(index)) {
        if (const cudaError_t status = query_device(index, device))
            return cudaGetErrorString(status);
        known[index] = device;
    }
    device = known[index];
    return nullptr;
}

}  // namespace hopper
