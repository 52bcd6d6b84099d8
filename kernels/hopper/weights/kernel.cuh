// The kernel for quantised weights against 16-bit activations, at any number of tokens.
//
// The weights are the operand that the tensor cores take from registers, so a decoded weight never
// returns to shared memory, and the tokens are the side that pads only to 8. Two to four warpgroups
// multiply. After them come a warp that loads weights and a warp that loads tokens.
#pragma once

#include "mainloop.cuh"
#include "partial_sums.cuh"
#include "writer.cuh"

namespace hopper {

template <int... kFields>
struct WeightsLayout {
    static constexpr WeightsForm kForm{kFields...};
    static constexpr int kWarps = 4 * kForm.groups();
    // Two batches of operands are held at once, at four registers a step.
    static constexpr int kStepsInFlight = kForm.groups() == 3 && kForm.tokens > 128 ? 2 : 4;
};

template <int... kFields>
struct WeightsGemm {
    using Layout = WeightsLayout<kFields...>;
    using Params = WeightsParams;
    using Scheduler = WeightsScheduler<Layout>;
    static constexpr WeightsForm kForm = Layout::kForm;
    static constexpr int kThreads = kForm.threads(), kBlocksPerSm = 1;
    static constexpr int kWarps = Layout::kWarps, kGroups = kForm.groups();
    static constexpr int kStrips = kForm.strips, kTileStrips = kForm.tile_strips();
    static constexpr int kRowGroups = kForm.row_groups, kKGroups = kForm.k_groups;
    static constexpr int kTokens = kForm.tokens, kOctets = kTokens / 8;
    static constexpr int kChunkBytes = kForm.packing.chunk_bytes();
    static constexpr int kTokenBytes = kForm.token_bytes(), kStripBytes = kForm.strip_bytes();
    static constexpr int kStripColumns = kStripRows / (kForm.packing.is_gated ? 2 : 1);  // of D
    static constexpr int kDivision = kForm.division;
    static constexpr bool kGrouped = kForm.grouped, kHasTeam = kForm.has_team();
    static constexpr bool kByWarps = kForm.by_warps, kMovesRegisters = kForm.moves_registers();

    static HOPPER_DEVICE uint32_t weights_base(const Params& params) {
        return shared_base() + params.stages * kTokenBytes;
    }

    static HOPPER_DEVICE const uint8_t* first_chunk(const Packed& packed, const WeightsTile& tile) {
        const int64_t strip = int64_t(tile.matrix) * packed.strips + tile.strip;
        return packed.chunks + (strip * packed.depth + tile.k_begin) * kChunkBytes;
    }

    // It need not wait for the previous kernel, because whatever that still writes goes through L2.
    static HOPPER_DEVICE void prefetch_head(const Params& params) {
        WeightsTile tile;
        if (!Scheduler(params).next(tile) || tile.token > 0) return;
        const int strips = min(kTileStrips, params.packed.strips - tile.strip);
        const int chunks = min(params.head_chunks, tile.k_end - tile.k_begin);
        const uint8_t* first = first_chunk(params.packed, tile);
        if (elect_one()) {
#pragma unroll 1
            for (int strip = 0; strip < strips && chunks > 0; ++strip)
                bulk_prefetch(first + int64_t(strip) * params.packed.depth * kChunkBytes,
                              chunks * kChunkBytes);
        }
        __syncwarp();
    }

    // Strips past the last are not loaded. What is multiplied in their place is never written.
    static HOPPER_DEVICE void load_weights(const Params& params, const WeightsTile& tile,
                                           Ring& ring) {
        const int strips = min(kTileStrips, params.packed.strips - tile.strip);
        const int64_t pitch = int64_t(params.packed.depth) * kChunkBytes;
        const uint8_t* from = first_chunk(params.packed, tile);
#pragma unroll 1
        for (int chunk = tile.k_begin; chunk < tile.k_end; chunk += kKGroups) {
            const int bytes = min(kKGroups, tile.k_end - chunk) * kChunkBytes;
            const uint32_t to = weights_base(params) + ring.stage * kTileStrips * kStripBytes;
            ring.wait_for_space();
            if (elect_one()) {
                barrier_arrive_expecting(ring.full(), strips * bytes);
#pragma unroll
                for (int strip = 0; strip < kTileStrips; ++strip)
                    if (strip < strips)
                        bulk_load(to + strip * kStripBytes, from + strip * pitch, bytes,
                                  ring.full());
            }
            from += kStripBytes;
            ring.advance();
        }
    }

