// The cost model's constants. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// Unless a name says otherwise, a time is for one line, or for one column of a strip, in one
// k-block; and a constant without a unit is a factor. Energy counts as the time for which the card
// must wait to afford it.
#pragma once

namespace hopper {

struct Costs {
    // Memory
    double read_us_per_mb = 0.3209;
    double write_us_per_mb = 0.3585;
    double idle_memory = 0.1537;     // slower, for each idle SM to a busy one
    double cache_mb = 7.676;         // a wave of this size finds half of its lines still in L2
    double second_reader = 0.001583;  // clusters that read the same lines fetch some of them twice
    double more_readers = 0.2251;    // for each doubling of their number
    double neighbouring_readers = 0.7274;
    double stream_reads = 1.741;
    double straddling = 1.849;
    double straddling_boxes = 2.188;
    double partial_lines = 0.001724;
    double partial_sectors = 0.3489;
    double element_writes = 5.054;

    // A k-block of the tiled kernel
    double multiply_us = 0.001136;
    double block_us = 0.1333;
    double lone_group = 0.03449;
    double promote_us = 4.683e-05;
    double promote_wait_us = 0.08213;
    double promote_by_block = 50.2;
    double promote_by_col = 20.84;
    double promote_unhidden = 1.23;
    double shared_read_us = 3.493e-05;
    double shared_write_us = 0.0004526;
    double x_line_weight = 18.76;
    double copy_us = 0.0006401;
    double receive_us = 0.0004495;
    double l2_us = 0.001371;
    double shared_by_neighbours = 0.7375;
    double seated = 0.1671;
    double latency_us = 0.2998;
    double loaded_latency_us = 1.063;
    double sharer_latency_us = 0.0005141;
    double held_stages = 1.386;

    // Energy
    double multiply_energy = 0.000923;
    double promoted_energy = 1.268;
    double byte_energy = 1.108;
    double tf32_energy = 0.9288;
    double padding_energy = 0.8034;
    double shared_energy = 4.368e-06;
    double receive_energy = 0.0001202;
    double l2_energy = 6.743e-05;
    double memory_energy = 0.0665;  // for a megabyte

    // Writing a slab, and what of that time is not hidden between tiles
    double slab_us = 0.01514;
    double transposed_slab_us = 0.01225;
    double sector_slab_us = 1.07;
    double wide_slab_us = 0.09501;
    double element_slab_us = 0.1294;
    double vector_slab_us = 0.005406;
    double last_slab_us = 0.1341;
    double one_buffer = 2.684;
    double deferred_exposed = 0.06697;
    double running_exposed = 0.09525;
    double staggered_exposed = 8.208;
    double unstaggered_exposed = 21.78;
    double tile_us = 0.8235;
    double turn_us = 0.2151;
    double new_block_us = 0.821;

    // Once a launch
    double launch_us = 1.616;
    double first_stage_us = 4.376e-05;
    double cluster_us = 0.1878;
    double cluster_block_us = 0.009779;
    double persistent_us = 0.00251;
    double seat_us = 0.03374;
    double scales_us = 0.2413;

    // Adding up a divided tile. The last of each group are for a slab.
    double depth_us = 0.06739;
    double depth_part_us = 0.02786;
    double send_us = 0.5076;
    double staggered_send_us = 0.4743;
    double stream_us = 1.548;
    double publish_us = 0.4516;
    double collect_us = 0.1132;

    // The skinny kernel
    double skinny_launch_us = 1.363;
    double skinny_first_stage_us = 1.897e-05;
    double skinny_wave_us = 0.1203;
    double skinny_block_us = 0.03319;
    double skinny_multiply_us = 0.002655;
    double skinny_promote_wait_us = 0.2374;
    double skinny_promote_us = 0.001106;
    double skinny_stage_us = 0.1267;
    double skinny_copy_us = 7.665e-06;
    double skinny_l2_us = 0.001591;
    double skinny_memory = 1.002;
    double skinny_read_again = 0.1395;
    double skinny_split_read_again = 0.2686;
    double skinny_write_us = 0.013;
    double skinny_split_us = 0.001879;
    double skinny_part_us = 0.04259;
    double skinny_send_us = 0.005961;
};

constexpr Costs kCosts;

}  // namespace hopper
