// A HIP runtime and ROCTx with no GPU behind them. It is compiled against HIP's own headers, which
// checks every signature and struct. A kernel runs as its namesake in the emulator.
//
// MOCK_HIP_NAME, _ARCH and _CARDS describe the cards, MOCK_HIP_EMULATOR is the emulator's library,
// and ROCTx calls and GEMM launches are appended to MOCK_HIP_LOG.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "amd/arguments.h"
#include "amd/f16_wmma_probe.hip"
#include "harness/harness.cu"

namespace {

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Clock = std::chrono::steady_clock;

constexpr size_t kMemoryBytes = size_t(4) << 30;
constexpr int kComputeUnits = 2;
Graph* capturing;
std::map<const void*, std::string> kernel_names;

int cards() { return getenv("MOCK_HIP_CARDS") ? atoi(getenv("MOCK_HIP_CARDS")) : 1; }

void note(const std::string& line) {
    FILE* log = fopen(getenv("MOCK_HIP_LOG"), "a");
    fprintf(log, "%s\n", line.c_str());
    fclose(log);
}

template <class T, class Value>
hipError_t give(T* target, Value value) {
    *target = (T)value;
    return hipSuccess;
}

hipError_t give_text(char* target, int size, const char* text) {
    snprintf(target, size, "%s", text);
    return hipSuccess;
}

hipError_t enqueue(Work work) {
    capturing ? capturing->push_back(work) : work();
    return hipSuccess;
}

hipError_t enqueue_copy(void* target, const void* source, size_t bytes) {
    return enqueue([=] { memcpy(target, source, bytes); });
}

hipError_t wait() { return capturing ? hipErrorStreamCaptureUnsupported : hipSuccess; }

void run(uint32_t blocks, int threads, const Work& kernel) {
    const int lanes = strncmp(getenv("MOCK_HIP_ARCH"), "gfx9", 4) ? 32 : 64;
    if (amd::emulator::run_grid(blocks, threads, lanes, kernel)) abort();
}

template <class... Parameters>
Work bind(void (*kernel)(Parameters...), void** values) {
    const std::tuple<Parameters...> copies{*static_cast<Parameters*>(*values++)...};
    return [=] { std::apply(kernel, copies); };
}

// The gate does nothing: work is done as it is queued, so nobody could open it.
using Binder = Work (*)(void**);
const std::map<std::string, Binder> kHarness = {
    {"gate", [](void**) { return Work(); }},
    {"checksum", [](void** values) { return bind(checksum, values); }},
    {"negate_columns", [](void** values) { return bind(negate_columns, values); }},
    {"compare", [](void** values) { return bind(compare, values); }},
    {"decode", [](void** values) { return bind(decode, values); }},
    {"product", [](void** values) { return bind(product, values); }},
    {"f16_wmma_probe", [](void** values) { return bind(f16_wmma_probe, values); }}};

}  // namespace

extern "C" {

hipError_t hipInit(unsigned) { return getenv("MOCK_HIP_NAME") ? hipSuccess : hipErrorNoDevice; }
const char* hipGetErrorString(hipError_t) { return "the mock refused"; }
hipError_t hipDrvGetErrorString(hipError_t error, const char** text) {
    return give(text, hipGetErrorString(error));
}
hipError_t hipRuntimeGetVersion(int* version) { return give(version, HIP_VERSION); }
hipError_t hipGetDeviceCount(int* count) { return give(count, cards()); }
hipError_t hipGetDevice(int* device) { return give(device, 0); }
hipError_t hipSetDevice(int device) { return device < cards() ? hipSuccess : hipErrorInvalidDevice; }
hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) { return give(device, ordinal); }
hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) {
    return give_text(name, size, getenv("MOCK_HIP_NAME"));
}
hipError_t hipDeviceGetPCIBusId(char* id, int size, int device) {
    return give_text(id, size, ("FFFF:C" + std::to_string(device + 1) + ":00.0").c_str());
}
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t) { return give(bytes, kMemoryBytes); }

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
    if (attribute == hipDeviceAttributeClockRate) return give(value, 2100000);
    if (attribute == hipDeviceAttributeMultiprocessorCount) return give(value, kComputeUnits);
    return hipErrorInvalidValue;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
    *properties = {};
    properties->multiProcessorCount = kComputeUnits;
    return give_text(properties->gcnArchName, sizeof properties->gcnArchName,
                     getenv("MOCK_HIP_ARCH"));
}

hipError_t hipDevicePrimaryCtxRetain(hipCtx_t* context, hipDevice_t) { return give(context, 1); }
hipError_t hipCtxSetCurrent(hipCtx_t) { return hipSuccess; }
hipError_t hipDeviceSynchronize() { return wait(); }
hipError_t hipStreamSynchronize(hipStream_t) { return wait(); }
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return give(stream, 1); }

