app_name: gemm-pipeline
header: ""
footer: ""
template: |
  gemm-pipeline: is this matrix multiply right, how fast is it really, and did that change?

  Usage: gemm-pipeline [-m] [KEY=VALUE ...]        or: python -m pipeline [-m] [KEY=VALUE ...]

    gemm-pipeline                                  the GPU if there is one, else the CPU
    gemm-pipeline hw=h100 dtype=bf16               4096x4096x4096, every backend
    gemm-pipeline hw=cpu dtype=fp32 shape=256x512x128 'backend=[native,numpy]'
    gemm-pipeline -m dtype=bf16,fp8_block shape=square,llama_decode     a sweep
    gemm-pipeline kernel=my_gemm.cu                your kernel beside the baseline
    gemm-pipeline workload=trace.json.gz           your model's GEMMs
    gemm-pipeline -m model=NAME dtype=bf16,w4a16   each layer's error and time
    gemm-pipeline stage=validate out=outputs/try   one stage, from the earlier ones' files
    gemm-pipeline stage=compare base=outputs/monday out=outputs/friday
    gemm-pipeline stage=history 'runs=nightly/*'   trends, and the run where each changed
    gemm-pipeline probe=numerics                   what the matrix units compute

  Keys
    shape      MxNxK, a suite, or a [list]. A size may be a range: 256:8192 doubles, 4096:5120:+128
               adds. D[M,N] = epilogue(alpha A[M,K] B[K,N] + beta C), all row-major.
    layout     nt (nn.Linear), nn, tn, tt: n stores A as [M,K] and B as [K,N], t the transpose
    backend    one or a [list]; the hardware's baseline is always added (baseline=NAME changes it)
    kernel     your own FILE or FILE:function, or a [list]. With it: 'signature=[m,n,k,a,b,d]' or
               cblas, 'grid={TM:[8,64],TN:[16,32]}', precision=tf32, arrays=torch, compile.flags
    epilogue   none, bias, relu, gelu, bias_relu, bias_gelu, swiglu, bias_swiglu, and the
               training ones
    init       normal, uniform, pattern, ones, zeros, outliers; or inputs=FILE.npz
    timing     burst (a rested device), sustained (at its power cap), single (as other tools time)
    soak       a burn-in, such as soak=10m device=all: long load, with every launch compared
    stage      all, plan, generate, run, validate, report, compare, history
    out        the run's folder; giving it again resumes
    tracking   mlflow or off
    also       batch alpha beta lda ldb ldc ldd groups seed device validate tune.search timeout_s
               strict profile +experiment

  Choices
  $APP_CONFIG_GROUPS
  Exit status: 0 all that ran is right; 1 a kernel failed or a comparison found a regression;
  2 nothing could run.

  `--cfg job` prints every key and its value. docs/reference/usage.md explains them.
