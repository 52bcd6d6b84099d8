defaults:
  - hw: auto
  - dtype: bf16
  - timing: burst
  - backend: [] # every file of the group is loaded; `backend=` chooses among them
  - probe: null
  - _self_
  - override hydra/help: gemm_pipeline

# What to multiply. Everything is row-major: D[M,N] = epilogue(alpha A[M,K] B[K,N] + beta C).
shape:
  sizes: null # what shape= sets: MxNxK, ranges, or suites from conf/shape/; null for hw's default
draw: 0 # for shape=models; another number gives other shapes
layout: nt # n stores A as [M,K] and B as [K,N], t their transposes; nt is nn.Linear
out_layout: n # t for column-major C and D
batch: 1
groups: null # rows of A for each expert, such as [128,0,97]; their sum replaces M
epilogue: none # or bias, relu, gelu, swiglu and others: see docs/reference/usage.md
alpha: 1
beta: 0
lda: null # leading dimensions and batch strides, in elements; null for tight
ldb: null
ldc: null
ldd: null
stride_a: null
stride_b: null
stride_c: null
stride_d: null
init: normal # or uniform, pattern, ones, zeros, outliers
seed: 0
inputs: null # an .npz or .safetensors of your own operands
workload: null # a trace, log, table or config.json, in place of shape=
model: null # a Hugging Face model's name or folder: its own weights and activations
prompt: null # what that model reads: text, or a .txt file
tokens: null # for a config.json or a model
tp: null

# Who multiplies.
backends: null # what backend= sets; null for all of the hardware's, or none beside kernel=
kernel: null # your own files
baseline: null # null for the hardware's
variant: null # pins the variant of every backend but the baseline
precision: null # declares a lower precision for the kernel= files, such as tf32
signature: null # the order of a C function's arguments, such as [m,n,k,a,b,d], or cblas
grid: null # macros or keywords to sweep in the kernel= files, such as {TM:[8,64],TN:[16,32]}
arrays: auto # what a Python kernel gets on a CPU: numpy or torch; auto goes by the function
compile: # for the kernel= files
  flags: []
  include: []

# Where.
device: 0 # a GPU's number, a list, or all
split: false # with several GPUs: share the cases out, and do not run each on all
driver: null # a CUDA driver library to load in place of the system's
repeat: 0 # a label: -m repeat=1,2,3 measures the same job three times

tune:
  search: heuristic # first, heuristic or exhaustive
  candidates: 8 # how many variants a heuristic search times
  budget_s: 10 # for one backend on one case
  warmup: 3 # launches of each candidate: untimed,
  repeats: 10 # then timed
  cache: true

validate: true
reference: auto # where the float64 product is computed: gpu or cpu
strict: false # also fail if inconclusive, or a named kernel is unsupported or not deterministic
timeout_s: 120 # for any one step of a kernel
soak: null # a burn-in of this length for each case, such as 10m
soak_memory: null # the share of the free memory that it fills; null for 0.8, or 256 MiB on a CPU
profile: null # ncu, sanitizer or timeline; on AMD, rocprof or thread_trace
recording: null # for probe=replay
metric_names: null # superbench also writes its names to metrics.json

stage: all # or plan, generate, run, validate, report, compare, history
out: null # null for outputs/<date>/<time>; giving a folder again resumes it
merge: null # for stage=report: other folders whose results join these
base: null # for stage=compare: the earlier run, or a list or glob of several
rules: null # for stage=compare: a YAML file of floors that results must reach
runs: null # for stage=history: folders, globs or mlflow:EXPERIMENT; null for tracking_experiment
compare:
  min_effect: 0.03
  false_alarm_rate: 0.01
  drift: null
tracking: mlflow # or "off"
tracking_uri: null # null for MLFLOW_TRACKING_URI, or else outputs/mlflow.db
tracking_experiment: gemm-pipeline
