"""A GPU with no card behind it, on which the real TensorFlow, XLA's GPU compiler and Horovod's NCCL code run.

One small library stands in for NVIDIA's driver, CUDA's runtime, cuDNN, cuBLAS, NVML and NCCL. Its kernels do nothing
and its memory reads as zero, so it checks no arithmetic and gives no speed. It counts what it is asked for, and each
stream keeps a clock, so that a wait lasts as long as the work queued before it is said to take.

    machine.h, machine.cc   the cards, the streams' clocks, memory, and the counters
    driver.cc               libcuda
    runtime.cc              libcudart
    libraries.cc            cuDNN, cuBLAS, NVML and NCCL
    build.py                compiles those, and gives the environment in which a process finds them
    horovod_build.py        compiles Horovod's NCCL code against them
    probe.py                trains, and reports what some steps asked of the driver

These variables choose the machine:

    SIMULATED_GPU           v100, a100 or h100 (the default)
    SIMULATED_GPUS          how many (1)
    SIMULATED_TIMER_SEED    makes the timer that autotuning reads vary by 2%, as a real one does
    SIMULATED_FAULT         `attention`: cuDNN has no kernel for it; `pinning`: the driver pins no memory;
                            `nccl`: the communicator reports an error after its tenth allreduce
"""
