# @package _global_
family: hybrid
arms: [naive, resident, opencl, hybrid, torch-cpu, torch-cuda, tinygrad]

opencl:
  device: auto # or gpu, cpu, or part of a device's name, platform or driver version
  tiles: auto # or cpu, gpu, nvidia, gfx1036
  limits: null # radeon-610m holds the device to that GPU's lowest reported limits
  tune_seconds: 0 # search tile shapes for this long, or use the cached result of such a search
  cores_each: null # on a CPU device, give OpenCL and torch this many separate cores each

arm:
  # The ladder: each rung changes one thing.
  naive: {role: baseline, rung: naive}
  resident: {rung: resident}
  tiled-matmul: {rung: tiled-matmul}
  tiled-attention: {rung: tiled-attention}
  opencl: {rung: fused}

  hybrid: {runs_on: both}
  tuned-cpu: {runs_on: cpu, tuned: true} # the hybrid's CPU side alone

  torch-cpu: {role: peer, runs_on: cpu}
  torch-cuda: {role: peer, runs_on: cuda}
  tinygrad: {role: peer, runs_on: tinygrad, search_seconds: 120}
