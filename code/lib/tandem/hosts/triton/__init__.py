"""Models for the Python backend of Triton Inference Server. An export's `model.py` imports one of them."""
