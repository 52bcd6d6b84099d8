// A GPC, one of an H100's eight groups of SMs, fetches a line from L2 only once for all of its SMs
// that want it at about the same time. So it pays to give each GPC a near-square area of tiles.
#pragma once

#include "../device/params.h"

namespace hopper {

constexpr int kSeats = 132;
constexpr int kGpcEnds[] = {16, 32, 48, 64, 80, 96, 114, kSeats};

// Numbers the SMs of an H100 SXM or H200 GPC by GPC. The card deals out its own numbers in pairs:
// four rounds to all GPCs, four to the last seven, one to the last two, and the rest to the first.
HOPPER_BOTH int seat_of_sm(uint32_t sm) {
    const uint32_t pair = sm % kSeats / 2;
    if (pair >= 62) return 2 * (pair - 58) + sm % 2;
    const uint32_t gpc = pair < 32 ? pair % 8 : pair < 60 ? 1 + (pair - 32) % 7 : pair - 54;
    const uint32_t round = pair < 32 ? pair / 8 : 4 + (pair - 32) / 7;
    return 2 * (8 * gpc + gpc / 7 + round) + sm % 2;
}

}  // namespace hopper
