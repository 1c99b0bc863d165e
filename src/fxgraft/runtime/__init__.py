"""What a compile gives, and how it runs: the Program, extra sizes and CUDA graphs."""
