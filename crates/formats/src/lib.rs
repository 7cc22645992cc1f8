//! GGUF, safetensors and npy files.
