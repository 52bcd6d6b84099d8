// The constants of ranking.h. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// A *piece* is one chunk of one strip, and a constant without a unit is a factor.
#pragma once

namespace hopper {

struct WeightsCosts {
    double launch_us = 1.173;
    double read_us_per_mb = 0.3354;
    double idle_memory = 0.009415;  // slower, for each idle SM to a busy one
    double decode_us = 0.1047;      // a piece
    double decode_token_us = 0.001354;
    double two_groups = 1.024;         // decode more slowly than three or four
    double multiply_us = 0.002185;     // a piece, for each token
    double multiply_energy = 0.00223;  // likewise, as the time that the card must wait to afford it
    double two_writers = 1.248;
    double fetch_us_per_kb = 0.003322;
    double zero_us = 0.003456;  // for each token past the last, which TMA fills in
    double chunk_us = 0.02717;
    double first_stage_us_per_kb = 0.002421;
    double gather_us = 0.6528;
    double gather_us_per_mb = 3.592;
    double block_us = 0.252;  // in place of the next, where a block takes one tile
    double tile_us = 0.5627;
    double write_us = 0.02469;  // this and the next two are for 1024 sums
    double send_us = 0.1594;
    double collect_us = 0.04581;
    double cluster_us = 0.489;
    double part_us = 0.1069;
    double stream_us = 1.941;
    double stream_memory = 0.9648;
};

}  // namespace hopper
