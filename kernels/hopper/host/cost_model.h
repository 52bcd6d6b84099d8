// Estimates a variant's time. A product is as slow as the tightest of three limits: the work of
// its busiest SM, the bytes that memory must move, and the energy that the card may spend.
//
// Only the order matters, so the repacking that all of a problem's variants share is left out.
// Each estimate also lists its *traits*, from which correction.h makes up for what this leaves out.
// `python -m benchmarks.cost_model.fit` fits both.
#pragma once

#include <bitset>
#include <cmath>

#include "costs.h"
#include "variant.h"

namespace hopper {

// All lie between 0 and about 2, and none names a size of the problem.
struct Traits {
    float skinny, duration, shortness, share_of_x;
    float work, reading, energy, exchange, end;  // shares of the whole time
    float tensor, copy, l2, round_trip;          // shares of a k-block's time
    float rows, cols, cluster_rows, cluster_cols, parts;
    float per_unit_down, per_unit_across, busy, per_round;
    float promotes, streams, pingpong, stores_columns, k_outermost, straddles, odd_width,
        whole_slabs, seated, wide_results;
    float batched, grouped;
    float fill;     // the share of a tile's rows that its group has
    float padding;  // the share of the blocks that only fill up a cluster
    float output;   // D's share of the bytes
    float run;      // how many bytes of a line of D a cluster writes at once, in the logarithm
    float d_splits_lines, d_splits_sectors;  // where D's lines start
};

struct Estimate {
    double time_us;
    Traits traits;
};

// No limit hides another perfectly, so this is their 8-norm.
template <typename... Times>
double slowest(Times... times) {
    const auto square = [](double value) { return value * value; };
    return std::sqrt(std::sqrt(std::sqrt((square(square(square(times))) + ...))));
}

double megabytes(double lines) { return lines * kBlockBytes / 1e6; }

// In all the operand's matrices that are read. A group with no rows leaves its weights unread.
double all_x_lines(const Gemm& gemm) { return double(gemm.x.batch) * gemm.x.lines; }
double all_y_lines(const Gemm& gemm) {
    return double(gemm.groups ? gemm.busy_groups() : gemm.y.batch) * gemm.y.lines;
}

double input_lines(const Gemm& gemm) {
    return (all_x_lines(gemm) + all_y_lines(gemm)) * k_blocks_of(gemm);
}

double output_lines(const Gemm& gemm) {
    const Epilogue& epilogue = gemm.epilogue;
    return double(gemm.batch) * epilogue.rows * epilogue.cols * bits_of(epilogue.d.format) / 8 /
           kBlockBytes;
}

// Whether each of its k-blocks lies in two cache lines.
bool straddles(const Operand& operand) {
    const bool in_place =
        operand.aligned() && !operand.microscaled() && (operand.k_major || operand.bits() == 16);
    return in_place && operand.pitch() * operand.bits() % (8 * kBlockBytes);
}

double fetch_weight(const Operand& operand, const Costs& costs) {
    if (!straddles(operand)) return 1;
    const bool splits_sectors = operand.pitch() * operand.bits() % (8 * 32);
    return costs.straddling * (splits_sectors ? costs.split_sectors : 1);
}

double memory_us(double input_mb, double output_mb, double busy_share, const Costs& costs) {
    return (input_mb * costs.read_us_per_mb + output_mb * costs.write_us_per_mb) *
           (1 + costs.idle_memory * (1 / busy_share - 1));
}

// Lines that are read again, because several clusters want each at about the same time.
double lines_read_twice(const Gemm& gemm, double x_readers, double y_readers,
                        bool neighbours_share_x, const Costs& costs) {
    const auto again = [&](double lines, double readers, bool are_neighbours) {
        const double share =
            costs.second_reader * (1 - 1 / readers) + costs.more_readers * std::log2(readers);
        return lines * share * (are_neighbours ? costs.neighbouring_readers : 1);
    };
    return (again(all_x_lines(gemm), x_readers, neighbours_share_x) +
            again(all_y_lines(gemm), y_readers, !neighbours_share_x)) *
           k_blocks_of(gemm);
}

// Fills in the traits that both kernels have.
Estimate with_common_traits(Estimate estimate, const Gemm& gemm, const Variant& variant) {
    Traits& traits = estimate.traits;
    for (float* part :
         {&traits.work, &traits.reading, &traits.energy, &traits.exchange, &traits.end})
        *part /= estimate.time_us;
    const int parts = variant.split * variant.cluster_depth;
    traits.skinny = variant.skinny;
    traits.duration = std::log2(std::min(estimate.time_us, 1000.0)) / 5;
    traits.shortness = std::min(4 / std::sqrt(double(k_blocks_of(gemm)) / parts), 2.0);
    traits.share_of_x = gemm.x.lines / double(gemm.x.lines + gemm.y.lines);
    traits.rows = variant.rows / 128.0, traits.cols = variant.cols / 128.0;
    traits.cluster_rows = 2 - 2.0 / variant.cluster_rows,
    traits.cluster_cols = 2 - 2.0 / variant.cluster_cols;
    traits.parts = 2 - 2.0 / parts;
    traits.promotes = gemm.promotes, traits.pingpong = variant.pingpong;
    traits.seated = variant.seated > 0;
    traits.batched = 1 - 1.0 / gemm.batch, traits.grouped = gemm.groups > 0;
    traits.wide_results = bits_of(gemm.epilogue.d.format) == 32;
    traits.output = output_lines(gemm) / (output_lines(gemm) + input_lines(gemm));
    const View& d = gemm.epilogue.d;
    const int64_t pitch_bytes = std::max(d.row_stride, d.col_stride) * bits_of(d.format) / 8;
    traits.d_splits_lines = pitch_bytes % kBlockBytes != 0;
    traits.d_splits_sectors = pitch_bytes % 32 != 0;
    for (const Operand* operand : {&gemm.x, &gemm.y}) {
        traits.k_outermost += operand->bits() == 16 && !operand->k_major ? 0.5 : 0;
        traits.straddles += straddles(*operand) ? 0.5 : 0;
    }
    return estimate;
}

// The most lines that any GPC fetches in a k-block, for each of its SMs. The tiles are in the order
// of Scheduler::place_in_matrix.
double seated_lines(const Waves& waves, int band, double x_lines, double y_lines) {
    const int height = waves.units_down, width = waves.units_across;
    double most = 0;
    int unit = 0;
    for (const int end : kGpcEnds) {
        std::bitset<kSeats> downs, acrosses;
        for (; unit < std::min(end, waves.units); ++unit) {
            const int batch = unit / (height * width), in_matrix = unit % (height * width);
            const int top = in_matrix / width / band * band, in_band = in_matrix - top * width;
            const int own_height = std::min(band, height - top), across = in_band / own_height;
            downs.set(batch * height + top + in_band % own_height);
            acrosses.set(batch * width + (top / band % 2 ? width - 1 - across : across));
        }
        most = std::max(most, downs.count() * x_lines + acrosses.count() * y_lines);
    }
    return most / kGpcEnds[0];
}

// What the fullest tile loads and multiplies of X. With groups, it is the mean of all tiles.
struct Height {
    double rows = 0, strips = 0;
    double tiles;  // for a matrix or a group that has rows

