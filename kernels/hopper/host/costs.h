// The cost model's constants. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// Unless a name says otherwise, a time is for one line, or for one column of a strip, in one
// k-block; and a constant without a unit is a factor. Energy counts as the time for which the card
// must wait to afford it.
#pragma once

namespace hopper {

struct Costs {
    // Memory
    double read_us_per_mb = 0.3205;
    double write_us_per_mb = 0.3574;
    double idle_memory = 0.152;     // slower, for each idle SM to a busy one
    double cache_mb = 10.01;         // a wave of this size finds half of its lines still in L2
    double second_reader = 0.001243;  // clusters that read the same lines fetch some of them twice
    double more_readers = 0.1931;    // for each doubling of their number
    double neighbouring_readers = 0.6683;
    double stream_reads = 1.806;
    double straddling = 1.802;
    double straddling_boxes = 2.201;
    double partial_lines = 0.001502;
    double partial_sectors = 0.332;
    double element_writes = 4.833;

    // A k-block of the tiled kernel
    double multiply_us = 0.001134;
    double block_us = 0.1345;
    double lone_group = 0.02533;
    double promote_us = 4.48e-05;
    double promote_wait_us = 0.0824;
    double promote_by_block = 50.12;
    double promote_by_col = 21.24;
    double promote_unhidden = 1.235;
    double shared_read_us = 1.962e-05;
    double shared_write_us = 0.0005314;
    double x_line_weight = 27.67;
    double copy_us = 0.0004927;
    double receive_us = 0.0005158;
    double l2_us = 0.00137;
    double shared_by_neighbours = 0.7817;
    double seated = 0.05926;
    double latency_us = 0.1061;
    double loaded_latency_us = 1.254;
    double sharer_latency_us = 0.0004674;
    double held_stages = 1.535;

    // Energy
    double multiply_energy = 0.0009025;
    double promoted_energy = 1.263;
    double byte_energy = 0.9626;
    double tf32_energy = 0.8658;
    double padding_energy = 0.8314;
    double shared_energy = 2.977e-06;
    double receive_energy = 0.0001167;
    double l2_energy = 8.702e-05;
    double memory_energy = 0.07386;  // for a megabyte

    // Writing a slab, and what of that time is not hidden between tiles
    double slab_us = 0.01098;
    double transposed_slab_us = 0.009033;
    double sector_slab_us = 1.073;
    double word_slab_us = 0.00973;
    double element_slab_us = 0.1008;
    double vector_slab_us = 0.002709;
    double last_slab_us = 0.1392;
    double one_buffer = 2.045;
    double deferred_exposed = 0.03297;
    double running_exposed = 0.0294;
    double staggered_exposed = 16.43;
    double unstaggered_exposed = 30.99;
    double tile_us = 1.072;
    double turn_us = 0.4052;
    double new_block_us = 0.821;

    // Once a launch
    double launch_us = 1.65;
    double first_stage_us = 3.329e-05;
    double cluster_us = 0.1399;
    double cluster_block_us = 0.01163;
    double persistent_us = 0.002045;
    double seat_us = 0.01117;
    double scales_us = 0.2728;

    // Adding up a divided tile. The last of each group are for a slab.
    double depth_us = 0.091;
    double depth_part_us = 0.03175;
    double send_us = 0.4858;
    double staggered_send_us = 0.4569;
    double stream_us = 1.56;
    double publish_us = 0.4546;
    double collect_us = 0.1228;

    // The skinny kernel
    double skinny_launch_us = 1.361;
    double skinny_first_stage_us = 1.337e-05;
    double skinny_wave_us = 0.1013;
    double skinny_block_us = 0.02911;
    double skinny_multiply_us = 0.00269;
    double skinny_promote_wait_us = 0.235;
    double skinny_promote_us = 0.001192;
    double skinny_stage_us = 0.1273;
    double skinny_copy_us = 5.012e-06;
    double skinny_l2_us = 0.001554;
    double skinny_memory = 1.003;
    double skinny_read_again = 0.1362;
    double skinny_split_read_again = 0.2713;
    double skinny_write_us = 0.01286;
    double skinny_split_us = 0.001311;
    double skinny_part_us = 0.04134;
    double skinny_send_us = 0.005718;
};

constexpr Costs kCosts;

}  // namespace hopper
