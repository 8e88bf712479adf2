"""Training on any OpenCL device: `trainer.OpenCLTrainer` alone, or `balance.hybrid_trainer` together with the CPU."""
