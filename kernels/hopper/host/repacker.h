// Plans and launches the pass that copies operands.
#pragma once

#include "../passes/repack.cuh"
#include "launcher.h"

namespace hopper {

// Collects jobs, so that they share one kernel launch. Each destination line is padded with zeros.
class Repacker {
  public:
    explicit Repacker(Launcher& launcher) : launcher_(launcher) {}

    // Returns the operand as it will lie in the workspace: aligned, and K-major if asked.
    Operand copy(const Operand& operand, bool to_k_major);

    Operand copy_if_needed(const Operand& operand, bool to_k_major) {
        if (operand.ends_inside_run()) return copy(operand, true);
        return operand.aligned() && (operand.k_major || !to_k_major) ? operand
                                                                     : copy(operand, to_k_major);
    }

    bool empty() const { return count_ == 0; }
    void launch();

  private:
    Launcher& launcher_;
    RepackJobs jobs_{};
    int count_ = 0;
};

Operand Repacker::copy(const Operand& operand, bool to_k_major) {
    RepackJob& job = jobs_.each[count_++];
    const int batch = operand.elements.batch_stride ? operand.batch : 1;
    job.from = static_cast<const uint8_t*>(operand.elements.data);
    job.bits = operand.bits();
    job.lines = operand.k_major ? operand.lines : operand.k;
    job.length = operand.k_major ? operand.k : operand.lines;
    job.pitch_bits = operand.pitch() * job.bits;
    job.batch_stride_bits = operand.elements.batch_stride * job.bits;
    job.total_bytes =
        ceil_div((batch - 1) * job.batch_stride_bits + (job.lines - 1) * job.pitch_bits +
                     int64_t(job.length) * job.bits,
                 8);
    job.transposes = to_k_major && !operand.k_major;

    // Whole 128-byte lines suit TMA, but would multiply the size of a very thin matrix.
    const int to_lines = job.transposes ? job.length : job.lines;
    int to_chunks = ceil_div(int64_t(job.transposes ? job.lines : job.length) * job.bits, 128);
    if (to_chunks > 8) to_chunks = round_up(to_chunks, 8);
    job.to_chunks = Divisor(to_chunks), job.to_lines = Divisor(to_lines);
    const int64_t chunks = int64_t(batch) * to_lines * to_chunks;
    job.to = launcher_.take<uint4>(chunks);
    job.chunks = chunks, job.blocks = ceil_div(chunks, kChunksPerThread * kRepackThreads);
    if (job.transposes) {
        job.tiles_along = Divisor(ceil_div(job.length, tile_side(job.bits)));
        job.tiles_per_matrix =
            Divisor(job.tiles_along.value * ceil_div(job.lines, tile_side(job.bits)));
        job.blocks = batch * job.tiles_per_matrix.value;
    }

    Operand copied = operand;
    const int64_t pitch = int64_t(to_chunks) * 128 / job.bits;
    copied.k_major = operand.k_major || to_k_major;
    copied.elements = {job.to, batch > 1 ? pitch * to_lines : 0, copied.k_major ? pitch : 1,
                       copied.k_major ? 1 : pitch, operand.elements.format};
    return copied;
}

void Repacker::launch() {
    int blocks = 0, shared_bytes = 0;
    for (const RepackJob& job : jobs_.each) {
        blocks += job.blocks;
        if (job.transposes)
            shared_bytes = std::max(shared_bytes, tile_side(job.bits) * kBlockBytes);
    }
    if (blocks)
        launcher_.launch({"passes/repack.cuh", "Repack"}, {blocks, kRepackThreads, shared_bytes},
                         &jobs_);
}

}  // namespace hopper
