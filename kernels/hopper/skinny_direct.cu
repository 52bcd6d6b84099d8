// The skinny kernels that sum in the tensor cores.
#include "skinny.cuh"

namespace hopper {

template Kernel skinny_kernel<16, Summation::kDirect>();
template Kernel skinny_kernel<32, Summation::kDirect>();
template Kernel skinny_kernel<64, Summation::kDirect>();
template Kernel skinny_kernel<128, Summation::kDirect>();

}  // namespace hopper
