"""CPU tensors across hosts. torch's Gloo moves the bytes, and the host library reduces them."""
