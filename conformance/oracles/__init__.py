"""What transformers, llama.cpp, mlx-lm and the other peers give for the same input."""
