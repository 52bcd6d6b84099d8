# Small sizes, round and ragged: what pipeline.check tries unless it is given others.
sizes:
  - 128x256x192
  - 17x33x65
  - 1x130x300
  - 257x129x1031
  - 1x1x1