hipError_t hipMemGetInfo(size_t* unused, size_t* total) {
    return give(unused, *total = kMemoryBytes);
}
hipError_t hipMalloc(void** address, size_t bytes) {
    return bytes > kMemoryBytes || posix_memalign(address, 256, bytes) ? hipErrorOutOfMemory
                                                                       : hipSuccess;
}
hipError_t hipHostMalloc(void** address, size_t bytes, unsigned) {
    return hipMalloc(address, bytes);
}
hipError_t hipFree(void* address) {
    free(address);
    return wait();
}
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t target, const void* source, size_t bytes,
                              hipStream_t) {
    return enqueue_copy(target, source, bytes);
}
hipError_t hipMemcpyDtoHAsync(void* target, hipDeviceptr_t source, size_t bytes, hipStream_t) {
    return enqueue_copy(target, source, bytes);
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t target, hipDeviceptr_t source, size_t bytes,
                              hipStream_t) {
    return enqueue_copy(target, source, bytes);
}
hipError_t hipMemsetD8Async(hipDeviceptr_t target, unsigned char byte, size_t bytes, hipStream_t) {
    return enqueue([=] { memset(target, byte, bytes); });
}

hipError_t hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode mode) {
    return mode == hipStreamCaptureModeRelaxed ? give(&capturing, new Graph) : hipErrorInvalidValue;
}
hipError_t hipStreamEndCapture(hipStream_t, hipGraph_t* graph) {
    return give(graph, std::exchange(capturing, nullptr));
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                        unsigned long long) {
    return give(executable, new Graph(*(Graph*)graph));
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t) {
    for (const Work& work : *(Graph*)executable) work();
    return hipSuccess;
}
hipError_t hipGraphDestroy(hipGraph_t graph) {
    delete (Graph*)graph;
    return hipSuccess;
}
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    return hipGraphDestroy((hipGraph_t)executable);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
    return give(event, new Clock::time_point);
}
hipError_t hipEventRecordWithFlags(hipEvent_t event, hipStream_t, unsigned flags) {
    if (capturing && flags != hipEventRecordExternal) return hipErrorCapturedEvent;
    return enqueue([=] { *(Clock::time_point*)event = Clock::now(); });
}
hipError_t hipEventSynchronize(hipEvent_t) { return wait(); }
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) {
    const auto elapsed = *(Clock::time_point*)stop - *(Clock::time_point*)start;
    return give(ms, std::chrono::duration<float, std::milli>(elapsed).count());
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    constexpr char kAmdgpuElf[] = "\177ELF\2\1\1\100";
    return memcmp(image, kAmdgpuElf, 8) ? hipErrorInvalidImage : give(module, 1);
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t, const char* name) {
    return kHarness.count(name) ? give(function, kHarness.at(name)) : hipErrorNotFound;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned width, unsigned height, unsigned,
                                 unsigned threads, unsigned, unsigned, unsigned, hipStream_t,
                                 void** values, void**) {
    const Work kernel = ((Binder)function)(values);
    return enqueue([=] {
        grid_width = width;
        if (kernel) run(width * height, threads, kernel);
    });
}

// What clang's host code calls.
void** __hipRegisterFatBinary(const void*) { return new void*; }
void __hipUnregisterFatBinary(void** handle) { delete handle; }
void __hipRegisterFunction(void**, const void* handle, char*, const char* name) {
    kernel_names[handle] = name;
}
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) {
    return hipErrorNotSupported;
}

hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int,
                                                        size_t) {
    return kernel_names.count(kernel) ? give(blocks, 1) : hipErrorInvalidDeviceFunction;
}
hipError_t hipLaunchKernel(const void* handle, dim3 grid, dim3 block, void** values, size_t,
                           hipStream_t stream) {
    static void* emulator = dlopen(getenv("MOCK_HIP_EMULATOR"), RTLD_NOW | RTLD_LOCAL);
    void* namesake = emulator ? dlsym(emulator, kernel_names[handle].c_str()) : nullptr;
    if (!namesake || !stream) return hipErrorInvalidDeviceFunction;
    const Work kernel = bind((amd::KernelFunction)namesake, values);
    return enqueue([=] {
        note("launch");
        run(grid.x, block.x, kernel);
    });
}

int roctxRangePushA(const char* name) { return note(std::string("push ") + name), 0; }
int roctxRangePop() { return note("pop"), 0; }
int roctxProfilerPause(uint64_t thread) { return note("pause " + std::to_string(thread)), 0; }
int roctxProfilerResume(uint64_t thread) { return note("resume " + std::to_string(thread)), 0; }

}  // extern "C"
