// The constants of ranking.h. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// A *piece* is one chunk of one strip, and a constant without a unit is a factor.
#pragma once

namespace hopper {

struct WeightsCosts {
    // Once a launch
    double launch_us = 1.173;
    double first_stage_us_per_kb = 0.002421;
    double gather_us = 0.6528;
    double gather_us_per_mb = 3.592;

    // Memory
    double read_us_per_mb = 0.3354;
    double idle_memory = 0.009415;  // slower, for each idle SM to a busy one
    double stream_memory = 0.9648;

    // A piece, or each of its tokens
    double decode_us = 0.1047;
    double decode_token_us = 0.001354;
    double two_groups = 1.024;  // decode more slowly than three or four
    double multiply_us = 0.002185;
    double multiply_energy = 0.00223;  // as the time for which the card must wait to afford it

    // A chunk
    double chunk_us = 0.02717;
    double fetch_us_per_kb = 0.003322;
    double zero_us = 0.003456;  // for each token past the last, which TMA fills in

    // Weights of 8 bits
    double byte_decode = 1.169;
    double byte_fetch = 0.6781;
    double byte_read_again = 0.336;  // where several tiles of tokens want the same weights

    // The end of a tile
    double tile_us = 0.5627;
    double block_us = 0.252;  // in its place, where a block takes only one
    double cluster_us = 0.489;
    double part_us = 0.1069;
    double stream_us = 1.941;

    // 1024 of its sums
    double write_us = 0.02469;
    double two_writers = 1.248;
    double send_us = 0.1594;
    double collect_us = 0.04581;
};

}  // namespace hopper