    Height(const Gemm& gemm, const TiledForm& form, const Waves& waves) : tiles(waves.units_down) {
        const auto add = [&](int lines, double weight) {
            rows += weight * (gemm.groups ? round_up(lines, kGroupBoxLines) : lines);
            strips += weight * round_up(ceil_div(lines, 64), form.strips());
        };
        if (!gemm.groups) add(std::min(gemm.x.lines, form.rows), 1);
        for (int group = 0; group < gemm.groups; ++group) {
            const int lines = gemm.group_rows[group], own_tiles = ceil_div(lines, form.rows);
            if (!lines) continue;
            const int each = rows_of_a_tile(lines, own_tiles);
            add(each, (own_tiles - 1) / tiles), add(lines - (own_tiles - 1) * each, 1 / tiles);
        }
        if (gemm.groups) tiles /= gemm.busy_groups();
    }
};

class TiledEstimate {
  public:
    TiledEstimate(const Gemm& gemm, const Variant& variant, const Device& device,
                  const Costs& costs)
        : gemm_(gemm),
          variant_(variant),
          costs_(costs),
          waves_(waves_of(gemm, variant, device)),
          form_(tiled_form_of(gemm, variant, waves_, gemm.promotes)),
          resident_(std::min(waves_.clusters, device.clusters[variant.cluster_blocks()])),
          busy_(double(resident_) * variant.cluster_blocks() / device.sms),
          k_blocks_(k_blocks_of(gemm)),
          height_(gemm, form_, waves_),
          rows_(height_.rows),
          cols_(std::min(gemm.y.lines, form_.loaded_cols())),
          strips_(height_.strips),
          streamed_(waves_.streamers ? double(waves_.units - waves_.whole_units) / waves_.streamers
                                     : 0),
          rounds_(ceil_div(waves_.whole_units, resident_) + streamed_) {}

