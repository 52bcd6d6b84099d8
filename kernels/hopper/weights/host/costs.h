// The constants of ranking.h. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// A *piece* is one chunk of one strip, and a constant without a unit is a factor.
#pragma once

namespace hopper {

struct WeightsCosts {
    double launch_us = 0.687;
    double read_us_per_mb = 0.329;
    double idle_memory = 0.0615;  // slower, for each idle SM to a busy one
    double decode_us = 0.108;     // a piece
    double decode_token_us = 0.00161;
    double two_groups = 1.02;      // decode more slowly than three or four
    double multiply_us = 0.00253;  // a piece, for each token
    double fetch_us_per_kb = 0.00826;
    double tile_us = 1.24;
    double write_us = 0.0156;  // this and the next two are for 1024 sums
    double send_us = 0.144;
    double collect_us = 0.0556;
    double cluster_us = 0.549;
    double stream_us = 1.93;
    double stream_memory = 1;
};

}  // namespace hopper
