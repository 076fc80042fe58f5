"""The forward kernel of `precision="fp8_fast"`, in which the weights and v go through the FP8 tensor cores too."""