    Estimate estimate() const {
        const double readers_of_y = std::min(height_.tiles, 16.0);
        const double twice = lines_read_twice(gemm_, std::min(waves_.units_across, 16),
                                              readers_of_y, height_.tiles == 1, costs_);
        const double input_mb = megabytes(input_lines(gemm_) + twice + lines_read_again());
        const double output_mb = megabytes(output_lines(gemm_)) * output_weight();
        const double blocks = rounds_ * ceil_div(k_blocks_, form_.depth);

        Traits traits{};
        const double reading_us = memory_us(input_mb, output_mb, busy_, costs_);
        const double memory_load = std::min(reading_us / (blocks * block_us(0, traits)), 1.0);
        const double work_us = blocks * block_us(memory_load, traits) +
                               std::max(rounds_ - 1, 0.0) * between_tiles_us();
        const double energy = energy_us(input_mb + output_mb), exchange = exchange_us(),
                     end = end_us();
        traits.work = work_us, traits.reading = reading_us, traits.energy = energy;
        traits.exchange = 4 * exchange, traits.end = 4 * end;
        traits.per_unit_down = 1 / height_.tiles,
        traits.per_unit_across = 1.0 / waves_.units_across;
        traits.fill = gemm_.groups ? rows_ / variant_.rows : 0;
        traits.busy = busy_, traits.per_round = 1 / std::max(rounds_, 1.0);
        traits.streams = variant_.streams ? 1 : form_.streams / 2.0;
        traits.straddles = starts_inside_lines() ? 0.5 : 0;
        traits.stores_columns = form_.store == kColsByTma;
        traits.odd_width = written_bytes() % 32 != 0;
        traits.whole_slabs = written_bytes() % kBlockBytes == 0;
        traits.padding = padding(), traits.run = std::log2(run_bytes() / 32.0) / 3;
        const double time_us =
            slowest(work_us, reading_us, energy) + start_us() + exchange + end + passes_us();
        return with_common_traits({time_us, traits}, gemm_, variant_);
    }

  private:
    // Whether tiles of a Y with K outermost start inside cache lines.
    bool starts_inside_lines() const { return form_.loaded_cols() != form_.cols; }

    // A group's rows may be aligned, and still be written from registers.
    bool writes_unaligned_rows() const { return !gemm_.groups && gemm_.epilogue.d.col_stride == 1; }

    // Along Y.
    int written_bytes() const {
        return form_.written_cols() * bits_of(form_.epilogue.d_format) / 8;
    }

    // Blocks write a slab at a time, so only tiles of one slab join up.
    int run_bytes() const {
        const int size = bits_of(form_.epilogue.d_format) / 8;
        if (form_.store == kColsByTma) return size * form_.rows * variant_.cluster_rows;
        return written_bytes() > kBlockBytes ? kBlockBytes
                                             : written_bytes() * variant_.cluster_cols;
    }

    double padding() const {
        if (gemm_.groups) return 0;
        const double tiles =
            double(ceil_div(gemm_.x.lines, variant_.rows)) * ceil_div(gemm_.y.lines, variant_.cols);
        return 1 - tiles * gemm_.batch / waves_.units / variant_.plane();
    }

    // Lines that a block asks L2 for, in each k-block.
    double x_fetched() const {
        return rows_ / variant_.cluster_cols * fetch_weight(gemm_.x, costs_);
    }
    double y_fetched() const {
        const double weight =
            starts_inside_lines() ? costs_.straddling_boxes : fetch_weight(gemm_.y, costs_);
        return cols_ / variant_.cluster_rows * weight;
    }

    // Neighbouring SMs that ask for the same lines at once are served together.
    double lines_from_l2() const {
        if (variant_.seated)
            return (starts_inside_lines() ? costs_.seated_straddling : costs_.seated) *
                   seated_lines(waves_, variant_.seated, x_fetched(), y_fetched());
        const bool neighbours_share_y = height_.tiles > 1.5 && form_.depth == 1;
        return x_fetched() + y_fetched() * (neighbours_share_y ? costs_.shared_by_neighbours : 1);
    }

