// The cost model's constants. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// Unless a name says otherwise, a time is for one line, or for one column of a strip, in one
// k-block; and a constant without a unit is a factor. Energy counts as the time for which the card
// must wait to afford it.
#pragma once

namespace hopper {

struct Costs {
    // Memory
    double read_us_per_mb = 0.3217;
    double write_us_per_mb = 0.3825;
    double idle_memory = 0.1626;     // slower, for each idle SM to a busy one
    double cache_mb = 31.59;         // a wave of this size finds half of its lines still in L2
    double second_reader = 0.00249;  // clusters that read the same lines fetch some of them twice
    double more_readers = 0.2338;    // for each doubling of their number
    double neighbouring_readers = 0.7535;
    double stream_reads = 0.5496;
    double straddling = 1.732;
    double straddling_boxes = 2.106;
    double partial_lines = 0.00202;
    double partial_sectors = 0.343;
    double element_writes = 4.423;

    // A k-block of the tiled kernel
    double multiply_us = 0.001146;
    double block_us = 0.1308;
    double lone_group = 0.0512;
    double promote_us = 3.843e-05;
    double promote_wait_us = 0.08321;
    double promote_by_block = 56.24;
    double promote_by_col = 25.95;
    double promote_unhidden = 1.223;
    double shared_read_us = 5.407e-05;
    double shared_write_us = 0.0003287;
    double x_line_weight = 14.73;
    double copy_us = 0.0007281;
    double receive_us = 0.0005096;
    double l2_us = 0.001443;
    double shared_by_neighbours = 0.6786;
    double seated = 2.2;
    double latency_us = 0.4844;
    double loaded_latency_us = 0.9528;
    double sharer_latency_us = 0.0007736;
    double held_stages = 1.059;

    // Energy
    double multiply_energy = 0.0009321;
    double promoted_energy = 1.294;
    double byte_energy = 1.066;
    double tf32_energy = 0.8857;
    double padding_energy = 0.7628;
    double shared_energy = 8.58e-06;
    double receive_energy = 0.0001969;
    double l2_energy = 1.444e-05;
    double memory_energy = 0.04252;  // for a megabyte

    // Writing a slab, and what of that time is not hidden between tiles
    double slab_us = 0.004532;
    double transposed_slab_us = 0.00237;
    double sector_slab_us = 1.062;
    double wide_slab_us = 0.346;
    double element_slab_us = 0.3613;
    double vector_slab_us = 0.02714;
    double last_slab_us = 0.1388;
    double one_buffer = 26.01;
    double deferred_exposed = 0.2448;
    double running_exposed = 0.1774;
    double staggered_exposed = 2.05;
    double unstaggered_exposed = 5.984;
    double tile_us = 0.9227;
    double turn_us = 0.2814;
    double new_block_us = 0.821;

    // Once a launch
    double launch_us = 1.519;
    double first_stage_us = 6.155e-05;
    double cluster_us = 0.1668;
    double cluster_block_us = 0.01403;
    double persistent_us = 0.003141;
    double scales_us = 0.2678;

    // Adding up a divided tile. The last of each group are for a slab.
    double depth_us = 0.04986;
    double depth_part_us = 0.01559;
    double send_us = 0.5473;
    double staggered_send_us = 0.5236;
    double stream_us = 1.86;
    double publish_us = 0.3332;
    double collect_us = 0.1637;

    // The skinny kernel
    double skinny_launch_us = 1.322;
    double skinny_first_stage_us = 3.042e-05;
    double skinny_wave_us = 0.3294;
    double skinny_block_us = 0.04394;
    double skinny_multiply_us = 0.002572;
    double skinny_promote_wait_us = 0.2294;
    double skinny_promote_us = 0.001383;
    double skinny_stage_us = 0.1248;
    double skinny_copy_us = 1.466e-05;
    double skinny_l2_us = 0.001651;
    double skinny_memory = 0.9969;
    double skinny_read_again = 0.1397;
    double skinny_split_read_again = 0.279;
    double skinny_write_us = 0.01252;
    double skinny_split_us = 0.002954;
    double skinny_part_us = 0.05452;
    double skinny_send_us = 0.005144;
};

constexpr Costs kCosts;

}  // namespace hopper