    static HOPPER_DEVICE void load_tokens(const Params& params, const WeightsTile& tile,
                                          Ring& ring) {
#pragma unroll 1
        for (int chunk = tile.k_begin; chunk < tile.k_end; chunk += kKGroups) {
            ring.wait_for_space();
            if (elect_one()) {
                barrier_arrive_expecting(ring.full(), params.box_tokens * (kTokenBytes / kTokens));
                load_boxes(shared_base() + ring.stage * kTokenBytes, params.token_map, tile.token,
                           2 * chunk, tile.batch * params.tokens_step, ring.full());
            }
            ring.advance();
        }
    }

    static HOPPER_DEVICE void log_tile(const Params& params, const WeightsTile& tile) {
        if (params.tile_log.is_kept() && elect_one())
            params.tile_log.add(tile.batch, tile.token, tile.strip * kStripColumns,
                                min(kTokens, tile.token_end - tile.token),
                                kTileStrips * kStripColumns);
        __syncwarp();
    }

    static HOPPER_DEVICE void produce(const Params& params, Ring ring, int role) {
        if (role == 0 && !kGrouped) prefetch_head(params);
        if (role == 1 && elect_one()) prefetch_map(params.token_map);
        __syncwarp();
        sync_at(kStartBarrier, kThreads);
        if (role > 1) return;
        if (kGrouped) wait_for_previous_kernel();
        Scheduler scheduler(params);
        WeightsTile tile;
        bool has_tile = scheduler.next(tile);
        if (!kGrouped) wait_for_previous_kernel();
#pragma unroll 1
        for (; has_tile; has_tile = !kHasTeam && scheduler.next(tile)) {
            WeightsTile piece = tile;
            piece.k_begin = tile.k_first;
#pragma unroll 1
            while (true) {
                if (role == 0)
                    load_weights(params, piece, ring);
                else
                    load_tokens(params, piece, ring);
                if (kDivision != kStreamed || piece.k_begin == tile.k_begin) break;
                piece.k_end = piece.k_begin, piece.k_begin = tile.k_begin;
            }
            if (role == 1) log_tile(params, tile);
        }
    }

    static HOPPER_DEVICE void consume(const Params& params, Ring ring, int warp) {
        ring.init(warp, kWarps, 2, kWarps);
        __syncwarp();
        const TeamSum<Layout> team(params, warp,
                                   ring.barriers + params.stages * Ring::kBytesPerStage);
        sync_at(kStartBarrier, kThreads);
        const int first_strip = warp / 4 % kRowGroups * kStrips, k_group = warp / 4 / kRowGroups;
        const uint32_t box_bytes = params.box_tokens * kBlockBytes;
        const ChunkPlace at{uint32_t(uniform(shared_base() + 2 * k_group * box_bytes)),
                            uint32_t(uniform(weights_base(params) + first_strip * kStripBytes +
                                             k_group * kChunkBytes)),
                            box_bytes};
        if (kGrouped) wait_for_previous_kernel();
        Scheduler scheduler(params);
        WeightsTile tile;
        bool has_tile = scheduler.next(tile);
        if (!kGrouped) wait_for_previous_kernel();
        let_next_kernel_start();
#pragma unroll 1
        for (; has_tile; has_tile = !kHasTeam && scheduler.next(tile)) {
            StripWriter<Layout> writers[kStrips];
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip)
                writers[strip].load(params, tile, first_strip + strip);
            float sums[4 * kStrips * kOctets];
            const int chunks =
                uint32_t(tile.k_end - tile.k_begin + kKGroups - 1 - k_group) / kKGroups;
            if constexpr (kByWarps)
                sum_by_warps<Layout>(sums, chunks, ring, at);
            else
                sum_by_warpgroups<Layout>(sums, chunks, ring, at);

            if constexpr (kHasTeam) {
                team.add_up(sums, [&](int quad, float4 total) {
                    StripWriter<Layout> writer = writers[0];
                    if (kStrips > 1 && quad >= kOctets) writer = writers[kStrips - 1];
                    writer.skip(uint32_t(quad) % kOctets);
                    writer.write(params, tile, total);
                });
            } else if (kDivision == kWhole ||
                       add_up_streamed(sums, params, scheduler, tile, warp)) {
#pragma unroll
                for (int quad = 0; quad < kStrips * kOctets; ++quad)
                    writers[quad / kOctets].write(params, tile, quad_at(sums, quad));
            }
        }
    }

    static HOPPER_DEVICE void run(const Params& params) {
        const int warp = warp_index();
        const Ring ring{shared_base() + kRingRoom, params.stages, 1};
        if (warp >= kWarps) {
            if constexpr (kMovesRegisters) shrink_registers<kGroups == 2 ? 40 : 32>();
            produce(params, ring, warp - kWarps);
        } else {
            if constexpr (kMovesRegisters)
                grow_registers<kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112>();
            consume(params, ring, warp);
        }
    }
};

}  // namespace hopper