    // Every strip reads its own lines and all of Y's.
    double lines_multiplied() const {
        return strips_ * (64 * costs_.x_line_weight + variant_.cols);
    }

    // `memory_load` is the share of the time for which memory is busy.
    double block_us(double memory_load, Traits& traits) const {
        const Costs& costs = costs_;
        const double group_us = form_.strips() * variant_.cols * costs.multiply_us;
        double serial_us = costs.block_us + group_us * costs.lone_group;
        double tensor_us = strips_ * variant_.cols * costs.multiply_us;
        if (form_.promotes) {
            const double scaling = form_.scale_cols == 1 ? costs.promote_by_col
                                   : form_.scale_cols    ? costs.promote_by_block / form_.scale_cols
                                                         : 0;
            const double promote_us = variant_.cols * costs.promote_us * (1 + scaling);
            serial_us = form_.parts() * costs.promote_wait_us + group_us + promote_us;
            tensor_us += strips_ * promote_us * costs.promote_unhidden;
        }
        const double shared_memory_us =
            lines_multiplied() * costs.shared_read_us + (rows_ + cols_) * costs.shared_write_us;
        const double copy_us =
            (x_fetched() + y_fetched()) * costs.copy_us + (rows_ + cols_) * costs.receive_us;
        const double l2_us = lines_from_l2() * busy_ * costs.l2_us;
        const double round_trip_us = costs.latency_us + memory_load * costs.loaded_latency_us +
                                     (variant_.plane() - 1) * costs.sharer_latency_us +
                                     tensor_us * costs.held_stages;
        const double waiting_us = round_trip_us / form_.stages();
        const double time_us =
            slowest(tensor_us, serial_us, shared_memory_us, copy_us, l2_us, waiting_us);
        traits.tensor = tensor_us / time_us, traits.copy = copy_us / time_us;
        traits.l2 = l2_us / time_us, traits.round_trip = waiting_us / time_us;
        return time_us;
    }

    // Each wave reads its operands anew, unless L2 still holds them. A stream's tiles lie
    // further apart, and at two depths of K.
    double lines_read_again() const {
        if (gemm_.groups || (rounds_ <= 1 && !variant_.streams)) return 0;
        const double unit_rows = variant_.rows * variant_.cluster_rows,
                     unit_cols = variant_.cols * variant_.cluster_cols;
        const double band = band_height(gemm_, variant_, waves_);
        const double across = std::min<double>(resident_ / band, waves_.units_across);
        const double wave_lines = (resident_ / across * unit_rows + across * unit_cols) * k_blocks_;
        const double whole_waves =
            double(variant_.streams ? waves_.whole_units : waves_.units) / resident_;
        const double stream_waves = variant_.streams ? streamed_ * costs_.stream_reads : 0;
        const double footprint = megabytes(wave_lines) / costs_.cache_mb;
        const double missed = footprint * footprint / (1 + footprint * footprint);
        return std::max((whole_waves + stream_waves) * wave_lines - input_lines(gemm_), 0.0) *
               missed;
    }

    // Tiles that end inside a cache line, or inside a 32-byte sector, leave it half written.
    double output_weight() const {
        if (form_.store == kFromRegisters && bits_of(form_.epilogue.d_format) == 16)
            return costs_.element_writes * (writes_unaligned_rows() ? costs_.unaligned_rows : 1);
        if (form_.store != kRowsByTma) return 1;
        return 1 + (written_bytes() % 32            ? costs_.partial_sectors
                    : written_bytes() % kBlockBytes ? costs_.partial_lines
                                                    : 0);
    }

    double energy_us(double memory_mb) const {
        const Costs& costs = costs_;
        const int format = gemm_.x.elements.format;
        const double multiply = gemm_.promotes        ? costs.promoted_energy
                                : format == GEMM_TF32 ? costs.tf32_energy
                                : gemm_.x.bits() < 16 ? costs.byte_energy
                                                      : 1;
        const double padded = gemm_.groups ? 64 * strips_ * waves_.units_down
                                           : round_up(gemm_.x.lines, 64 * form_.strips());
        const double padding = padded - gemm_.x.lines;
        const double rows = gemm_.x.lines + costs.padding_energy * padding;
        const double tiles =
            rows / (64 * strips_) * ceil_div(gemm_.y.lines, variant_.cols) * gemm_.batch;
        const double block = strips_ * variant_.cols * multiply * costs.multiply_energy +
                             lines_multiplied() * costs.shared_energy +
                             (rows_ + cols_) * costs.receive_energy +
                             lines_from_l2() * costs.l2_energy;
        return tiles * k_blocks_ * block / kNominalH100.sms + memory_mb * costs.memory_energy;
    }

