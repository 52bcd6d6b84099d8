// The cost model's constants. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// Unless a name says otherwise, a time is for one line, or for one column of a strip, in one
// k-block; and a constant without a unit is a factor. Energy counts as the time for which the card
// must wait to afford it.
#pragma once

namespace hopper {

struct Costs {
    // Memory
    double read_us_per_mb = 0.3214;
    double write_us_per_mb = 0.3812;
    double idle_memory = 0.1546;     // slower, for each idle SM to a busy one
    double cache_mb = 30.82;         // a wave of this size finds half of its lines still in L2
    double second_reader = 0.001941;  // clusters that read the same lines fetch some of them twice
    double more_readers = 0.2311;    // for each doubling of their number
    double neighbouring_readers = 0.7427;
    double stream_reads = 1.3;
    double straddling = 1.745;
    double straddling_boxes = 2.134;
    double partial_lines = 0.001849;
    double partial_sectors = 0.3434;
    double element_writes = 4.402;

    // A k-block of the tiled kernel
    double multiply_us = 0.001144;
    double block_us = 0.1291;
    double lone_group = 0.04628;
    double promote_us = 3.842e-05;
    double promote_wait_us = 0.0826;
    double promote_by_block = 57.49;
    double promote_by_col = 25.94;
    double promote_unhidden = 1.222;
    double shared_read_us = 4.296e-05;
    double shared_write_us = 0.0003892;
    double x_line_weight = 16.57;
    double copy_us = 0.0007097;
    double receive_us = 0.0005083;
    double l2_us = 0.001444;
    double shared_by_neighbours = 0.6782;
    double seated = 1.354;
    double latency_us = 0.4998;
    double loaded_latency_us = 0.9451;
    double sharer_latency_us = 0.0006266;
    double held_stages = 1.038;

    // Energy
    double multiply_energy = 0.0009354;
    double promoted_energy = 1.298;
    double byte_energy = 1.068;
    double tf32_energy = 0.8927;
    double padding_energy = 0.7597;
    double shared_energy = 7.395e-06;
    double receive_energy = 0.0001919;
    double l2_energy = 1.86e-05;
    double memory_energy = 0.04107;  // for a megabyte

    // Writing a slab, and what of that time is not hidden between tiles
    double slab_us = 0.003554;
    double transposed_slab_us = 0.001788;
    double sector_slab_us = 1.061;
    double wide_slab_us = 0.3581;
    double element_slab_us = 0.339;
    double vector_slab_us = 0.02684;
    double last_slab_us = 0.1389;
    double one_buffer = 34.85;
    double deferred_exposed = 0.2511;
    double running_exposed = 0.1583;
    double staggered_exposed = 1.983;
    double unstaggered_exposed = 5.723;
    double tile_us = 0.9321;
    double turn_us = 0.2743;
    double new_block_us = 0.821;

    // Once a launch
    double launch_us = 1.57;
    double first_stage_us = 5e-05;
    double cluster_us = 0.182;
    double cluster_block_us = 0.01203;
    double persistent_us = 0.00282;
    double scales_us = 0.2346;

    // Adding up a divided tile. The last of each group are for a slab.
    double depth_us = 0.05659;
    double depth_part_us = 0.02526;
    double send_us = 0.5376;
    double staggered_send_us = 0.508;
    double stream_us = 1.902;
    double publish_us = 0.3172;
    double collect_us = 0.1686;

    // The skinny kernel
    double skinny_launch_us = 1.364;
    double skinny_first_stage_us = 2.307e-05;
    double skinny_wave_us = 0.3501;
    double skinny_block_us = 0.04344;
    double skinny_multiply_us = 0.002547;
    double skinny_promote_wait_us = 0.2338;
    double skinny_promote_us = 0.00123;
    double skinny_stage_us = 0.1257;
    double skinny_copy_us = 1.024e-05;
    double skinny_l2_us = 0.001636;
    double skinny_memory = 0.9964;
    double skinny_read_again = 0.1425;
    double skinny_split_read_again = 0.2677;
    double skinny_write_us = 0.01302;
    double skinny_split_us = 0.002317;
    double skinny_part_us = 0.04493;
    double skinny_send_us = 0.005934;
};

constexpr Costs kCosts;

}  // namespace hopper
