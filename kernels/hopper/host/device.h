// What the schedules need to know of the GPU.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "../device/params.h"
#include "placeholder.cuh"

namespace hopper {

constexpr int kMostClusterBlocks = 8;

struct Device {
    int sms;
    int clusters[kMostClusterBlocks + 1];  // that can run at once, by size, with one block an SM
};

// Cards of one model differ in how their SMs are grouped, and so in how many clusters fit.
constexpr Device kNominalH100{132, {0, 132, 66, 39, 30, 22, 17, 15, 15}};

// For the device of the calling thread.
cudaError_t allow_all_shared_memory(const void* kernel) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
}

cudaLaunchAttribute cluster_of(int blocks) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(blocks), 1, 1};
    return attribute;
}

cudaError_t query_device(int index, Device& device) {
    const void* kernel = reinterpret_cast<const void*>(placeholder);
    cudaError_t status = cudaDeviceGetAttribute(&device.sms, cudaDevAttrMultiProcessorCount, index);
    if (!status) status = allow_all_shared_memory(kernel);
    device.clusters[1] = device.sms;
    for (int blocks = 2; blocks <= kMostClusterBlocks && !status; ++blocks) {
        cudaLaunchAttribute cluster = cluster_of(blocks);
        const cudaLaunchConfig_t config{dim3(blocks), dim3(384), kSharedBytes,
                                        nullptr,      &cluster,  1};
        status = cudaOccupancyMaxActiveClusters(&device.clusters[blocks], kernel, &config);
    }
    return status;
}

// Null, or why the current device cannot be used.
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