    // For a warpgroup to write one of its slabs.
    double slab_us() const {
        const Costs& costs = costs_;
        const double store_us = form_.store == kFromRegisters   ? costs.element_slab_us
                                : form_.stages_words()          ? costs.word_slab_us
                                : form_.store == kRowsInSectors ? costs.sector_slab_us
                                : form_.store == kColsByTma     ? costs.transposed_slab_us
                                                                : costs.slab_us;
        return store_us * (form_.buffers() == 1 ? costs.one_buffer : 1) +
               (form_.epilogue.reads_tensors() ? costs.vector_slab_us : 0) +
               (is_one_of(form_.epilogue.activation, {GEMM_GELU, GEMM_SWIGLU}) ? costs.slab_us : 0);
    }
    double slabs() const {
        return form_.strips() *
               (double(form_.written_cols()) / form_.slab_cols() +
                ceil_div(form_.written_cols(), form_.slab_cols())) /
               2 / form_.sums_per_row();
    }

    double between_tiles_us() const {
        const Costs& costs = costs_;
        if (form_.one_tile) return costs.new_block_us + end_us();
        if (form_.pingpong) {
            const double hidden_us = k_blocks_ * strips_ * variant_.cols * costs.multiply_us;
            return costs.turn_us + std::max(slabs() * slab_us() - hidden_us, 0.0);
        }
        const double exposed =
            form_.writes_running()
                ? costs.running_exposed
                : 1 - form_.deferred_slabs() * (1 - costs.deferred_exposed) / form_.slabs();
        const double overlap = form_.groups() == 2 && form_.stages() >= 4
                                   ? costs.staggered_exposed
                                   : costs.unstaggered_exposed;
        return costs.tile_us + slabs() * slab_us() * exposed * overlap;
    }

    double start_us() const {
        const int blocks = variant_.cluster_blocks();
        return costs_.launch_us + (rows_ + cols_) * costs_.first_stage_us +
               (blocks > 1 ? costs_.cluster_us + blocks * costs_.cluster_block_us : 0) +
               (form_.one_tile ? 0 : costs_.persistent_us) + (form_.seated ? costs_.seat_us : 0) +
               (form_.scale_cols ? costs_.scales_us : 0);
    }

    double exchange_us() const {
        const double sums = strips_ * variant_.cols / 64;  // in slabs
        if (form_.depth > 1)
            return costs_.depth_us + form_.depth * costs_.depth_part_us +
                   sums * (1 - 1.0 / form_.depth) *
                       (form_.groups() == 2 ? costs_.staggered_send_us : costs_.send_us);
        if (!form_.streams) return 0;
        return costs_.stream_us +
               sums * (costs_.publish_us + std::max(1 / streamed_ - 1, 1.0) * costs_.collect_us);
    }

    double end_us() const {
        return slabs() *
               (slab_us() + strips_ / form_.strips() * costs_.last_slab_us * output_weight());
    }

    // Microscaled operands are read, and written again two to four times as large.
    double passes_us() const {
        return gemm_.microscaled() ? costs_.micro_tiled_pass_us +
                                         costs_.micro_tiled_pass_memory *
                                             megabytes(input_lines(gemm_)) * costs_.read_us_per_mb
                                   : 0;
    }

