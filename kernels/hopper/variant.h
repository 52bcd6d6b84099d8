// The ways to run a problem, and the model that ranks them.
#pragma once

#include <string>
#include <vector>

#include "mx_passes.h"

namespace hopper {

struct Variant {
    bool skinny;
    int rows, cols;  // of a block's tile
    int cluster_rows = 1, cluster_cols = 1;
    int split = 1;
    bool persistent = true;
    uint32_t routes = 0;  // for microscaled operands in the tiled kernel: a bit for each Route

    std::string name() const;
    int cluster_blocks() const { return skinny ? split : cluster_rows * cluster_cols; }
    bool may_fold_to_fp8() const { return routes >> kE4m3Route & 1; }
};

// Any of these can be pinned.
std::vector<Variant> all_variants(const Gemm& gemm, const Device& device);

// Those worth timing, by rising estimated time.
std::vector<Variant> promising_variants(const Gemm& gemm, const Device& device);

// `gemm` is oriented for the variant, here and below.
double estimated_us(const Gemm& gemm, const Variant& variant, const Device& device);

Sharing sharing_of(const Gemm& gemm, const Variant& variant);

Schedule schedule_of(const Gemm& gemm, const Variant& variant, const Device& device);

// What a launch leaves in its workspace for the host to read.
struct Records {
    TimelineEvent* timeline;
    RouteChoice* route;
};

void enqueue_tiled(Gemm gemm, const Variant& variant, const Device& device, Records records,
                   Launcher& launcher);
void enqueue_skinny(Gemm gemm, const Variant& variant, const Device& device, Records records,
                    Launcher& launcher);

}  // namespace hopper
