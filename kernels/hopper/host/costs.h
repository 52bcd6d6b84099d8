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
    double write_us_per_mb = 0.3718;
    double idle_memory = 0.1529;     // slower, for each idle SM to a busy one
    double cache_mb = 8.254;         // a wave of this size finds half of its lines still in L2
    double second_reader = 0.001367;  // clusters that read the same lines fetch some of them twice
    double more_readers = 0.2142;    // for each doubling of their number
    double neighbouring_readers = 0.7138;
    double stream_reads = 1.693;
    double straddling = 1.843;
    double straddling_boxes = 2.202;
    double partial_lines = 0.001611;
    double partial_sectors = 0.3436;
    double element_writes = 5.045;

    // A k-block of the tiled kernel
    double multiply_us = 0.001135;
    double block_us = 0.134;
    double lone_group = 0.02942;
    double promote_us = 4.907e-05;
    double promote_wait_us = 0.08225;
    double promote_by_block = 48.16;
    double promote_by_col = 19.63;
    double promote_unhidden = 1.243;
    double shared_read_us = 2.744e-05;
    double shared_write_us = 0.0004796;
    double x_line_weight = 23.19;
    double copy_us = 0.000635;
    double receive_us = 0.0004297;
    double l2_us = 0.001367;
    double shared_by_neighbours = 0.7375;
    double seated = 0.0884;
    double latency_us = 0.2808;
    double loaded_latency_us = 1.09;
    double sharer_latency_us = 0.0004422;
    double held_stages = 1.396;

    // Energy
    double multiply_energy = 0.0009383;
    double promoted_energy = 1.264;
    double byte_energy = 1.118;
    double tf32_energy = 0.9354;
    double padding_energy = 0.8043;
    double shared_energy = 3.094e-06;
    double receive_energy = 0.0001128;
    double l2_energy = 7.299e-05;
    double memory_energy = 0.06294;  // for a megabyte

    // Writing a slab, and what of that time is not hidden between tiles
    double slab_us = 0.0147;
    double transposed_slab_us = 0.01181;
    double sector_slab_us = 1.062;
    double word_slab_us = 0.02;
    double element_slab_us = 0.1173;
    double vector_slab_us = 0.00404;
    double last_slab_us = 0.131;
    double one_buffer = 2.77;
    double deferred_exposed = 0.06322;
    double running_exposed = 0.07066;
    double staggered_exposed = 8.558;
    double unstaggered_exposed = 22.5;
    double tile_us = 0.8315;
    double turn_us = 0.2299;
    double new_block_us = 0.821;

    // Once a launch
    double launch_us = 1.649;
    double first_stage_us = 3.823e-05;
    double cluster_us = 0.1739;
    double cluster_block_us = 0.009198;
    double persistent_us = 0.002232;
    double seat_us = 0.02578;
    double scales_us = 0.2467;

    // Adding up a divided tile. The last of each group are for a slab.
    double depth_us = 0.07453;
    double depth_part_us = 0.02586;
    double send_us = 0.5032;
    double staggered_send_us = 0.4718;
    double stream_us = 1.569;
    double publish_us = 0.473;
    double collect_us = 0.1012;

    // The skinny kernel
    double skinny_launch_us = 1.367;
    double skinny_first_stage_us = 1.566e-05;
    double skinny_wave_us = 0.1017;
    double skinny_block_us = 0.0316;
    double skinny_multiply_us = 0.002659;
    double skinny_promote_wait_us = 0.237;
    double skinny_promote_us = 0.001194;
    double skinny_stage_us = 0.1273;
    double skinny_copy_us = 6.06e-06;
    double skinny_l2_us = 0.001577;
    double skinny_memory = 1.003;
    double skinny_read_again = 0.1389;
    double skinny_split_read_again = 0.2711;
    double skinny_write_us = 0.01316;
    double skinny_split_us = 0.001543;
    double skinny_part_us = 0.04082;
    double skinny_send_us = 0.005712;
};

constexpr Costs kCosts;

}  // namespace hopper