    const Gemm& gemm_;
    const Variant& variant_;
    const Costs& costs_;
    const Waves waves_;
    const TiledForm form_;
    const int resident_;  // clusters
    const double busy_;   // share of the SMs
    const int k_blocks_;
    const Height height_;
    const double rows_, cols_, strips_;  // of a tile that lie inside the matrix
    const double streamed_, rounds_;     // tiles for each block: from the stream, and in all
};

Estimate skinny_estimate(const Gemm& gemm, const Variant& variant, const Device& device,
                         const Costs& costs) {
    const double col_tiles = ceil_div(gemm.y.lines, variant.cols);
    const double tiles = ceil_div(gemm.x.lines, variant.rows) * col_tiles * gemm.batch;
    const double waves = std::ceil(tiles / device.clusters[variant.split]);
    const double busy = tiles * variant.split / waves / device.sms;
    const Sharing sharing = sharing_of(gemm, variant);
    const double group_cols = variant.cols / (sharing == Sharing::kCols ? 2 : 1);
    const double multiplies = sharing == Sharing::kBlocks ? 1 : 2;  // for each k-block
    const int y_depth = gemm.microscaled() ? 16 / gemm.x.bits() : 1;

    // Neighbouring blocks fetch the same weights once, unless clusters part them.
    const double x_lines = variant.rows * fetch_weight(gemm.x, costs);
    const double y_lines = y_depth > 1
                               ? y_depth * variant.cols
                               : std::min(variant.cols, gemm.y.lines) * fetch_weight(gemm.y, costs);
    const double x_sharing = col_tiles > 1 && variant.split == 1 ? costs.shared_by_neighbours : 1;
    const double step_us =
        gemm.microscaled() ? costs.micro_block_us + group_cols * costs.micro_col_us
        : gemm.promotes    ? costs.skinny_promote_wait_us + group_cols * costs.skinny_promote_us
                           : costs.skinny_block_us + group_cols * costs.skinny_multiply_us;
    const double multiply_us = multiplies / 2 * y_depth * step_us;
    const double shared_memory_us =
        multiplies * (64 * costs.x_line_weight + group_cols) * costs.shared_read_us +
        (variant.rows + y_lines) * costs.shared_write_us;
    const double copy_us = costs.skinny_stage_us + (x_lines + y_lines) * costs.skinny_copy_us;
    const double l2_us = (x_lines * x_sharing + y_lines) * busy * costs.skinny_l2_us;
    const double block_us = slowest(multiply_us, shared_memory_us, copy_us, l2_us);
    const double work_us = waves * ceil_div(gemm.x.k_blocks(), variant.split) * block_us;

    // Two blocks on an SM hide each other's start and end.
    const double ends = group_cols <= kMostColsForTwoBlocks ? std::ceil(waves / 2) : waves;
    const double end_us =
        ends * group_cols * costs.skinny_write_us * (stores_quads(gemm.epilogue) ? 1 : 10);
    const double exchange_us =
        variant.split == 1 ? 0
                           : ends * (costs.skinny_split_us + variant.split * costs.skinny_part_us +
                                     2 / multiplies * group_cols * costs.skinny_send_us);
    const double read_again =
        variant.split > 1 ? costs.skinny_split_read_again : costs.skinny_read_again;
    const double lines = double(gemm.x.batch) * gemm.x.lines * (1 + (col_tiles - 1) * read_again) +
                         double(gemm.y.batch) * gemm.y.lines;
    const double reading_us =
        memory_us(lines * gemm.x.line_bytes() / 1e6, megabytes(output_lines(gemm)), busy, costs) *
        (gemm.microscaled() ? costs.micro_skinny_memory : costs.skinny_memory);
    const double start_us = costs.skinny_launch_us + variant.rows * costs.skinny_first_stage_us +
                            (gemm.block_scaled() ? costs.scales_us : 0) +
                            (gemm.microscaled() ? costs.micro_skinny_pass_us : 0) +
                            (ends - 1) * costs.skinny_wave_us;

    Traits traits{};
    traits.work = work_us, traits.reading = reading_us, traits.exchange = 4 * exchange_us,
    traits.end = 4 * end_us;
    traits.tensor = multiply_us / block_us, traits.copy = copy_us / block_us,
    traits.l2 = l2_us / block_us;
    traits.per_unit_down = col_tiles * gemm.batch / tiles, traits.per_unit_across = 1 / col_tiles;
    traits.busy = busy, traits.per_round = 1 / waves;
    traits.stores_columns = sharing == Sharing::kBlocks,
    traits.whole_slabs = variant.rows % 64 == 0;
    return with_common_traits(
        {slowest(work_us, reading_us) + start_us + exchange_us + end_us, traits}, gemm, variant);
}

Estimate estimate_of(const Gemm& gemm, const Variant& variant, const Device& device,
                     const Costs& costs) {
    return variant.skinny ? skinny_estimate(gemm, variant, device, costs)
                          : TiledEstimate(gemm, variant, device, costs).estimate();
}

}  // namespace hopper
