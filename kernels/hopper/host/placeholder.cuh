// The library's only kernel. The driver counts clusters only for a given one.
#pragma once

namespace hopper {

__global__ void placeholder() {}

}  // namespace hopper
