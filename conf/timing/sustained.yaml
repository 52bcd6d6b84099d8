# Long shuffled turns at the power cap. The first half of each is discarded.
mode: sustained
warmup_s: 4 # an H100's speed swings once a second: by 10% at first, and by 3% after this
turns: 10
turn_ms: 400
statistic: median
launch: auto
