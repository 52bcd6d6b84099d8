// Kernels are compiled when a plan first needs them, each from a few lines that name its form.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace hopper {

// Names a struct with `Params`, `kThreads`, `kBlocksPerSm` and `run`. If there is a form, the
// struct is a template over the form's fields.
class Code {
  public:
    Code(const char* header, const char* name) : header_(header), name_(name) {}

    template <typename Form>
    Code(const char* header, const char* name, const Form& form)
        : header_(header), name_(name), count_(sizeof form / sizeof(int)) {
        static_assert(sizeof form <= sizeof fields_);
        std::memcpy(fields_, &form, sizeof form);
    }

    std::string source() const {
        std::string body = name_;
        for (int i = 0; i < count_; ++i) body += (i ? ", " : "<") + std::to_string(fields_[i]);
        if (count_) body += ">";
        return "#include \"hopper/" + std::string(header_) + "\"\n" +
               "using Body = hopper::" + body + ";\n" +
               "extern \"C\" __global__ __launch_bounds__(Body::kThreads, Body::kBlocksPerSm)\n" +
               "void hopper" + name_ +
               "(const __grid_constant__ Body::Params params) { Body::run(params); }\n";
    }

  private:
    const char *header_, *name_;
    int count_ = 0, fields_[32];
};

// By their sources. They serve every device, and stay until the process ends.
class LoadedKernels {
  public:
    cudaKernel_t find(const std::string& source) {
        const std::lock_guard<std::mutex> lock(mutex_);
        const auto found = kernels_.find(source);
        return found == kernels_.end() ? nullptr : found->second;
    }

    cudaError_t load(const std::string& source, const char* path) {
        const std::lock_guard<std::mutex> lock(mutex_);
        if (kernels_.count(source)) return cudaSuccess;
        cudaLibrary_t library;
        cudaKernel_t kernel;
        cudaError_t status =
            cudaLibraryLoadFromFile(&library, path, nullptr, nullptr, 0, nullptr, nullptr, 0);
        if (!status) status = cudaLibraryEnumerateKernels(&kernel, 1, library);
        if (!status) kernels_[source] = kernel;
        return status;
    }

  private:
    std::mutex mutex_;
    std::map<std::string, cudaKernel_t> kernels_;
};

static LoadedKernels& loaded_kernels() {
    static LoadedKernels kernels;
    return kernels;
}

}  // namespace hopper
