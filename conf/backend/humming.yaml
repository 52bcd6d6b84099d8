# @package backend.humming
# Humming (humming-kernels), where it is installed: quantised weights with 16-bit activations.
variant: null
search: null
overlap: true # its use_pdl: a launch may set itself up while the one before it ends
targets:
  cuda: {module: pipeline.kernels.python.humming, packages: [humming, torch]}
