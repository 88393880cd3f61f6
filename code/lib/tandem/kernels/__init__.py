"""The arithmetic of a step: plain torch functions, each beside the Triton kernel that replaces it on a GPU."""
