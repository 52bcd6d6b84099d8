/* SwiGLU, which cuBLASLt cannot fuse. As in a serving engine, the library writes all N columns, and
 * one kernel of ours then reads them once and writes D.
 */
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>

#include "backend.h"

namespace cublaslt {
namespace {

constexpr int THREADS = 256, VECTOR_BYTES = 16, MOST_GRID_SIDE = 65535;

/* In elements. A line is a row of D, or a column of a column-major one. */
struct Lines {
    int64_t batch, count, length;
    int64_t sums_batch_stride, sums_pitch, up_offset;
    int64_t d_batch_stride, d_pitch;
};

template <typename Element, int WIDTH>
struct alignas(WIDTH * sizeof(Element)) Vector {
    Element each[WIDTH];
};

__device__ double swiglu(double gate, double up) { return gate / (1 + exp(-gate)) * up; }
__device__ float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

template <typename Sum, typename Result, int WIDTH>
__global__ void multiply_halves(const Sum* __restrict__ sums, Result* __restrict__ d, Lines lines) {
    using Wide = std::conditional_t<sizeof(Sum) == 8, double, float>;
    const int64_t first = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * WIDTH;
    if (first >= lines.length) return;
    for (int64_t entry = blockIdx.z; entry < lines.batch; entry += gridDim.z)
        for (int64_t line = blockIdx.y; line < lines.count; line += gridDim.y) {
            const Sum* from = sums + entry * lines.sums_batch_stride + line * lines.sums_pitch;
            const auto gate = *reinterpret_cast<const Vector<Sum, WIDTH>*>(from + first);
            const auto up =
                *reinterpret_cast<const Vector<Sum, WIDTH>*>(from + lines.up_offset + first);
            Vector<Result, WIDTH> results;
            for (int i = 0; i < WIDTH; ++i)
                results.each[i] = Result(swiglu(Wide(gate.each[i]), Wide(up.each[i])));
            Result* to = d + entry * lines.d_batch_stride + line * lines.d_pitch;
            *reinterpret_cast<Vector<Result, WIDTH>*>(to + first) = results;
        }
}

template <typename Sum, typename Result>
void launch(const void* sums, void* d, const Lines& lines, cudaStream_t stream) {
    constexpr int WIDEST = VECTOR_BYTES / sizeof(Sum);
    const bool aligned =
        (lines.length | lines.up_offset | lines.d_batch_stride | lines.d_pitch) % WIDEST == 0;
    const dim3 grid(ceil_div(lines.length, THREADS * (aligned ? WIDEST : 1)),
                    std::min<int64_t>(lines.count, MOST_GRID_SIDE),
                    std::min<int64_t>(lines.batch, MOST_GRID_SIDE));
    const auto kernel =
        aligned ? multiply_halves<Sum, Result, WIDEST> : multiply_halves<Sum, Result, 1>;
    kernel<<<grid, THREADS, 0, stream>>>(static_cast<const Sum*>(sums), static_cast<Result*>(d),
                                         lines);
}

template <typename Sum>
auto launcher_for_16_bits(int d_format) {
    if (d_format == GEMM_E4M3) return launch<Sum, __nv_fp8_e4m3>;
    return d_format == GEMM_E5M2 ? launch<Sum, __nv_fp8_e5m2> : launch<Sum, Sum>;
}

auto launcher_for(int sums_format, int d_format) {
    if (sums_format == GEMM_BF16) return launcher_for_16_bits<__nv_bfloat16>(d_format);
    if (sums_format == GEMM_FP16) return launcher_for_16_bits<__half>(d_format);
    return sums_format == GEMM_FP64 ? launch<double, double> : launch<float, float>;
}

int64_t pitch_of(const gemm_tensor& tensor) {
    return tensor.column_major ? tensor.col_stride : tensor.row_stride;
}

/* D's own, or for an fp8 D the 16-bit one that the library wants of its addends. */
int sums_format(const gemm_problem& problem) {
    if (format_of(problem, GEMM_D).bits > 8) return problem.tensors[GEMM_D].format;
    for (gemm_role role : {GEMM_C, GEMM_BIAS})
        if (problem.tensors[role].format == GEMM_FP16) return GEMM_FP16;
    return GEMM_BF16;
}

}  // namespace

SwigluPass::SwigluPass(const gemm_problem& problem) : problem_(problem), product_(problem) {
    product_.activation = GEMM_IDENTITY;
    gemm_tensor& sums = product_.tensors[GEMM_D];
    sums.format = sums_format(problem), sums.cols = problem.n;
    const int element_bytes = format_of(product_, GEMM_D).bits / 8;
    const int64_t pitch =
        round_up(sums.column_major ? sums.rows : sums.cols, VECTOR_BYTES / element_bytes);
    (sums.column_major ? sums.col_stride : sums.row_stride) = pitch;
    const int64_t elements = pitch * (sums.column_major ? sums.cols : sums.rows);
    sums.batch_stride = sums.batch > 1 ? elements : 0;
    bytes_ = round_up(sums.batch * elements * element_bytes, FULL_ALIGNMENT_BYTES);
}

void SwigluPass::enqueue(const void* sums, const gemm_arguments& arguments) const {
    const gemm_tensor &from = product_.tensors[GEMM_D], &d = problem_.tensors[GEMM_D];
    const Lines lines = {d.batch,
                         d.column_major ? d.cols : d.rows,
                         d.column_major ? d.rows : d.cols,
                         from.batch_stride,
                         pitch_of(from),
                         d.cols * from.col_stride,
                         d.batch_stride,
                         pitch_of(d)};
    launcher_for(from.format, d.format)(sums, arguments.data[GEMM_D], lines,
                                        static_cast<cudaStream_t>(arguments.stream));
    require(cudaGetLastError(), "the SwiGLU pass");
}

}  // namespace cublaslt
