"""A small Llama in each format that hf2q reads. `make.py` writes them."""
