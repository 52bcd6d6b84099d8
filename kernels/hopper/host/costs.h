// The cost model's constants. `python -m benchmarks.cost_model.fit --write` renews the numbers.
//
// Unless a name says otherwise, a time is for one line, or for one column of a strip, in one
// k-block; and a constant without a unit is a factor. Energy counts as the time for which the card
// must wait to afford it.
#pragma once

namespace hopper {

struct Costs {
    // Memory
    double read_us_per_mb = 0.3226;
    double write_us_per_mb = 0.354;
    double idle_memory = 0.1437;      // slower, for each idle SM to a busy one
    double cache_mb = 12;             // a wave of this size finds half of its lines still in L2
    double second_reader = 0.001119;  // clusters that read the same lines fetch some of them twice
    double more_readers = 0.1727;     // for each doubling of their number
    double neighbouring_readers = 0.5298;
    double stream_reads = 1.764;
    double straddling = 1.701;
    double split_sectors = 1.1;  // on top of that, where lines start inside 32-byte sectors
    double straddling_boxes = 1.883;
    double partial_lines = 0.0009919;
    double partial_sectors = 0.1573;
    double element_writes = 3.461;
    double unaligned_rows = 1.3;  // on top of that, where they run along Y

    // A k-block of the tiled kernel
    double multiply_us = 0.001145;
    double block_us = 0.1397;
    double lone_group = 0.0144;
    double promote_us = 4.508e-05;
    double promote_wait_us = 0.08468;
    double promote_by_block = 56.97;
    double promote_by_col = 21.02;
    double promote_unhidden = 1.291;
    double shared_read_us = 1.514e-05;
    double shared_write_us = 0.0005678;
    double x_line_weight = 35.11;
    double copy_us = 0.0005861;
    double receive_us = 0.0004237;
    double l2_us = 0.001405;
    double shared_by_neighbours = 0.8373;
    double seated = 0.04457;
    double seated_straddling = 0.5;  // in its place, where tiles start inside cache lines
    double latency_us = 0.06107;
    double loaded_latency_us = 1.34;
    double sharer_latency_us = 0.0003772;
    double held_stages = 1.656;

    // Energy
    double multiply_energy = 0.0009281;
    double promoted_energy = 1.266;
    double byte_energy = 0.9384;
    double tf32_energy = 0.8254;
    double padding_energy = 0.892;
    double shared_energy = 2.233e-06;
    double receive_energy = 0.0001734;
    double l2_energy = 5.582e-05;
    double memory_energy = 0.0611;  // for a megabyte

    // Writing a slab, and what of that time is not hidden between tiles
    double slab_us = 0.01757;
    double transposed_slab_us = 0.01512;
    double sector_slab_us = 1.156;
    double word_slab_us = 0.02225;
    double element_slab_us = 0.07032;
    double vector_slab_us = 0.007039;
    double last_slab_us = 0.1415;
    double one_buffer = 2.486;
    double deferred_exposed = 0.1652;
    double running_exposed = 0.1013;
    double staggered_exposed = 6.093;
    double unstaggered_exposed = 16.24;
    double tile_us = 0.638;
    double turn_us = 0.1986;
    double new_block_us = 0.821;

    // Once a launch
    double launch_us = 1.602;
    double first_stage_us = 2.838e-05;
    double cluster_us = 0.09363;
    double cluster_block_us = 0.01522;
    double persistent_us = 0.1133;
    double seat_us = 0.05664;
    double scales_us = 0.278;

    // Adding up a divided tile. The last of each group are for a slab.
    double depth_us = 0.08901;
    double depth_part_us = 0.05368;
    double send_us = 0.5106;
    double staggered_send_us = 0.4917;
    double stream_us = 1.43;
    double publish_us = 0.4986;
    double collect_us = 0.08965;

    // The skinny kernel
    double skinny_launch_us = 1.416;
    double skinny_first_stage_us = 9.737e-06;
    double skinny_wave_us = 0.1687;
    double skinny_block_us = 0.008296;
    double skinny_multiply_us = 0.002941;
    double skinny_promote_wait_us = 0.2188;
    double skinny_promote_us = 0.002034;
    double skinny_stage_us = 0.1276;
    double skinny_copy_us = 3.62e-06;
    double skinny_l2_us = 0.001593;
    double skinny_memory = 1;
    double skinny_read_again = 0.1305;
    double skinny_split_read_again = 0.2604;
    double skinny_write_us = 0.009332;
    double skinny_split_us = 0.00106;
    double skinny_part_us = 0.04667;
    double skinny_send_us = 0.005816;

    // Microscaled formats: the skinny kernel's decoding, and the passes before either kernel
    double micro_block_us = 0.1952;
    double micro_col_us = 0.001772;
    double micro_skinny_pass_us = 2.681;
    double micro_skinny_memory = 1.156;
    double micro_tiled_pass_us = 4.326;
    double micro_tiled_pass_memory = 1.549;
};

constexpr Costs kCosts;

}  // namespace hopper
